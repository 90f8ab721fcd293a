"""What every backend's tokenizer offers, and the parts that they share."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from unspool.errors import InputError

# Native regular expressions recurse once a character, so an endless word overflows their stack.
_ENDLESS_RUN = re.compile(r"(?<!\S)\S{2001,}|(?<!\s)\s{2001,}")
_RUN = 2000
# llama.cpp's search for special tokens is quadratic in their number, so long text goes in pieces.
_PIECE = 4096


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of some words. With no words it never matches."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def inside(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the point after a marker's first character. Text split there cannot be read as the marker."""
    rests: dict[str, list[str]] = {}
    for marker in markers:
        if len(marker) > 1:
            rests.setdefault(marker[0], []).append(marker[1:])
    return re.compile("|".join(f"(?<={re.escape(first)})(?={any_of(rest)})" for first, rest in rests.items()) or "(?!)")


class Tokenizer(ABC):
    """Text to ids and back. Safe from any thread."""

    size: int
    bos_id: int | None
    adds_bos: bool
    """Whether a prompt should start with the BOS token."""
    eos_id: int | None
    eog_ids: frozenset[int]
    """End-of-generation tokens: EOS, end of turn, and the like."""
    added_tokens: dict[str, int]
    """Tokens that are matched whole, before the text is split into words."""
    control_ids: frozenset[int]
    """The added tokens that give structure and are not text."""

    # Other names for the above, which users' stages reach through `Step.tokenizer`.
    start = property(attrgetter("bos_id"))
    adds_start = property(attrgetter("adds_bos"))
    end = property(attrgetter("eos_id"))
    ends = property(attrgetter("eog_ids"))
    markers = property(attrgetter("added_tokens"))
    controls = property(attrgetter("control_ids"))

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Ids for a short text, with special tokens parsed and no BOS token added."""

    @cached_property
    def serial(self) -> int:
        """Tells it from every other tokenizer, for caches that must not keep it alive."""
        return secrets.randbits(63)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(text for text, token in self.added_tokens.items() if token in self.control_ids))

    @cached_property
    def _inside_control(self) -> re.Pattern[str]:
        return inside(text for text, token in self.added_tokens.items() if token in self.control_ids)

    @cached_property
    def adds_space(self) -> bool:
        return self.decode(self._encode("a")).startswith(" ")

    def encode(self, text: str, after: str = "") -> list[int]:
        """Ids for `text`, with special tokens parsed and no BOS token added.

        `after` is the text just before, which decides whether a leading space is added or swallowed.
        No token spans the two.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text has half a surrogate pair or an undecodable byte at character {error.start}. "
                "Pass valid Unicode."
            ) from None
        tokens: list[int] = []
        for piece in self._pieces(text):
            tokens += self._encode_after(piece, after)
            after = piece
        return tokens

    def encode_text(self, text: str, after: str = "") -> list[int]:
        """Like `encode`, but what looks like a control token stays text."""
        tokens: list[int] = []
        for piece in self._inside_control.split(text):
            tokens += self.encode(piece, after)
            after = piece
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def _pieces(self, text: str) -> Iterator[str]:
        if len(text) <= _RUN:
            yield text
            return
        cuts = {cut for run in _ENDLESS_RUN.finditer(text) for cut in range(run.start() + _RUN, run.end(), _RUN)}
        last = 0
        for marker in self.control_pattern.finditer(text):
            if marker.start() - last > _PIECE:
                last = marker.start()
                cuts.add(last)
        edges = [0, *sorted(cuts), len(text)]
        yield from (text[start:end] for start, end in pairwise(edges))

    def _encode_after(self, text: str, after: str) -> list[int]:
        if after:
            for lead in (after[-48:], *(("\n", "\x01") if self.adds_space else ())):
                head, both = self._encode(lead), self._encode(lead + text)
                if both[: len(head)] == head:
                    return both[len(head) :]
        return self._encode(text)
