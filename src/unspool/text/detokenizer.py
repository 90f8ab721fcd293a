"""Turn a reply's tokens into text that is safe to show: whole characters, no stop string, no banned phrase."""

import codecs
import copy
import re
from collections.abc import Callable, Iterable

from unspool.backends.tokenizer import any_of

_START = "\ud800"  # stands before the first character that is not whitespace; decoded text never holds it


class PhraseMatcher:
    """Strings to look for in text that is still growing."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = set(phrases)
        self._pattern = re.compile(any_of(self._phrases))
        self._by_first: dict[str, list[str]] = {}
        for phrase in self._phrases:
            self._by_first.setdefault(phrase[0], []).append(phrase)

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def find(self, text: str) -> int | None:
        """Where the first whole phrase starts."""
        match = self._pattern.search(text)
        return None if match is None else match.start()

    def opening(self, text: str) -> int:
        """Where a phrase starts that more text might complete; the text's length if none does."""
        for start, character in enumerate(text):
            for phrase in self._by_first.get(character, ()):
                if phrase.startswith(text[start:]):
                    return start
        return len(text)


class Detokenizer:
    """Tokens wait while they might be part of a banned phrase; then text waits while it might start a stop string."""

    def __init__(self, stop: Iterable[str] = (), banned: Iterable[str] = (), banned_first: Iterable[str] = ()) -> None:
        """`banned_first` are phrases that are banned only at the very start."""
        self.pieces: list[str] = []
        """The text released so far."""
        self.stopped = False
        self.settled = 0
        """How many tokens can no longer be rolled back."""
        self._stop = PhraseMatcher(stop)
        self._banned = PhraseMatcher(map(str.casefold, [*banned, *(_START + phrase for phrase in banned_first)]))
        self._unsettled: list[tuple[bytes, str]] = []  # for each token: the unfinished bytes before it, and its text
        self._unfinished = b""
        self._held = ""
        self._begun = False

    def fork(self) -> "Detokenizer":
        clone = copy.copy(self)
        clone.pieces, clone._unsettled = self.pieces.copy(), self._unsettled.copy()
        return clone

    def push(self, piece: bytes) -> int | None:
        """Add a token. If it completes a banned phrase, go back to the token where that began, and return its index."""
        before, data = self._unfinished, self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self._unsettled.append((before, text))
        waiting_from = len(self._unsettled)
        if self._banned:
            if (found := self._look(self._banned.find, len(self._unsettled))) is not None:
                self._unfinished = self._unsettled[found][0]
                del self._unsettled[found:]
                return self.settled + found
            # A rollback would revive a phrase that the tokens before it had begun, so those wait too.
            while (earlier := self._look(self._banned.opening, waiting_from)) is not None and earlier < waiting_from:
                waiting_from = earlier
        self._settle(waiting_from)
        return None

    def finish(self) -> None:
        """Release what was held back. The bytes of an unfinished character are dropped."""
        self._settle(len(self._unsettled))
        self._release(self._held)
        self._held = ""

    def _look(self, search: Callable[[str], int | None], count: int) -> int | None:
        """Search the first `count` unsettled tokens, and give the one that finishes the character found."""
        folded = "".join(text.casefold() for _, text in self._unsettled[:count])
        first = len(folded) if self._begun else len(folded) - len(folded.lstrip())
        offset = search(folded[:first] + _START + folded[first:] if first < len(folded) else folded)
        if offset is None:
            return None
        offset -= offset > first
        for index, (_, text) in enumerate(self._unsettled):
            offset -= len(text.casefold())
            if offset < 0:
                return index
        return len(self._unsettled)

    def _settle(self, count: int) -> None:
        text = self._held + "".join(text for _, text in self._unsettled[:count])
        del self._unsettled[:count]
        self.settled += count
        self._begun = self._begun or bool(text.strip())
        if self.stopped:
            return
        end = self._stop.find(text) if self._stop else None
        self.stopped = end is not None
        if end is None:
            end = self._stop.opening(text) if self._stop else len(text)
        self._held = "" if self.stopped else text[end:]
        self._release(text[:end])

    def _release(self, text: str) -> None:
        if text:
            self.pieces.append(text)
