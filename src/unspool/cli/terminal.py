"""Writing to the terminal. Results go to standard output, all else to standard error."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from unspool.errors import suggest

if TYPE_CHECKING:
    from unspool.frontend.reply import Source

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Show control characters instead of obeying them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _styled(text: str, code: str) -> str:
    plain = not sys.stderr.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return inert(text) if plain else f"\x1b[{code}m{inert(text)}\x1b[0m"


def note(text: str) -> None:
    print(_styled(text, "2"), file=sys.stderr, flush=True)


def error(problem: object) -> None:
    print(_styled(f"Error: {problem}", "31"), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(inert(text), flush=True)


def wrapper(indent: str) -> Callable[[str], str]:
    """For the pieces of one text: indents its later lines and, on a terminal, breaks them between words."""
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return lambda piece: piece.replace("\n", "\n" + indent)
    from unspool.cli.wrapping import Wrapper

    return Wrapper(max(20, shutil.get_terminal_size().columns), indent).push


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[inert(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def shorten(text: str, width: int = 70) -> str:
    line = " ".join(text[: 4 * width].split())
    return line if len(line) <= width else line[: width - 3] + "..."


def sources(passages: Iterable["Source"]) -> str:
    """Such as "read a.pdf: page 2, page 7"."""
    places: dict[str, dict[str, None]] = {}
    for passage in passages:
        places.setdefault(passage.file, {})[passage.place] = None
    return "read " + "; ".join(f"{file}: {', '.join(own)}" for file, own in places.items())


class Parser(argparse.ArgumentParser):
    """One line for a mistake, where argparse would print every flag."""

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        hint = suggest(unknown[1], self._option_string_actions) if unknown else ""
        error(f"{message}.{hint} See: {self.prog} --help")
        self.exit(2)
