"""Flags, derived from the declared options."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unspool._utils import files, plugins
from unspool.cli import terminal
from unspool.config.aliases import ALIASES
from unspool.config.params import Param, params_of
from unspool.config.settings import Settings
from unspool.errors import OptionError

if TYPE_CHECKING:
    from unspool.api.model import Model

_INLINE = {"json_schema": r'^\s*([{\["]|true\s*$|false\s*$)', "grammar": r"::=|\bstart\s*:|:\s|^\s*[{%]"}
"""For the flags that take text or a file, what tells the text from a path."""
_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}

BORROW: ContextVar[Callable[[str | Path | None, Mapping[str, Any]], "Model"] | None] = ContextVar(
    "borrow", default=None
)


def import_plugins(words: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", nargs="?", default=[])
    for path in filter(None, parser.parse_known_args(words)[0].plugin):
        plugins.run(path)


def _value(name: str, declared: Param, text: str) -> Any:
    if name in _INLINE and not re.search(_INLINE[name], text):
        return files.read_text(text)
    if declared.kind is tuple:
        return text.replace("\\n", "\n").replace("\\t", "\t")  # shells make the real ones awkward to type
    if declared.kind is dict:
        token, equals, bias = text.partition("=")
        with suppress(ValueError, TypeError, RecursionError):
            return [(token, float(bias))] if equals else list(dict(json.loads(text)).items())
        raise OptionError(f"{name} takes ID=BIAS, like 42=-5, not {text!r}.")
    if declared.kind is bool:
        return _SWITCHES.get(text.strip().lower(), text)
    if declared.kind is int and re.fullmatch(r"\s*[1-9]\d{0,2}[.,]\d{3}\s*", text):
        raise OptionError(f"{name} is {text!r}, which can be read in two ways. Write it without a point or a comma.")
    if declared.kind in (int, float):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text.replace(",", ".") if re.fullmatch(r"-?(0,\d+|\d+,\d\d?)", text) else text)
    return text


def from_text(name: str, declared: Param, texts: list[str]) -> Any:
    """An option's value from what was typed for it. Its own checks come later."""
    values = [_value(name, declared, text) for text in texts]
    if declared.kind is dict:
        return [pair for pairs in values for pair in pairs]
    return values if declared.kind is tuple else values[-1]


def add_group(parser: argparse.ArgumentParser, title: str, options: Mapping[str, Param]) -> None:
    from unspool.frontend.request.options import DEFAULTS

    group = parser.add_argument_group(title)
    for name, declared in options.items():
        if declared.kind is object:
            continue
        how: dict[str, Any] = {
            "action": "append",
            "metavar": {int: "N", float: "X", dict: "ID=BIAS"}.get(declared.kind, "TEXT"),
        }
        if declared.kind is bool:
            switch = "store_true" if declared.default is False else argparse.BooleanOptionalAction
            how = {"action": switch, "default": None}
        elif declared.choices:
            how["metavar"] = "|".join(declared.choices)
        usual = DEFAULTS.get(name, declared.unset)
        summary = declared.help + " May be repeated." * (declared.kind in (tuple, dict))
        summary += f" Default: {usual}." if declared.kind in (int, float, str) and usual is not None else ""
        group.add_argument("--" + name.replace("_", "-"), dest=name, help=summary.replace("%", "%%"), **how)
        for alias in (alias for alias, target in ALIASES.items() if target == name):
            group.add_argument("--" + alias.replace("_", "-"), dest=name, help=argparse.SUPPRESS, **how)


def given(arguments: argparse.Namespace, options: Mapping[str, Param]) -> dict[str, Any]:
    """What was typed for the flags that `add_group` made of `options`."""
    flagged = [name for name, declared in options.items() if declared.kind is not object]
    typed = {name: value for name in flagged if (value := getattr(arguments, name, None)) is not None}
    return {
        name: from_text(name, options[name], value) if isinstance(value, list) else value
        for name, value in typed.items()
    }


def add_plugin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", action="append", metavar="FILE.py", help="Run a file that defines your own stages.")


def add_retrieval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--embedder",
        metavar="NAME",
        help='For recall and documents: a model, "multilingual", or "none" for words alone. '
        "Default: UNSPOOL_EMBEDDER, or all-MiniLM-L6-v2.",
    )
    parser.add_argument(
        "--document",
        action="append",
        default=[],
        metavar="PATH",
        help="A file or a folder to ask about: text, code, HTML, PDF, tables, office files, e-books or mail.",
    )
    parser.add_argument(
        "--collection",
        action="append",
        metavar="NAME",
        help="A collection from `unspool index` to ask. May be repeated.",
    )
    parser.add_argument("--reranker", metavar="NAME", help="A model that reorders the passages that are found.")


def collections(names: list[str] | None, reranker: str | None = None) -> dict[str, Any]:
    """The keywords for what was typed. A collection that does not exist is refused before any model loads."""
    from unspool.retrieval.collection import Collection

    found = [Collection.typed(name).checked() for name in names or ()]
    return {key: value for key, value in (("collections", found), ("reranker", reranker)) if value}


def add_model(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    parser.add_argument(
        "-m",
        "--model",
        action="append" if several else "store",
        help="A GGUF file, a model's folder, owner/name[:TAG], or a name from `unspool models`."
        + " May be repeated." * several
        + " Default: UNSPOOL_MODEL, or SmolLM2-135M.",
    )
    add_plugin(parser)
    add_group(parser, "the model", params_of(Settings))


def add_request(parser: argparse.ArgumentParser) -> None:
    from unspool.frontend.request.options import request_options
    from unspool.sampling.stage import stage_options

    stages = stage_options()
    add_group(
        parser, "the reply", {name: declared for name, declared in request_options().items() if name not in stages}
    )
    add_group(parser, "sampling (a model's own recommendations beat these defaults)", stages)


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, params_of(Settings))


def request(arguments: argparse.Namespace) -> dict[str, Any]:
    """The request's options, checked before any model loads."""
    from unspool.frontend.request import options

    chosen = options.checked(given(arguments, options.request_options()))
    options.resolve({}, chosen)
    return chosen


def load(arguments: argparse.Namespace, source: str | Path | None = None, **defaults: Any) -> "Model":
    """`source` counts only when --model is not given."""
    return open_model(arguments.model or source, settings(arguments) | defaults)


def open_model(source: str | Path | None, options: Mapping[str, Any]) -> "Model":
    """For a command that runs in a server, this borrows the server's model."""
    from unspool.api.loading import load

    if borrow := BORROW.get():
        return borrow(source, options)
    model = load(source, **options)
    if model.info.placement and sys.stderr.isatty():
        terminal.note(model.info.placement)
    return model
