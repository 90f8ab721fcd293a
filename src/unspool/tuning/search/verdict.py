"""The best trial's score is partly luck. So the finalists are scored again, on what the search never saw."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optuna

from unspool.errors import InputError
from unspool.sampling import Sampler, Temperature
from unspool.tuning.evaluation.evaluator import Evaluation, Setting
from unspool.tuning.intervals import RISK, Interval, Unit, bootstrap, cases_to_tell, fewest_cases, paired
from unspool.tuning.search.optimizer import Optimizer
from unspool.tuning.search.space import CHOICES
from unspool.tuning.search.study import Trial

_FINALISTS = 3
_FIRST_PROBED = 4  # units; each later round goes eight times as far
ENOUGH_CASES = fewest_cases(RISK / (_FINALISTS + 1))
"""With fewer held out, even a gain on each of them could be luck."""


@dataclass(frozen=True)
class Contender:
    """A setting in the final check, with its results there."""

    name: str
    setting: Setting
    params: Mapping[str, Any]
    in_search: float | None
    """Its score during the search."""
    outcome: Evaluation
    score: Interval
    gain: Interval
    """Over the defaults, case by case. It is unbounded if there are too few."""
    cases_to_tell: int | None
    """About how many held-out cases would show a gain of the size that was seen."""
    allowed: bool
    """Whether it keeps to the floor on diversity."""

    @property
    def label(self) -> str:
        count = len(self.setting.examples)
        return self.name + f", {count} example{'s' * (count > 1)}" * bool(count)

    @property
    def gained(self) -> bool:
        return self.allowed and self.gain.low > 0


@dataclass(frozen=True)
class Verdict:
    """What the final check found."""

    contenders: list[Contender]
    """The finalists, best first, then the defaults and greedy decoding."""
    irrelevant: list[str]
    """Searched settings that the winner leaves out, since that changes none of its scores."""
    importances: dict[str, float]

    @property
    def winner(self) -> Contender:
        return self.contenders[0]

    @property
    def gained(self) -> bool:
        return self.winner.gained


def decide(
    search: Optimizer, trials: Sequence[Trial], fresh: Sequence[Unit], default: Sampler | None, *, is_held_out: bool
) -> Verdict:
    """Held-out cases stand for all cases, so each is one observation. Otherwise each output is, of its own case."""
    goal, metric = search.goal, search.goal.names[0]
    ranked = (goal.front(trials) if len(goal.names) > 1 else goal.ranked(trials))[:_FINALISTS]
    finalists: list[tuple[str, Mapping[str, Any], float | None]] = [
        (f"trial {trial.number}", trial.params, trial.scores[metric]) for trial in ranked
    ]
    if goal.greedy_may_win:
        prompt = {name: value for name, value in ranked[0].params.items() if name in CHOICES}
        finalists.insert(0, ("temperature 0", {"temperature": 0, **prompt}, None))
    settings = [search.setting_for(params) for _, params, _ in finalists]
    settings += [Setting(default), Setting(Sampler(Temperature(0)))]
    entries = [*finalists, ("defaults", {}, None), ("greedy", {}, None)]
    outcomes: list[Evaluation] = search.executor.call("evaluate", settings, fresh)
    for outcome in outcomes:  # an output that cannot be scored counts as the worst that was seen
        worst = min((value for other in outcomes for value in other.values(metric).values()), default=None)
        if worst is None:
            raise InputError(f"The finalists could not be scored again. {outcome.error}")
        for unit in fresh:
            outcome.texts.setdefault(unit, "")
            outcome.scores.setdefault(unit, {metric: worst})

    def differences(ours: Evaluation, theirs: Evaluation) -> dict[Unit, float]:
        own, other = ours.values(metric), theirs.values(metric)
        return {unit if is_held_out else (at, 0): own[unit] - other[unit] for at, unit in enumerate(own)}

    # Several finalists have several chances to look good by luck, so each takes only its share of the risk.
    risk, contenders = RISK / len(finalists), []
    for (name, params, before), setting, outcome in zip(entries, settings, outcomes, strict=True):
        gains, score = differences(outcome, outcomes[-2]), bootstrap(outcome.values(metric))
        gain, needed, allowed = paired(gains, risk), cases_to_tell(gains, risk), goal.allows(outcome.means())
        contenders.append(Contender(name, setting, params, before, outcome, score, gain, needed, allowed))
    best = sorted(contenders[:-2], key=lambda c: (c.allowed, c.gained, c.score.mean), reverse=True)
    plain = contenders[0]
    is_plain_as_good = goal.greedy_may_win and plain.gained == best[0].gained
    if is_plain_as_good and paired(differences(best[0].outcome, plain.outcome), risk).low <= 0:
        best.sort(key=lambda one: one is not plain)  # a trial's many values win only if they are shown to help
    params = _without_irrelevant(search, best[0].params, fresh)
    best[0] = replace(best[0], params=params, setting=search.setting_for(params))
    return Verdict([*best, *contenders[-2:]], [one for one in search.space if one not in params], _importances(search))


def _without_irrelevant(search: Optimizer, params: Mapping[str, Any], units: Sequence[Unit]) -> Mapping[str, Any]:
    """Leave settings out one at a time, since two may each hide what the other does.

    Temperature goes last, and only if its highest value changes nothing either: leaving it out turns sampling on.
    """
    for name in sorted(params, key=lambda one: one == "temperature"):
        rest = {other: value for other, value in params.items() if other != name}
        tried = [rest, *([{**rest, name: search.space[name].high}] if name == "temperature" else [])]
        if (name not in CHOICES or params[name]) and _score_alike(search, [params, *tried], units):
            params = rest
    return params


def _score_alike(search: Optimizer, variants: Sequence[Mapping[str, Any]], units: Sequence[Unit]) -> bool:
    """In growing rounds, since a setting that matters soon shows it."""
    settings, start, end = list(map(search.setting_for, variants)), 0, _FIRST_PROBED
    names = [*search.goal.names, *["diversity"] * bool(search.goal.floor)]
    while start < len(units):
        outcomes: list[Evaluation] = search.executor.call("evaluate", settings, units[start:end])
        if any(one.error or one.values(name) != outcomes[0].values(name) for one in outcomes for name in names):
            return False
        start, end = end, 8 * end
    return True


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
