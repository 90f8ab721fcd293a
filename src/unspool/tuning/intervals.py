"""Confidence intervals for scores, and for paired differences between them."""

import math
from collections.abc import Mapping
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
Unit = tuple[int, int]
"""A case's number and a seed. All settings are tried on the same units, so they share their random numbers."""

RISK = 0.05
_RESAMPLES = 4000
_MOST_DRAWN = 2**22  # values in all resamples together, which bounds their memory
_SUBSETS = 2**15
_NORMAL_FROM = 400  # cases
_POWER = 0.8


class Interval(NamedTuple):
    """A mean with its confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def shown(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"

    @property
    def signed(self) -> str:
        """As a difference is shown."""
        mean, low, high = self
        return f"{mean:+.3f} ({low:+.3f} to {high:+.3f})" if math.isfinite(low) else f"{mean:+.3f}, on too few cases"


def by_case(values: Mapping[Unit, T]) -> dict[int, list[T]]:
    """In the order of the cases' numbers."""
    rows: dict[int, list[T]] = {}
    for (number, _), value in values.items():
        rows.setdefault(number, []).append(value)
    return dict(sorted(rows.items()))


def bootstrap(values: Mapping[Unit, float], risk: float = RISK) -> Interval:
    """Resample the cases, and the seeds within each."""
    table, rng, means = np.array([*by_case(values).values()]), np.random.default_rng(0), list[float]()
    while len(means) < _RESAMPLES:
        count = max(1, min(_RESAMPLES - len(means), _MOST_DRAWN // table.size))
        cases = rng.integers(len(table), size=(count, len(table), 1))
        means.extend(table[cases, rng.integers(table.shape[1], size=(count, *table.shape))].mean((1, 2)))
    low, high = np.quantile(means, [risk / 2, 1 - risk / 2])
    return Interval(float(table.mean()), float(low), float(high))


def paired(differences: Mapping[Unit, float], risk: float) -> Interval:
    """The differences that a sign-flip test over the cases does not reject: quantiles of the means of their subsets.

    It keeps its risk for any number of cases and any kind of score, and so is unbounded if there are too few.
    """
    values = np.array(list(map(fmean, by_case(differences).values())))
    size, mean = len(values), float(values.mean())
    if size >= _NORMAL_FROM and np.count_nonzero(values) >= _NORMAL_FROM // 4:
        half = NormalDist().inv_cdf(1 - risk / 2) * float(values.std(ddof=1)) / math.sqrt(size)
        return Interval(mean, mean - half, mean + half)
    if size < fewest_cases(risk):
        return Interval(mean, -math.inf, math.inf)
    rng, nonzero = np.random.default_rng(0), values[values != 0]
    if 2**size <= _SUBSETS:
        chosen = np.arange(2**size)[:, None] >> np.arange(size) & 1
        sums, counts = chosen @ values, chosen.sum(1)
    else:
        chosen = rng.integers(2, size=(_SUBSETS, len(nonzero)), dtype=np.int8)
        sums, counts = chosen @ nonzero, chosen.sum(1) + rng.binomial(size - len(nonzero), 0.5, _SUBSETS)
    means = np.sort(np.round(sums[counts > 0] / counts[counts > 0], 12))
    beyond = max(0, math.floor(risk / 2 * len(sums)) - (len(sums) - len(means)))  # an empty subset is in both tails
    return Interval(mean, float(means[beyond]), float(means[-1 - beyond]))


def fewest_cases(risk: float) -> int:
    """With fewer, even a difference on every one of them could be luck."""
    return math.ceil(math.log2(2 / risk))


def cases_to_tell(differences: Mapping[Unit, float], risk: float) -> int | None:
    """About how many cases would show a difference of the size that was seen, four times in five. None if it is 0."""
    values = list(map(fmean, by_case(differences).values()))
    if abs(mean := fmean(values)) < 1e-9:
        return None
    normal, spread = NormalDist().inv_cdf, stdev(values) if len(values) > 1 else 0
    count = max(((normal(1 - risk / 2) + normal(_POWER)) * spread / mean) ** 2, fewest_cases(risk), len(values) + 1)
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(math.ceil(count / unit) * unit)
