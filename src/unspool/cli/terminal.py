"""Writing to the terminal. Results go to standard output, all else to standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from unspool._utils.concurrency import caller
from unspool._utils.strings import inert


def is_screen(stream: Any) -> bool:
    return bool(stream.isatty()) and caller.environment().get("TERM") != "dumb"


def styled(text: str, code: str) -> str:
    plain = not is_screen(sys.stderr) or caller.environment().get("NO_COLOR")
    return inert(text) if plain else f"\x1b[{code}m{inert(text)}\x1b[0m"


def note(text: str) -> None:
    print(styled(text, "2"), file=sys.stderr, flush=True)


def error(problem: object) -> None:
    print(styled(f"Error: {problem}", "31"), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(inert(text), flush=True)


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[inert(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def shorten(text: str, width: int = 70) -> str:
    line = " ".join(text[: 4 * width].split())
    return line if len(line) <= width else line[: width - 3] + "..."
