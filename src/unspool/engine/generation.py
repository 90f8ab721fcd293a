"""Jobs that write text, and the plainest of them: drawing one or several samples."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol

from unspool.backends.base import Logits
from unspool.engine.branch import Branch, Choice
from unspool.engine.cache import Owner
from unspool.engine.sequence import Job, Sequence
from unspool.sampling.draw import mix
from unspool.window.policy import Window


@dataclass(frozen=True)
class Outcome:
    choices: list[Choice]
    """Best first."""
    window: Window
    """As the first choice left it."""
    cached: int


class Listener(Protocol):
    """Hears of a reply's progress, on the engine's thread. Neither method may block or raise."""

    def piece(self, text: str) -> None: ...

    def done(self, result: Outcome | BaseException) -> None: ...


class Generation(Job):
    def __init__(self, root: Branch, listener: Listener) -> None:
        self._listener = listener
        self._first = root.sequence
        root.sequence.job = self

    @abstractmethod
    def _conclude(self) -> list[Branch]:
        """End what is unfinished, stream what is left, and return the choices, best first."""

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            self._listener.done(error)
            return
        branches = self._conclude()
        choices = [branch.choice() for branch in branches]
        self._listener.done(Outcome(choices, branches[0].sequence.window, self._first.reused or 0))


class Samples(Generation):
    """`count` independent draws. The first is streamed, and is what a single draw with this seed would be."""

    def __init__(self, root: Branch, count: int, listener: Listener) -> None:
        super().__init__(root, listener)
        self._branches = [root, *(root.fork(mix(root.chain.seed, index)) for index in range(1, count))]
        self._live = {branch.sequence: branch for branch in self._branches if not branch.finish_reason}
        self._spent: list[Owner] = []
        self._streamed = 0
        self.sequences = [self._first] if self._live else []

    def advance(self, sequence: Sequence, logits: Logits) -> None:
        if len(self._branches) > 1 and len(self.sequences) < len(self._live):
            # The prompt's one evaluation gives every sample its first token.
            self.sequences = list(self._live)
            for other in self.sequences[1:]:
                other.tokens, other.window, other.reused = sequence.tokens.copy(), sequence.window, sequence.reused
            for other in self.sequences[1:]:
                self._draw(other, logits)
        self._draw(sequence, logits)
        self._stream()

    def spent(self) -> list[Owner]:
        spent, self._spent = self._spent, []
        return spent

    def _draw(self, sequence: Sequence, logits: Logits) -> None:
        branch = self._live[sequence]
        branch.take(branch.chain.pick(logits[-1]))
        if branch.finish_reason:
            del self._live[sequence]
            self.sequences.remove(sequence)
            if sequence is not self._first:
                self._spent.append(sequence.owner)

    def _stream(self) -> None:
        pieces = self._branches[0].text.pieces
        for piece in pieces[self._streamed :]:
            self._listener.piece(piece)
        self._streamed = len(pieces)

    def _conclude(self) -> list[Branch]:
        for branch in self._live.values():
            branch.end("cancelled")
        self._stream()
        return self._branches
