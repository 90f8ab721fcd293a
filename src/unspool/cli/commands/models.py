"""`unspool models`."""

import argparse

from unspool.cli import terminal
from unspool.errors import ModelError
from unspool.hub import names, resolve, store


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", aliases=["ls"], help="show the models on this machine (the default)")
    fetch = actions.add_parser("fetch", aliases=["pull"], help="download and convert a model, and print its path")
    fetch.add_argument("model", nargs="?", metavar="NAME[:TAG]")
    remove = actions.add_parser("remove", aliases=["rm"], help="delete one format of a model, or all of it")
    remove.add_argument("model", metavar="NAME[:TAG]")


def run(arguments: argparse.Namespace) -> None:
    if arguments.action in ("fetch", "pull"):
        print(resolve.gguf_for(names.parse(arguments.model), "any").path)
    elif arguments.action in ("remove", "rm"):
        _remove(arguments.model)
    else:
        _list()


def _name(kept: store.ModelFolder) -> str:
    return next((stored.name for stored in kept.models()), kept.folder.name.replace("--", "/", 1))


def _list() -> None:
    rows = []
    for kept in store.model_folders():
        rest = kept.size()
        for stored in kept.models():
            size = sum(stored.path.with_name(part).stat().st_size for part in names.parts_of(stored.path.name))
            rows.append((f"{stored.name}:{stored.tag}", f"{size / 1e6:,.0f} MB", str(stored.path)))
            rest -= size
        if rest > 1e6:
            rows.append((f"{_name(kept)} (other files)", f"{rest / 1e6:,.0f} MB", str(kept.folder)))
    if rows:
        terminal.table([("model", "size", "path"), *rows])
    else:
        terminal.note("No models yet. `unspool models fetch` gets the default one.")


def _remove(wanted: str) -> None:
    """Only Unspool's own copies are ever deleted."""
    removed = False
    for kept in store.model_folders():
        if _name(kept).lower() == wanted.rstrip("/").lower():
            kept.remove()
            removed = True
        for stored in kept.models():
            if f"{stored.name}:{stored.tag}".lower() == wanted.lower():
                kept.remove(stored)
                removed = True
    if not removed:
        raise ModelError(f"Unspool keeps no model named {wanted}. `unspool models` lists those it has.")
    terminal.note(f"Removed {wanted}.")
