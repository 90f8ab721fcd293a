"""Jobs that write text, and the plainest of them: drawing one or several samples."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol

from unspool.backends.base import Logits
from unspool.engine.jobs.branch import Branch, Choice
from unspool.engine.kv_cache.manager import CacheScope
from unspool.engine.sequence import Job, Sequence
from unspool.engine.speculative.speculator import Speculator
from unspool.engine.window import Window
from unspool.sampling.logprobs import TokenReport


@dataclass(frozen=True)
class GenerationResult:
    choices: list[Choice]
    """Best first."""
    window: Window
    """As the first choice left it."""
    cached: int


class Listener(Protocol):
    """Hears of a reply's progress, on the engine's thread. Neither method may block or raise."""

    def piece(self, text: str, reports: list[TokenReport]) -> None: ...

    def done(self, result: GenerationResult | BaseException) -> None: ...


class GenerationJob(Job):
    def __init__(self, root: Branch, listener: Listener) -> None:
        self._listener = listener
        self._first = root.sequence
        self._spent: list[CacheScope] = []
        root.sequence.job = self

    def spent(self) -> list[CacheScope]:
        spent, self._spent = self._spent, []
        return spent

    @abstractmethod
    def _conclude(self) -> list[Branch]:
        """End what is unfinished, stream what is left, and return the choices, best first."""

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            self._listener.done(error)
            return
        branches = self._conclude()
        choices = [branch.choice() for branch in branches]
        self._listener.done(GenerationResult(choices, branches[0].sequence.window, self._first.reused or 0))


class SamplingJob(GenerationJob):
    """Independent draws from one prompt, of which the first is streamed.

    Branches that have drawn the same tokens so far share one sequence, and so one evaluation of them.
    """

    def __init__(self, branches: list[Branch], listener: Listener, drafter: Speculator | None) -> None:
        super().__init__(branches[0], listener)
        for branch in branches:
            branch.sequence.job = self
        self._branches = branches
        self._groups = {} if branches[0].finish_reason else {self._first: branches}
        self._drafter = drafter
        self._streamed = self._reported = 0
        self.sequences = list(self._groups)

    def advance(self, sequence: Sequence, logits: Logits) -> None:
        group = self._groups.pop(sequence)
        for branch in group[1:]:
            other = branch.sequence
            if other.window is not sequence.window:
                other.tokens, other.window = sequence.tokens.copy(), sequence.window
            other.reused = sequence.reused
        parted: dict[tuple[int, ...], list[Branch]] = {}
        for branch in group:
            branch.take(branch.chain.pick(logits[-1], traced=branch.is_reported))
            if not branch.finish_reason:
                parted.setdefault((len(branch.tokens), *branch.tokens[-1:]), []).append(branch)
        self._groups |= {branches[0].sequence: branches for branches in parted.values()}
        self.sequences = list(self._groups)
        if not parted and sequence is not self._first:
            self._spent.append(sequence.owner)
        if self._drafter is not None and parted and group[0].tokens:
            self._drafter.follow(group[0].tokens)
        self._stream()

    def draft(self, sequence: Sequence, limit: int, streams: int) -> list[int]:
        if self._drafter is None:
            return []
        branch = self._branches[0]
        limit = limit if branch.left is None else min(limit, branch.left - 1)
        return self._drafter.draft(sequence.tokens, branch.chain, limit, streams)

    def _stream(self) -> None:
        first = self._branches[0]
        if len(first.text.pieces) > self._streamed or (first.finish_reason and len(first.reports) > self._reported):
            reports = first.reports[self._reported : first.text.settled]
            self._listener.piece("".join(first.text.pieces[self._streamed :]), reports)
            self._streamed, self._reported = len(first.text.pieces), self._reported + len(reports)

    def _conclude(self) -> list[Branch]:
        for branch in self._branches:
            if not branch.finish_reason:
                branch.end("cancelled")
        if self._drafter is not None:
            self._drafter.shared.replies.add(self._branches[0].tokens)
        self._stream()
        return self._branches
