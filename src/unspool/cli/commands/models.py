"""`unspool models`."""

import argparse
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from unspool.cli import terminal
from unspool.errors import ModelError
from unspool.hub import choosing, names, resolve, setups, store


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", aliases=["ls"], help="show the models and set-ups here (the default, with suggestions)")
    fetch = actions.add_parser("fetch", aliases=["pull"], help="download and convert a model, and print its path")
    fetch.add_argument("model", nargs="?", metavar="NAME[:TAG]")
    fetch.add_argument("--dry-run", action="store_true", help="Only say its size, whether it fits, and its speed.")
    show = actions.add_parser("show", help="print a set-up, or one of Ollama's models, as a Modelfile")
    show.add_argument("model", metavar="NAME")
    remove = actions.add_parser("remove", aliases=["rm"], help="delete a set-up, one format of a model, or all of it")
    remove.add_argument("model", metavar="NAME[:TAG]")


def run(arguments: argparse.Namespace) -> None:
    if arguments.action in ("fetch", "pull") and arguments.dry_run:
        name = names.parse(arguments.model)
        terminal.show(f"{name}: {resolve.forecast_for(name) or 'it is on this machine, and needs no download.'}")
    elif arguments.action in ("fetch", "pull"):
        print(resolve.gguf_for(names.parse(arguments.model), "any").path)
    elif arguments.action == "show":
        _show(names.parse(arguments.model))
    elif arguments.action in ("remove", "rm"):
        _remove(arguments.model)
    else:
        _list()
        if arguments.action is None:
            _suggest()


def _show(name: names.ModelName) -> None:
    from unspool.api.setups import to_modelfile

    terminal.show(to_modelfile(names.expand(name)[1] or setups.Setup(str(name))).removesuffix("\n"))


def _name(kept: store.ModelFolder) -> str:
    return next((stored.name for stored in kept.models()), kept.folder.name.replace("--", "/", 1))


def _row(name: str, size: int, path: Path) -> tuple[str, str, str]:
    return name, f"{size / 1e6:,.0f} MB", str(path)


def _list() -> None:
    rows = []
    for kept in store.model_folders():
        models = kept.models()
        rows += [_row(f"{one.name}:{one.tag}", one.size(), one.path) for one in models]
        if (rest := kept.size() - sum(one.size() for one in models)) > 1e6:
            rows.append(_row(f"{_name(kept)} (other files)", rest, kept.folder))
    rows += [_row(one.name, one.size(), one.path) for one in resolve.kept_models() if not one.tag]
    rows += [(name, "set-up", f"{path}{_of(name)}") for name, path in setups.paths().items()]
    if rows:
        terminal.table([("model", "size", "path"), *rows])
    else:
        terminal.note("No models yet. `unspool models fetch` gets the default one.")


def _of(name: str) -> str:
    with suppress(ModelError):
        return f", of {setup.model}" if (setup := setups.find(name)) else ""
    return ", which cannot be read"


def _suggest() -> None:
    """On standard error, so that a script reads only the list."""
    rows = [
        (one.name, choosing.in_words(one.size), one.forecast().speed, one.licence, one.about)
        for one in choosing.suggestions()
    ]
    sys.stdout.flush()
    terminal.note("\nThese fit this machine. Get one with `unspool models fetch NAME`:")
    with redirect_stdout(sys.stderr):
        terminal.table(rows)


def _remove(wanted: str) -> None:
    """Only Unspool's own copies are ever deleted. A set-up's model stays."""
    if setups.known_as(wanted):
        setups.remove(wanted)
        terminal.note(f"Removed the set-up {wanted}.")
        return
    removed, wanted = False, choosing.repo_of(wanted) or wanted
    for kept in store.model_folders():
        if _name(kept).lower() == wanted.rstrip("/").lower():
            kept.remove()
            removed = True
        for stored in kept.models():
            if f"{stored.name}:{stored.tag}".lower() == wanted.lower():
                kept.remove(stored)
                removed = True
    if not removed:
        raise ModelError(
            f"Unspool keeps no model named {wanted}. `unspool models` lists those it has, and also Ollama's and the "
            "Hugging Face cache's, which `ollama rm` and `hf cache rm` remove."
        )
    terminal.note(f"Removed {wanted}.")
