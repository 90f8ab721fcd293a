"""Turn a reply's tokens into text that is safe to show: whole characters, no stop string, no banned phrase."""

import codecs
import copy
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from unspool.text.parsers.reasoning import Preamble
from unspool.text.phrases import PhraseAutomaton, State


class _Position(NamedTuple):
    """All that a rollback restores. Phrases are matched in case-folded text."""

    unfinished: bytes
    """The first bytes of a character."""
    num_folded: int
    banned: State
    opening: str | None
    """The text from its first character that is not whitespace, while a phrase banned there may yet match."""
    stop: State | None
    """Of the stop strings, in text that is held for a rewind. None once one has come."""
    preamble: Preamble | None
    """Set until the answer begins, since no stop string counts before that."""


class Detokenizer:
    """Tokens wait while they might be part of a banned phrase; then text waits while it might start a stop string."""

    def __init__(
        self,
        stop: Iterable[str] = (),
        banned: Iterable[str] = (),
        banned_first: Iterable[str] = (),
        hold: int = 0,
        preamble: Preamble | None = None,
    ) -> None:
        """`banned_first` are phrases that are banned only at the very start. The last `hold` tokens always wait."""
        self.pieces: list[str] = []
        """The text released so far."""
        self.stopped = False
        self.stop_string: str | None = None
        """The one that it has stopped at."""
        self.settled = 0
        """How many tokens can no longer be rolled back."""
        self._stop_strings = tuple(stop)
        self._stop = PhraseAutomaton(self._stop_strings)
        self._stop_state = self._stop.start
        self._banned = PhraseAutomaton(banned := tuple(map(str.casefold, banned)))
        self._banned_first = tuple(map(str.casefold, banned_first))
        opening, preamble = "" if self._banned_first else None, preamble if self._stop_strings else None
        self._position = _Position(b"", 0, self._banned.start, opening, self._stop.start, preamble)
        self._hold = hold
        self._holds_nothing = not (self._stop_strings or banned or self._banned_first or hold)
        # For each token: the position before it, its text that precedes the answer, and the rest.
        self._unsettled: list[tuple[_Position, str, str]] = []
        self._held = ""

    def fork(self) -> "Detokenizer":
        clone = copy.copy(self)
        clone.pieces, clone._unsettled = self.pieces.copy(), self._unsettled.copy()
        return clone

    def push(self, piece: bytes) -> int | None:
        """Add a token. If it completes a banned phrase, go back to the token where that began, and return its index.

        A rollback can revive a phrase whose start has been released. Then it goes back only as far as it can.
        """
        before = self._position
        data = before.unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        if self._holds_nothing:
            self.settled += 1
            self._release(text)
            if before.unfinished or used < len(data):
                self._position = before._replace(unfinished=data[used:])
            return None
        folded = text.casefold()
        early, text, preamble = before.preamble.read(text) if before.preamble else ("", text, None)
        self._unsettled.append((before, early, text))
        state, found = self._banned.scan(before.banned, folded)
        opening = None if before.opening is None else (before.opening + folded).lstrip()
        if opening and opening.startswith(self._banned_first):
            found = max(found or 0, len(opening))
        elif opening and not any(phrase.startswith(opening) for phrase in self._banned_first):
            opening = None
        end = before.num_folded + len(folded)
        if found is not None:
            self.rewind(index := self.settled + self._token_at(end - found))
            return index
        stop, has_come = self._stop.scan(before.stop, text) if self._hold and before.stop is not None else (None, None)
        self._position = _Position(data[used:], end, state, opening, stop if has_come is None else None, preamble)
        waiting = max(state.depth, len(opening or ""))
        safe = self._token_at(end - waiting) if waiting else len(self._unsettled)
        self._settle(safe if self._position.stop is None else max(0, min(safe, len(self._unsettled) - self._hold)))
        return None

    def rewind(self, index: int) -> None:
        """Go back to before the token at `index`, which is not settled."""
        if index - self.settled < len(self._unsettled):
            self._position = self._unsettled[index - self.settled][0]
            del self._unsettled[index - self.settled :]

    def finish(self) -> None:
        """Release what was held back. The bytes of an unfinished character are dropped."""
        if preamble := self._position.preamble:
            early, text = (preamble.waiting, "") if preamble.block else ("", preamble.waiting)
            self._unsettled.append((self._position, early, text))
            self._position, self.settled = self._position._replace(preamble=None), self.settled - 1  # it is no token
        self._settle(len(self._unsettled))
        self._release(self._held)
        self._held = ""

    def _token_at(self, offset: int) -> int:
        """The unsettled token that finishes the folded character at `offset`, or the first if that is settled."""
        return max(0, bisect_right(self._unsettled, offset, key=lambda token: token[0].num_folded) - 1)

    def _settle(self, count: int) -> None:
        settling = self._unsettled[:count]
        del self._unsettled[:count]
        self.settled += count
        if self.stopped:
            return
        self._release("".join([early for _, early, _ in settling]))
        new = "".join([text for _, _, text in settling])
        self._stop_state, found = self._stop.scan(self._stop_state, new)
        text, self.stopped = self._held + new, found is not None
        end = len(text) - (found or self._stop_state.depth)
        if self.stopped:
            self.stop_string = min((one for one in self._stop_strings if one and text.startswith(one, end)), key=len)
        self._held = "" if self.stopped else text[end:]
        self._release(text[:end])

    def _release(self, text: str) -> None:
        if text:
            self.pieces.append(text)
