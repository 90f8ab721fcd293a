"""A run's own options, and which cases and seeds it uses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unspool.config.params import param
from unspool.errors import OptionError
from unspool.sampling.draw import hash64
from unspool.tuning.cases import Case
from unspool.tuning.examples import example_pool, example_sets
from unspool.tuning.intervals import Unit
from unspool.tuning.setup import RunOptions

_CHECKED_OUTPUTS = 48  # for each contender, unless that takes more than the most seeds for a case
_MOST_SEEDS = 16
_USUAL_FLOOR = 0.3
_FEWEST_SEARCHED = 4  # cases, when more than a third are held out


class Split(NamedTuple):
    """What the cases are used for."""

    searched: list[Unit]
    checked: list[Unit]
    held_out: int
    """How many cases only the final check sees. With none, it sees the search's cases under fresh seeds."""
    example_sets: list[tuple[int, ...]]


@dataclass(frozen=True)
class Plan(RunOptions):
    """The options of `tune` itself."""

    search: str = param("bayes", "How settings are chosen.", choices=("bayes", "genetic", "random"))
    trials: int = param(100, "Trials in all, counting those of earlier runs.", low=1)
    time_budget: float | None = param(None, "Seconds after which no more trials start.", kind=float, low=0.001)
    samples: int | None = param(
        None, "Outputs for each case in a trial. Default: 2 where diversity counts, else 1.", kind=int, low=1
    )
    min_diversity: float | None = param(
        None,
        "The floor on diversity between samples. Default: 0.3, or 0 with a task metric.",
        kind=float,
        low=0,
        high=1,
    )
    examples: bool = param(False, "Also search which of the cases to show as few-shot examples.")
    example_sets: int = param(12, "With examples, how many sets of them are tried.", low=1, high=1000)
    max_examples: int = param(16, "With examples, the most that are shown at once.", low=1, high=64)
    save: str | None = param(None, "Keep the best setting as a set-up of this name.", kind=str)
    held_out: float | None = param(
        None,
        "The share of the cases that only the final check sees. Default: a third, and at least 8 of 12 or more.",
        kind=float,
        low=0,
        high=0.9,
    )
    check_seeds: int | None = param(
        None, "Fresh seeds for each case in the final check. Default: 4 to 16.", kind=int, low=2
    )
    together: int = param(8, "Trials that are tried at once, and share what they have in common.", low=1, high=1024)
    storage: str | None = param(None, "A PostgreSQL URL to keep the study at. Default: SQLite in the folder.", kind=str)

    def floor(self, *, has_right_answers: bool) -> float:
        """Where answers are right or wrong, greedy decoding may rightly win."""
        return _USUAL_FLOOR * (not has_right_answers) if self.min_diversity is None else self.min_diversity

    def split(self, cases: Sequence[Case], seed: int, *, diversity_counts: bool, enough: int) -> Split:
        """Unless `held_out` is given, `enough` cases are held out, if that leaves some to search on."""
        samples = self.samples or 1 + diversity_counts
        if diversity_counts and samples < 2:
            raise OptionError("Diversity needs samples of 2 or more. Raise it, or pass --min-diversity 0.")
        count = len(cases)
        order = random.Random(seed).sample(range(count), count)
        held = min(count - 1, math.ceil(count * (1 / 3 if self.held_out is None else self.held_out)))
        if self.held_out is None and count >= enough + _FEWEST_SEARCHED:
            held = max(held, enough)
        pool = example_pool(cases, order[held:], order[:held]) if self.examples else []
        searched = [case for case in order[held:] if case not in pool]
        checked = order[:held] or searched
        fresh = self.check_seeds or max(4, min(_MOST_SEEDS, math.ceil(_CHECKED_OUTPUTS / len(checked))))
        return Split(
            [(case, hash64(seed, case, sample) >> 33) for sample in range(samples) for case in searched],
            [(case, hash64(seed, case, sample, 1) >> 33) for case in checked for sample in range(fresh)],
            held,
            example_sets(cases, pool, self.example_sets, self.max_examples, seed) if pool else [],
        )
