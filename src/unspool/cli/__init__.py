"""The `unspool` command. Each subcommand is a module with `configure` and `run`, imported only when it is used."""

import argparse
import errno
import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import NoReturn

import unspool
from unspool.cli import terminal
from unspool.errors import suggest

COMMANDS = {
    "chat": "chat with a model, for as long as you like",
    "run": "answer a prompt or chat, as `ollama run` does",
    "generate": "continue a prompt, or many",
    "room": "talk with several characters at once",
    "index": "make, update, search and remove collections of files to ask about",
    "embed": "turn lines of text into vectors",
    "tune": "find sampling settings by measurement",
    "compare": "run models, quantisations, presets or system prompts on the same cases",
    "serve": "serve a web page, and the APIs of OpenAI, Anthropic, Ollama and llama-server",
    "ps": "show the models that your running servers hold",
    "stop": "unload a model from your running server",
    "launch": "start a coding agent, set up against a local model",
    "cache": "show or clear the prompts that --disk-cache keeps",
    "chats": "list, search, show, export, remove and hand over stored chats",
    "models": "list, suggest, fetch, show and remove models and set-ups",
    "create": "keep a model with a system prompt, examples and settings under a name",
    "bench": "measure which settings are fastest for a model here, and remember them",
    "preset": "convert sampling settings between tools",
}
_FOLDERS = {"measuring": ("bench", "tune", "compare"), "serving": ("serve", "ps", "stop", "launch", "cache")}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports those signals


class _Parser(argparse.ArgumentParser):
    """One line for a mistake, where argparse would print every flag."""

    def require_distinct_names(self) -> None:
        """argparse refuses a flag that is spelled like another, but lets two arguments share where their value goes."""
        shown = [action for action in self._actions if action.help != argparse.SUPPRESS]  # the rest are aliases
        for at, action in enumerate(shown):
            if any(action.dest == earlier.dest for earlier in shown[:at]):
                raise argparse.ArgumentError(action, f"{action.dest} is taken")

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        hint = suggest(unknown[1], self._option_string_actions) if unknown else ""
        terminal.error(f"{message}.{hint} See: {self.prog} --help")
        self.exit(2)


def module(command: str) -> ModuleType:
    folder = next((f"{name}." for name, commands in _FOLDERS.items() if command in commands), "")
    return import_module(f"unspool.cli.commands.{folder}{command}")


def command_parser(name: str) -> argparse.ArgumentParser:
    description = COMMANDS[name][0].upper() + COMMANDS[name][1:] + "."
    parser = _Parser(prog=f"unspool {name}", description=description, allow_abbrev=False)
    try:
        module(name).configure(parser)
        parser.require_distinct_names()
    except argparse.ArgumentError as error:
        raise unspool.OptionError(
            f"Two options of `unspool {name}` have one name ({error}). If one is your stage's, rename it."
        ) from None
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """A command's name and what follows it."""
    name, *rest = words
    parser = command_parser(name)
    if name == "launch" and "--" in rest:  # argparse's own reading of it differs between Python's releases
        return parser.parse_args(rest[: (at := rest.index("--"))], argparse.Namespace(own=rest[at + 1 :]))
    return parser.parse_intermixed_args(rest) if name in ("run", "index") else parser.parse_args(rest)


def _run(words: list[str]) -> int:
    if words and words[0] in ("run", "chat"):
        from unspool.cli.relay import client

        if (status := client.run(words)) is not None:
            return status
    if words and words[0] in COMMANDS:
        from unspool.cli import flags

        flags.import_plugins(words[1:])  # first, since their stages bring flags
        return module(words[0]).run(parse(words)) or 0
    parser = _Parser(prog="unspool", description="Text from local language models, at any length.")
    parser.add_argument("--version", action="version", version=f"unspool {unspool.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words)
    parser.print_help()
    return 0


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # the shell closed it
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets UTF-8, since the locale's encoding would turn most scripts into question marks.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


@contextmanager
def _orderly_end() -> Iterator[None]:
    """Let `kill` and a closed terminal unwind as Ctrl-C does, so that scratch files go and chats are stored."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_charge = threading.current_thread() is threading.main_thread()
    ours = [number for number in endings if in_charge and signal.getsignal(number) is signal.SIG_DFL]
    for number in ours:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_streams()
    try:
        with warnings.catch_warnings(), _orderly_end():
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"Warning: {message}")
            status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except unspool.UnspoolError as error:
        terminal.error(error)
        return 2 if isinstance(error, unspool.OptionError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again, flushing at exit
        # Windows reports a closed pipe as an invalid argument.
        if isinstance(error, BrokenPipeError) or (
            os.name == "nt" and error.errno == errno.EINVAL and not error.filename
        ):
            return _BROKEN_PIPE
        terminal.error(error)
        return 1
