"""A step as plain data: what the scheduler asks of the runner, and what comes back.

Sequences are named by the backend's numbers. The operations come first, in order, and then one forward pass.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from unspool.backends.base import Chunk, Logits


@dataclass(eq=False)
class HostBuffer:
    """A place in host memory for a sequence's saved state. It is empty until the runner has written to it."""

    data: bytes | None = None

    @property
    def size(self) -> int:
        return len(self.data or b"")


class Copy(NamedTuple):
    """Let an empty sequence share the first `length` cells of `source`."""

    sequence: int
    source: int
    length: int


class Truncate(NamedTuple):
    """Keep a sequence's first `length` cells."""

    sequence: int
    length: int


class Shift(NamedTuple):
    """Remove the cells from `start` to `end`, and renumber those after them."""

    sequence: int
    start: int
    end: int


class SwapOut(NamedTuple):
    """Write a sequence's cells to a buffer. They stay in the pool until a `Truncate`."""

    sequence: int
    buffer: HostBuffer


class SwapIn(NamedTuple):
    """Fill an empty sequence from what a `SwapOut` wrote."""

    sequence: int
    buffer: HostBuffer


class Checkpoint(NamedTuple):
    """Write a sequence's recurrent or sliding-window state to a buffer."""

    sequence: int
    buffer: HostBuffer


class Restore(NamedTuple):
    """Go back to `length` cells, with what a `Checkpoint` wrote there."""

    sequence: int
    length: int
    buffer: HostBuffer


Operation = Copy | Truncate | Shift | SwapOut | SwapIn | Checkpoint | Restore


class DraftRequest(NamedTuple):
    """Asks the draft model or the heads for `length` tokens after `tokens`, drawn with the reply's own noise."""

    tokens: list[int]
    length: int
    seed: int
    position: int
    temperature: float


class Work(NamedTuple):
    """One sequence's part in the forward pass. What the draft model or the heads answer is added to the chunk."""

    chunk: Chunk
    draft: DraftRequest | None = None


class Step(NamedTuple):
    """All that the backend is to do next."""

    operations: Sequence[Operation] = ()
    work: Sequence[Work] = ()
    probes: Mapping[int, range] = MappingProxyType({})
    """By sequence, lengths. Afterwards the runner finds the shortest of them that it could be truncated to."""

    @property
    def starts_at_once(self) -> bool:
        """Whether nothing slow comes before the forward pass."""
        is_light = not self.operations or all(isinstance(operation, Truncate) for operation in self.operations)
        return is_light and not any(work.draft for work in self.work)


class StepResult(NamedTuple):
    """What came of a step."""

    chunks: Sequence[Chunk] = ()
    """Those that were evaluated, with the draft model's tokens."""
    logits: Sequence[Logits] = ()
    """For each chunk. They are valid until the next step is submitted."""
    error: Exception | None = None
    """If the forward pass failed. There are no logits then, and any part of the chunks may have been added."""
    lost: Collection[int] = ()
    """Sequences that are empty, since the backend declined an operation. Their chunks were left out."""
    floors: Mapping[int, int] = MappingProxyType({})
    """The answers to `Step.probes`."""
    seconds: float = 0.0
    """Of the forward pass."""
    ignores_layout: bool = False
    """Whether logits are known to be the same bits wherever in the pool a sequence's cells lie."""

    @property
    def num_tokens(self) -> int:
        return sum([len(chunk.tokens) for chunk in self.chunks])
