"""Drawing by Gumbel-max, with noise that is a hash of the seed, the position and the token.

A draw therefore never depends on other sequences, on rollbacks, or on which other candidates survived.
"""

import math
import operator
from collections.abc import Iterator

import numpy as np

from unspool.sampling.candidates import Candidates

_BITS = 2**64 - 1
# SplitMix64's constants.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_TO_UNIT = 2.0**-53 - 2.0**-106  # scales 53 bits to strictly between 0 and 1
_FEW = 16  # candidates, for which plain Python is quicker than a dozen array operations
_U = {value: np.uint64(value) for value in (_STEP, _FIRST, _SECOND, 11, 27, 30)}


def hash64(*numbers: int) -> int:
    """Hash whole numbers to 64 bits."""
    state = 0
    for number in numbers:
        state = (state + (number + 1) * _STEP) & _BITS
        state = (state ^ state >> 30) * _FIRST & _BITS
        state = (state ^ state >> 27) * _SECOND & _BITS
        state ^= state >> 31
    return state


def draw(candidates: Candidates, seed: int, position: int) -> int:
    ids = candidates.ids
    if len(ids) == 1:
        return int(ids[0])
    key, logits = hash64(seed, position), candidates.logits - candidates.best
    if len(ids) <= _FEW:
        return max(zip(map(operator.add, logits.tolist(), _noise(ids.tolist(), key)), ids.tolist(), strict=True))[1]  # type: ignore[no-any-return]
    bits = ids.view(np.uint64) * _U[_STEP] + np.uint64(key)
    bits = (bits ^ bits >> _U[30]) * _U[_FIRST]
    bits = (bits ^ bits >> _U[27]) * _U[_SECOND]
    return int(ids[(logits - np.log(-np.log(((bits >> _U[11]) + 0.5) * _TO_UNIT))).argmax()])


def _noise(ids: list[int], key: int) -> Iterator[float]:
    """The same numbers as the arrays above give."""
    for token in ids:
        bits = (token * _STEP + key) & _BITS
        bits = (bits ^ bits >> 30) * _FIRST & _BITS
        bits = (bits ^ bits >> 27) * _SECOND & _BITS
        yield -math.log(-math.log(((bits >> 11) + 0.5) * _TO_UNIT))
