"""A document's text, with the names of its places."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unspool._utils.strings import checked_text
from unspool.errors import InputError


@dataclass(frozen=True, eq=False)
class Document:
    name: str
    text: str
    places: tuple[tuple[int, str], ...] = ()
    """The character where each page or paragraph starts, and its name. Without any, places are lines."""
    message: int | None = None
    """The index of the message that it came with, and goes with."""

    def place_of(self, start: int) -> str:
        if not self.places:
            return f"line {bisect_right(self._line_starts, start)}"
        return self.places[max(0, bisect_right(self.places, start, key=lambda place: place[0]) - 1)][1]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]

    @classmethod
    def from_json(cls, fields: Any) -> "Document":
        """The inverse of `dataclasses.asdict` and JSON."""
        try:
            places = tuple((int(start), checked_text(name, "A place")) for start, name in fields["places"])
            message = None if fields["message"] is None else int(fields["message"])
            return cls(
                checked_text(fields["name"], "Its name"), checked_text(fields["text"], "Its text"), places, message
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"a document cannot be read ({error!r:.100}).") from None
