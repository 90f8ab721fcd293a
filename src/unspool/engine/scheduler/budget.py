"""Chunked prefill: how one batch's tokens are shared among the running sequences."""

from unspool.engine.sequence import Sequence

PREFILL_CHUNK = 64
"""The fewest prompt tokens in a step that also decodes."""

_SMOOTH = 0.05  # seconds that such a step may take, for streams to keep flowing
_WIDE_STEP = 16  # decoding sequences, beyond which a short prompt gets a step to itself


def prefill_chunk(before: int, num_tokens: int, seconds: float) -> int:
    """How many prompt tokens to put beside decoding, after a step of so many. A GPU has time for a whole batch."""
    return (
        max(PREFILL_CHUNK, int(num_tokens * _SMOOTH / seconds)) if num_tokens >= PREFILL_CHUNK and seconds else before
    )


def share_budget(
    ready: list[Sequence], budget: int, step: int, chunk: int = PREFILL_CHUNK, *, must_decode: bool
) -> dict[Sequence, int]:
    """Decoding sequences get their token first. Prefills share the rest, and short ones go ahead for half of it."""
    decoding = [sequence for sequence in ready if sequence.num_uncomputed == 1]
    if len(decoding) == len(ready) <= budget:
        return dict.fromkeys(decoding, 1)
    prefilling = [sequence for sequence in ready if sequence.num_uncomputed != 1]
    if len(decoding) >= budget and len(ready) > budget:  # they take turns
        first = step * budget % len(ready)
        return dict.fromkeys((ready[first:] + ready[:first])[:budget], 1)
    budget = min(budget - len(decoding), chunk) if decoding else budget
    counts, spare = dict[Sequence, int](), budget // 2
    for sequence in prefilling:
        if sequence.num_uncomputed <= spare:
            counts[sequence] = sequence.num_uncomputed
            spare, budget = spare - counts[sequence], budget - counts[sequence]
    if counts and len(decoding) > _WIDE_STEP and not must_decode:
        return counts
    for sequence in prefilling:
        if budget and sequence not in counts:
            counts[sequence] = min(sequence.num_uncomputed, budget)
            budget -= counts[sequence]
    return dict.fromkeys(decoding, 1) | counts
