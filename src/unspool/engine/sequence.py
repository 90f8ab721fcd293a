"""What the scheduler works on: sequences, and the jobs that own them."""

import copy
import enum
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field, replace

from unspool.backends.base import Contrast, Logits
from unspool.engine.kv_cache.slot import CacheScope, Slot
from unspool.engine.step import DraftRequest
from unspool.engine.window import Cut, Window, apply_cuts, slide
from unspool.sampling.fused import NativeDraw


@dataclass(eq=False)
class Sequence:
    """The tokens in the context window. Its slot holds a computed prefix, and the scheduler computes the rest."""

    tokens: list[int]
    window: Window
    scope: CacheScope
    num_logits: int = 1
    """How many of the last tokens still need their logits. At 0 the sequence is not scheduled."""
    max_new_tokens: int | None = None
    """If set, the window makes room for no more than this many further tokens."""
    num_cached: int | None = None
    """Tokens that came from the prefix cache when it first ran."""
    can_shift: bool = False
    """Whether its window moves by a context shift. If not, it is recomputed."""
    draft: list[int] = field(default_factory=list)
    """Draft tokens that the step in progress verifies after `tokens`."""
    checkpoint_at: frozenset[int] = frozenset()
    """The lengths at which prefill stops, for a checkpoint to be taken."""
    contrast: Contrast | None = None
    slot: Slot | None = field(default=None, repr=False)
    job: "Job" = field(init=False, repr=False)

    @property
    def num_computed(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def placed(self) -> Slot:
        """The slot of a sequence that is running."""
        assert self.slot is not None
        return self.slot

    def next_window(self, context: int) -> tuple[Window, list[Cut]]:
        """The window that it needs for its next token, and the cuts that lead there."""
        return slide(self.window, len(self.tokens), context, shift=self.can_shift, max_new_tokens=self.max_new_tokens)

    def slide(self, context: int) -> list[Cut]:
        """Move on to `next_window`. Returns the cuts, which are still to be made in its slot."""
        window, cuts = self.next_window(context)
        if cuts:
            self.window, self.tokens[:] = apply_cuts(window, cuts, self.tokens)
        return cuts

    def fork(self) -> "Sequence":
        clone = copy.copy(self)
        clone.tokens, clone.scope, clone.slot, clone.draft = self.tokens.copy(), self.scope.fork(), None, []
        return clone

    def push(self, token: int) -> None:
        self.tokens.append(token)
        self.num_logits = 1

    def retract(self, count: int) -> None:
        """Take back the last tokens, of which some may already have left the window."""
        # After a very short prompt, the reply's first tokens are pinned, as sinks.
        evicted = min(self.window.dropped, max(0, count - max(0, len(self.tokens) - self.window.tail_start)))
        del self.tokens[len(self.tokens) - count + evicted :]
        self.window = replace(self.window, dropped=self.window.dropped - evicted)
        self.num_logits = 1


class Status(enum.Enum):
    """Where a job stands."""

    WAITING = enum.auto()
    """Not yet admitted, or preempted."""
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    FAILED = enum.auto()

    @property
    def has_ended(self) -> bool:
        return self not in (Status.WAITING, Status.RUNNING)


@dataclass(frozen=True)
class Policy:
    """How the scheduler and the KV cache treat a job."""

    exact: bool = False
    """Never shift the context, and never reuse shifted cells."""
    isolated: bool = False
    """Run alone, and reuse no other job's cells, so that results are reproducible."""
    retain: bool = False
    """Its scope is likely to come back, so its cells are worth swapping out."""
    background: int = 0
    """If not 0, run only while there is no job with a lower number."""
    endless: bool = False
    """It may run for longer than a context's worth of tokens, so nothing waits for its end."""
    salt: str = ""
    """Only jobs with the same salt share cells."""


@dataclass
class JobTimes:
    """When a job ran, by `time.perf_counter`. Each time is 0 until it has happened."""

    started: float = 0
    first_logits: float = 0
    last_logits: float = 0
    num_prefilled: int = 0
    """The tokens computed between the first two."""
    intervals: "array[float]" = field(default_factory=lambda: array("f"))
    """Seconds from each step that gave it logits to the next."""

    def note_logits(self, now: float) -> None:
        if 0 < self.last_logits < now:
            self.intervals.append(now - self.last_logits)
        self.first_logits, self.last_logits = self.first_logits or now, now


class Job(ABC):
    """One request inside the engine. Once it is submitted, only the engine's thread changes it."""

    media: object = None
    """Its images, which the backend needs alive while it runs."""

    def __init__(self, first: Sequence, policy: Policy) -> None:
        first.job = self
        self.first = first
        """The sequence that holds the prompt. Any others are forks of it."""
        self.policy = policy
        self.batch: object = self
        """The same for all jobs that were submitted together."""
        self.status = Status.WAITING
        self.times = JobTimes()
        self.prefilled: tuple[int, int] | None = None
        """While it waits for its first logits: the prompt's tokens that are computed or cached, and all of them."""
        self.sequences = [first]
        """Those that have work left. The job is finished when there are none."""

    @abstractmethod
    def advance(self, sequence: Sequence, logits: Logits) -> None:
        """Use the logits that `sequence` asked for: extend it, leave it unscheduled, or remove it from `sequences`."""

    @abstractmethod
    def finish(self, error: BaseException | None) -> None:
        """Called once, when it has finished, is cancelled or has failed."""

    def num_candidates(self, sequence: Sequence) -> int:
        """How many of the likeliest tokens will do for the sequence's next logits. 0 if it needs them all."""
        return 0

    def prepare(self, sequence: Sequence, logits: Logits) -> NativeDraw | None:
        """The draw that `advance` will make from these logits, if it can be made together with others."""
        return None

    def deliver(self) -> None:  # noqa: B027 (a job need not stream)
        """Send its reader what the last step produced."""

    def look_ahead(self, sequence: Sequence) -> None:  # noqa: B027
        """Do what the sequence's next draw can do without its logits, which are being computed."""

    def forced(self, sequence: Sequence) -> list[int]:
        """Tokens that are sure to come next, and whose logits it needs. They are evaluated as drafts."""
        return []

    def propose(self, sequence: Sequence, limit: int, num_decoding: int) -> list[int] | DraftRequest:
        """Up to `limit` draft tokens, to verify in a step that decodes `num_decoding` sequences."""
        return []

    def pop_finished_scopes(self) -> list[CacheScope]:
        """Scopes whose cells will not be needed again. Each is reported once."""
        return []
