"""Records from JSON Lines, JSON, CSV or TSV, as people save them. A file is read a record at a time."""

import csv
import io
import json
import re
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

from unspool._utils import files
from unspool.errors import InputError, UnspoolWarning, suggest

Record = tuple[str, Any]
"""Where it stands, for messages, and its value."""

_BLOCK = 2**16  # characters
_TITLE_LINES = 10  # that may stand above a header


class Row(dict[str, str]):
    """A table's row under its header's own names, with its empty cells. A repeated name ends in _."""


def records(file: TextIO, name: str, columns: Collection[str]) -> Iterator[Record] | None:
    """From the file's start. None if it is neither JSON nor a table with one of `columns` in its header."""
    file.seek(0)
    if (start := file.read(_BLOCK)).lstrip().startswith("```"):
        start = _unfenced(start + file.read())
        file = io.StringIO(start, newline="")
    file.seek(0)
    if start.lstrip().startswith(("{", "[")) or name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return _json_values(file, name, unlist=True)
    csv.field_size_limit(2**27)
    lines, seen = list(islice(file, _TITLE_LINES)), []
    for skipped, line in enumerate(lines):
        for delimiter in sorted("\t,;" if name.lower().endswith(".tsv") else ",\t;", key=line.count, reverse=True):
            spaced = delimiter + " " in line  # whoever types "a, b" in the header does so in the rows too
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            header = list(map(key_of, next(csv.reader([line[:_BLOCK]], **dialect), [])))
            seen += header[:100]
            if set(header) & set(columns):
                if "".join(lines[:skipped]).strip() and not name.lower().endswith((".csv", ".tsv")):
                    message = (
                        f"Line {skipped + 1} of {name} is read as a table's header, and what is above is left out."
                    )
                    warnings.warn(message, UnspoolWarning, stacklevel=2)
                return _rows(file, name, dialect, skipped)
    if name.lower().endswith((".csv", ".tsv")):
        raise _no_header(name, columns, seen)
    return None


def key_of(name: str) -> str:
    """What a column is looked up by."""
    return "_".join(name.lower().replace("-", " ").split())


def plain(value: Any) -> Any:
    """An object by its columns' keys, and a row also without its empty cells and nameless columns."""
    if isinstance(value, Row):
        value = {name: cell for name, cell in value.items() if name.strip("_") and cell.strip()}
    return {key_of(name): item for name, item in value.items()} if isinstance(value, dict) else value


def _no_header(name: str, columns: Collection[str], seen: Iterable[str] = ()) -> InputError:
    hint = suggest(next(iter(columns)), seen) or " Add one."
    return InputError(f"{name} is not JSON, and has no header with {' or '.join(columns)}.{hint}")


def _unfenced(text: str) -> str:
    """Without the Markdown fence that text copied from a chat has. Lines keep their numbers."""
    opening, body = re.match(r"(\s*)```\w*(?=[\r\n])", text), text.rstrip()
    return opening[1] + body[opening.end() : -3] if opening and body.endswith(("\n```", "\r```")) else text


def json_values(text: str, name: str) -> Iterator[Record]:
    """Values one after another, laid out in any way."""
    return _json_values(io.StringIO(text), name, unlist=False)


def _json_values(file: TextIO, name: str, *, unlist: bool) -> Iterator[Record]:
    """With `unlist`, they may stand in one list."""
    decoder, gap, text = json.JSONDecoder(), re.compile(r"[\s,]*"), file.read(_BLOCK)
    listed = re.match(r'\s*(\{\s*"cases"\s*:\s*)?\[(?=\s*[{"\]])', text) if unlist else None
    at, line, counted = listed.end() if listed else 0, 1, 0
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if listed and text.startswith("]", at):
            if (text[at + 1 :] + file.read()).strip() != "}" * bool(listed[1]):
                raise InputError(f"{name} goes on after its list ends. Give one list, or one object a line.")
            return
        try:
            value, end = decoder.raw_decode(text, at)
            problem = None
        except (ValueError, RecursionError) as error:
            end, problem = len(text), getattr(error, "msg", str(error))
        # A value that fails, or that ends near the block's end, may go on in the next block.
        if len(text) - end < 3 and (more := file.read(max(_BLOCK, len(text) - at))):
            text, at, counted = text[at:] + more, 0, 0
        elif problem is None:
            yield f"{name}, line {line}", value
            at = end
        elif at < len(text):
            raise InputError(f"{name}, line {line}: this is not valid JSON ({problem}).")
        elif listed:
            raise InputError(f"{name} is cut short: its list has no closing bracket.")
        else:
            return


def _rows(file: TextIO, name: str, dialect: dict[str, Any], skipped: int) -> Iterator[Record]:
    """The header follows the `skipped` lines."""

    def start() -> tuple[list[str], int]:
        file.seek(0)
        reader = csv.reader(islice(file, skipped, None), **dialect)
        return next(reader), skipped + reader.line_num

    delimiter, quoting = dialect["delimiter"], dict[str, Any]()
    if delimiter == "\t":  # spreadsheets quote its cells as in CSV, but for other writers a quote is text
        try:
            start()
            deque(csv.reader(file, strict=True, **dialect), maxlen=0)
        except csv.Error:
            quoting = {"quoting": csv.QUOTE_NONE}
    (names, above), header = start(), dict[str, str]()
    for column in map(str.strip, names):
        while key_of(column) in header:
            column += "_"
        header[key_of(column)] = column
    reader, line = csv.reader(file, strict=True, **dialect | quoting), above + 1
    try:
        for cells in reader:
            where, line = f"{name}, line {line}", above + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header. Put quotes around text with {delimiter!r} in it."
                )
            pairs = zip(header.values(), cells + [""] * (len(header) - len(cells)), strict=False)
            if any(cell.strip() for cell in cells):
                yield where, Row((column, cell) for column, cell in pairs if column.strip("_") or cell.strip())
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Close the quotes, and double those within a cell.") from None


def read_file(path: files.StrPath, columns: Collection[str]) -> list[Record]:
    """All its `records`, each made `plain`."""
    found = records(io.StringIO(files.read_text(path), newline=""), str(path), columns)
    if found is None:
        raise _no_header(str(path), columns)
    return [(where, one) for where, value in found if (one := plain(value)) or not isinstance(value, Row)]


def _as_cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula. A number with a sign is none."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not re.fullmatch(r"\s*[-+]\d[\d.,]*([eE][-+]?\d+)?%?\s*", value) else value


def csv_line(cells: Iterable[Any], delimiter: str = ",") -> str:
    """One row, in which text stays text in a spreadsheet."""
    csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(map(_as_cell, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"  # a writer quotes only the line ends that it uses
