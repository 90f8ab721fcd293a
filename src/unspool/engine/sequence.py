"""What the scheduler works on: sequences, and the jobs that own them."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from unspool.backends.base import Logits
from unspool.engine.kv_cache.manager import CacheScope, Slot
from unspool.engine.window import Window


@dataclass(eq=False)
class Sequence:
    """Tokens in view, of which the slot holds a prefix. The scheduler closes the gap."""

    tokens: list[int]
    window: Window
    owner: CacheScope
    num_logits: int = 1
    """How many of the last tokens still owe their logits. At 0 the sequence rests."""
    max_new_tokens: int | None = None
    """If set, the window makes room for no more than this many further tokens."""
    reused: int | None = None
    """Tokens that came from the cache when it first ran."""
    draft: list[int] = field(default_factory=list)
    """Guesses that the step in progress evaluates after the tokens."""
    slot: Slot | None = field(default=None, repr=False)
    job: "Job" = field(init=False, repr=False)

    @property
    def computed(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def fork(self) -> "Sequence":
        clone = copy.copy(self)
        clone.tokens, clone.owner, clone.slot, clone.draft = self.tokens.copy(), self.owner.fork(), None, []
        return clone

    def push(self, token: int) -> None:
        self.tokens.append(token)
        self.num_logits = 1

    def retract(self, count: int) -> None:
        """Take back the last tokens, of which some may already have left the window."""
        in_view = min(count, len(self.tokens) - self.window.tail_start)
        del self.tokens[len(self.tokens) - in_view :]
        self.window = replace(self.window, dropped=self.window.dropped - (count - in_view))
        self.num_logits = 1


class Job(ABC):
    """One request. All its methods run on the engine's thread."""

    sequences: list[Sequence]
    """Those that have work left. The job is done when there are none."""
    exact = False
    """Never shift, and never take shifted cells."""
    alone: object = None
    """If set, it runs in an otherwise empty pool, and this is the family of its sequences, which no one else has."""
    retain = False
    """Its owner is likely to come back, so its cells are worth parking."""
    idle = False
    """Run only while no other kind of job is there."""
    media: object = None
    """Kept alive for the backend, while the job runs."""
    cancelled = False
    """Set from any thread."""

    @abstractmethod
    def advance(self, sequence: Sequence, logits: Logits) -> None:
        """Use the logits that `sequence` asked for: extend it, let it rest, or remove it from `sequences`."""

    @abstractmethod
    def finish(self, error: BaseException | None) -> None:
        """Called once, when it is done, cancelled or has failed."""

    def draft(self, sequence: Sequence, limit: int, streams: int) -> list[int]:
        """Up to `limit` guesses at the next tokens, to check in a step that has `streams` sequences."""
        return []

    def spent(self) -> list[CacheScope]:
        """Owners whose cells nothing will want again. Each is reported once."""
        return []
