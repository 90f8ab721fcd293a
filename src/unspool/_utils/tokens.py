"""Comparing and searching lists of token ids."""

from collections.abc import Iterable, Sequence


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
