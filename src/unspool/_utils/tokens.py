"""Comparing and searching lists of token ids."""

from collections.abc import Iterable, Iterator, Sequence

_MAX_OCCURRENCES = 8  # of a probe, in a history that repeats itself


def as_string(tokens: Iterable[int]) -> str:
    """One character a token, since Python searches strings quickly."""
    return "".join([chr(token) if 0 <= token < 0x110000 else "\0" for token in tokens])


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix. Strides double, since most pairs differ at once and slices compare quickly."""
    length, stride, end = 0, 8, min(len(first), len(second))
    while stride and length < end:
        stop = min(length + stride, end)
        if first[length:stop] == second[length:stop]:
            length, stride = stop, stride * 2
        else:
            end, stride = stop - 1, (stop - length) // 2
    return length


def occurrences(text: str, probe: str, start: int, stop: int) -> Iterator[int]:
    """The first few places from `start` up to `stop` where `probe` begins."""
    for _ in range(_MAX_OCCURRENCES if probe else 0):
        if (start := text.find(probe, start, stop + len(probe) - 1)) < 0:
            return
        yield start
        start += 1
