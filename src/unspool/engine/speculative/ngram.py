"""Where guesses at the next tokens come from: text seen before, or a smaller model."""

import time
from typing import NamedTuple

from unspool._utils.tokens import as_string, common_prefix
from unspool.backends.base import Backend, Chunk
from unspool.sampling.candidates import Candidates
from unspool.sampling.draw import draw

LONGEST_MATCH = 12  # tokens; a longer one is no better a sign
_TRIED = (LONGEST_MATCH, 8, 5, 3, 2)
_SHORTEST_IN_REPLIES = 5
_SEARCHED = 2**14  # tokens of a sequence, and of earlier replies


class Proposal(NamedTuple):
    tokens: list[int]
    match: int
    """How many of the last tokens had come before, followed by these."""


class RecentReplies:
    """The most recent replies' tokens."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, tokens: list[int]) -> None:
        self.text = (self.text + as_string(tokens[-_SEARCHED:]))[-_SEARCHED:]


class NgramProposer:
    """Guesses that one sequence goes on as it did the last time it ended like this."""

    def __init__(self, prompt: list[int], replies: RecentReplies) -> None:
        self._prompt = as_string(prompt[-_SEARCHED:])
        self._replies = replies
        self._reply = ""
        self._source, self._at, self._match = "", 0, 0

    def guess(self, reply: list[int], count: int) -> Proposal:
        new = as_string(reply[len(self._reply) :])
        if len(new) != 1:  # it went back, or has only just come into view
            self._reply, self._match = as_string(reply), 0
        else:
            self._reply += new
            followed = self._match and self._source[self._at : self._at + 1] == new
            self._at, self._match = self._at + 1, self._match + 1 if followed else 0
        if self._match < LONGEST_MATCH or self._at + count > len(self._source):
            self._search()
        following = self._source[self._at : self._at + count] if self._match else ""
        return Proposal(list(map(ord, following)), min(self._match, LONGEST_MATCH))

    def _search(self) -> None:
        own = self._prompt + self._reply[-_SEARCHED:]
        for length in _TRIED:
            if length < min(self._match, LONGEST_MATCH) and self._at < len(self._source):
                return
            for source in (own, self._replies.text) if length >= _SHORTEST_IN_REPLIES else (own,):
                if (found := source.rfind(own[-length:], 0, len(source) - 1)) >= 0 and len(own) > length:
                    self._source, self._at, self._match = source, found + length, length
                    return
        self._match = 0


class DraftModelProposer:
    """A smaller model with the same vocabulary. It follows one sequence at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.seconds = 0.0
        """For one token, on average."""
        self._held: list[int] = []

    def guess(self, tokens: list[int], count: int, *, seed: int, position: int, temperature: float) -> list[int]:
        """It draws with the reply's own noise, so that it agrees more often than its likeliest token would."""
        backend, guessed = self.backend, list[int]()
        if min(tokens) < 0 or len(tokens) + count > backend.info.context:
            return []
        shared = min(common_prefix(self._held, tokens), len(tokens) - 1)
        self._held = self._held[:shared] if backend.truncate(0, shared) or not backend.truncate(0, 0) else []
        while len(guessed) < count:
            started = time.perf_counter()
            gap = [*tokens, *guessed][len(self._held) :]
            part = gap[: backend.info.batch_size]
            logits = backend.forward([Chunk(0, part, len(self._held), int(len(part) == len(gap)))])[0]
            self._held += part
            if len(logits):
                likely = Candidates(logits[0]).top(40 if temperature > 1e-6 else 1)
                likely = likely.with_logits(likely.logits / max(temperature, 1e-6))
                guessed.append(draw(likely, seed, position + len(guessed)))
            if len(part) == 1:
                self.seconds += (time.perf_counter() - started - self.seconds) * 0.2
        return guessed
