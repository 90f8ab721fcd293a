"""The best trial's score is partly luck. So the finalists are scored again, on what the search never saw."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optuna

from unspool.errors import InputError
from unspool.sampling import Sampler, Temperature
from unspool.tuning.evaluation.evaluator import Evaluation, Unit
from unspool.tuning.search.optimizer import Optimizer
from unspool.tuning.search.study import Trial

_FINALISTS = 3
_RESAMPLES = 4000
_RISK = 0.05
_PROBED_UNITS = 2


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Contender:
    name: str
    sampler: Sampler | None
    params: Mapping[str, Any]
    in_search: float | None
    """Its score during the search."""
    outcome: Evaluation
    score: Interval
    gain: Interval
    """Over the defaults, unit by unit."""
    allowed: bool
    """Whether it keeps to the floor on diversity."""


@dataclass(frozen=True)
class Verdict:
    contenders: list[Contender]
    """The finalists, best first, then the defaults and greedy decoding."""
    irrelevant: list[str]
    """Settings whose whole range, with the winner's others, changed no output."""
    importances: dict[str, float]

    @property
    def winner(self) -> Contender:
        return self.contenders[0]

    @property
    def gained(self) -> bool:
        return self.winner.allowed and self.winner.gain.low > 0


def bootstrap(values: Mapping[Unit, float], risk: float = _RISK) -> Interval:
    """Resample the cases, and the seeds within each."""
    numbers = sorted({number for number, _ in values})
    table = np.array([[value for (case, _), value in values.items() if case == number] for number in numbers])
    rng = np.random.default_rng(0)
    cases = rng.integers(len(table), size=(_RESAMPLES, len(table), 1))
    seeds = rng.integers(table.shape[1], size=(_RESAMPLES, *table.shape))
    low, high = np.quantile(table[cases, seeds].mean((1, 2)), [risk / 2, 1 - risk / 2])
    return Interval(float(table.mean()), float(low), float(high))


def decide(search: Optimizer, trials: Sequence[Trial], fresh: Sequence[Unit], default: Sampler | None) -> Verdict:
    goal, metric = search.goal, search.goal.names[0]
    finalists = (goal.front(trials) if len(goal.names) > 1 else goal.ranked(trials))[:_FINALISTS]
    entries: list[tuple[str, Sampler | None, Trial | None]] = [
        (f"trial {t.number}", search.sampler_for(t.params), t) for t in finalists
    ]
    entries += [("defaults", default, None), ("greedy", Sampler(Temperature(0)), None)]
    outcomes: list[Evaluation] = search.executor.call("evaluate", [sampler for _, sampler, _ in entries], fresh)
    for outcome in outcomes:  # an output that cannot be scored counts as the worst that was seen
        worst = min((value for other in outcomes for value in other.values(metric).values()), default=None)
        if worst is None:
            raise InputError(f"The finalists could not be scored again. {outcome.error}")
        for unit in fresh:
            outcome.texts.setdefault(unit, "")
            outcome.scores.setdefault(unit, {metric: worst})
    baseline, contenders = outcomes[-2].values(metric), []
    for (name, sampler, trial), outcome in zip(entries, outcomes, strict=True):
        values = outcome.values(metric)
        # Several finalists have several chances to look good by luck, so each takes only its share of the risk.
        gain = bootstrap({unit: value - baseline[unit] for unit, value in values.items()}, _RISK / len(finalists))
        params, before = (trial.params, trial.scores[metric]) if trial else ({}, None)
        contenders.append(
            Contender(name, sampler, params, before, outcome, bootstrap(values), gain, goal.allows(outcome.means()))
        )
    best = sorted(contenders[:-2], key=lambda c: (c.allowed, c.gain.low > 0, c.score.mean), reverse=True)
    return Verdict([*best, *contenders[-2:]], _irrelevant(search, best[0].params), _importances(search))


def _irrelevant(search: Optimizer, params: Mapping[str, Any]) -> list[str]:
    changes = [{}, *({name: end} for name, span in search.space.items() for end in span[:2])]
    samplers = [search.sampler_for({**params, **change}) for change in changes]
    same, *changed = (
        o.texts for o in search.executor.call("evaluate", samplers, search.units[:_PROBED_UNITS], None, False)
    )
    return [name for at, name in enumerate(search.space) if changed[2 * at] == same == changed[2 * at + 1]]


def _importances(search: Optimizer) -> dict[str, float]:
    """PED-ANOVA: how differently a setting is spread among the best trials than among all."""
    with warnings.catch_warnings(action="ignore"):
        try:
            evaluator = optuna.importance.PedAnovaImportanceEvaluator()
            return optuna.importance.get_param_importances(
                search.study, evaluator=evaluator, target=lambda t: -t.values[0]
            )
        except (ValueError, RuntimeError):  # too few trials
            return {}
