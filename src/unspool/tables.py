"""Records from JSON Lines, JSON, CSV or TSV, as people save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from unspool import files
from unspool.errors import InputError

Record = tuple[str, Any]
"""Where it stands, for messages, and its value. An object's keys are in lower case."""


def read_records(text: str, name: str, columns: Collection[str]) -> list[Record] | None:
    """None if the text is neither JSON nor a table with one of `columns` in its header."""
    if text.lstrip().startswith(("{", "[")) or name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return [(where, _lowered(value)) for where, value in _from_json(text, name)]
    lines = text.split("\n")
    for skipped, line in enumerate(lines[:10]):  # a title may stand above the header
        for delimiter in sorted(",\t;", key=line.count, reverse=True):
            header = [cell.strip().lower() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            if set(header) & set(columns):
                return list(_from_table("\n".join(lines[skipped + 1 :]), name, header, delimiter, skipped + 1))
    return None


def _lowered(value: Any) -> Any:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else value


def _from_json(text: str, name: str) -> Iterator[Record]:
    """Values one after another, or in one list, laid out in any way."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    listed = re.match(r'\s*(\{\s*"cases"\s*:\s*)?\[(?=\s*[{"\]])', text)
    at, line, counted = listed.end() if listed else 0, 1, 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if listed and text[at] == "]":
            if text[at + 1 :].strip() != "}" * bool(listed[1]):
                raise InputError(f"{name} goes on after its list ends. Give one list, or one object a line.")
            return
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: this is not valid JSON ({error}).") from None
        yield f"{name}, line {line}", value
    if listed:
        raise InputError(f"{name} is cut short: its list has no closing bracket.")


def _from_table(text: str, name: str, header: list[str], delimiter: str, skipped: int) -> Iterator[Record]:
    csv.field_size_limit(2**27)
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=delimiter != "\t"), skipped + 1
    try:
        for row in reader:
            where, line = f"{name}, line {line}", skipped + reader.line_num + 1
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header. Put quotes around text with {delimiter!r} in it."
                )
            cells: dict[str, Any] = {}
            for column, cell in zip(header, row, strict=False):
                if column and cell.strip():
                    cells[column + "_" * sum(known.rstrip("_") == column for known in cells)] = cell
            if cells:
                yield where, cells
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Close the quotes, and double those within a cell.") from None


def read_file(path: files.StrPath, columns: Collection[str]) -> list[Record]:
    records = read_records(files.read_text(path), str(path), columns)
    if records is None:
        raise InputError(f"{path} is not JSON, and has no header with {' or '.join(columns)}. Add one.")
    return records


def as_cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
