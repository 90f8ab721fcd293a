"""The search: ask Optuna for a batch of settings, try them together, and tell it how they did."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState
from tqdm import tqdm

from unspool.errors import InputError
from unspool.sampling.draw import hash64
from unspool.tuning.evaluation.evaluator import Evaluation, Setting
from unspool.tuning.evaluation.executors import LocalExecutor
from unspool.tuning.intervals import Unit
from unspool.tuning.search.space import Range
from unspool.tuning.search.study import Trial, trials_of

_BEFORE_PRUNING = 12  # trials
_PRUNED_SHARE = 40  # per cent
_FAILURES_IN_A_ROW = 16  # with no success at all, they end the study


@dataclass(frozen=True)
class Goal:
    """The metrics that a search maximises, and the diversity that it must keep."""

    names: Sequence[str]
    floor: float
    """On diversity."""
    greedy_may_win: bool = False

    def allows(self, scores: Mapping[str, float]) -> bool:
        return scores.get("diversity", 1) >= self.floor

    def values(self, scores: Mapping[str, float]) -> list[float]:
        """What the search maximises. Under the floor a score sinks, the further the more."""
        shortfall = 0 if self.allows(scores) else 1.5 - scores["diversity"] / self.floor
        return [scores[name] - shortfall * max(1, abs(scores[name])) for name in self.names]

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted((t for t in trials if t.state == "complete"), key=lambda t: self.values(t.scores), reverse=True)

    def front(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those that no other beats on every objective."""
        ranked = self.ranked(trials)
        values = np.array([self.values(trial.scores) for trial in ranked])
        return [
            t
            for t, own in zip(ranked, values, strict=True)
            if not ((values >= own).all(1) & (values > own).any(1)).any()
        ]


def _method(name: str, seed: int, batch: int) -> optuna.samplers.BaseSampler:
    with warnings.catch_warnings(action="ignore"):
        if name == "bayes":
            return optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=max(10, batch))
        if name == "genetic":
            blend = optuna.samplers.nsgaii.BLXAlphaCrossover()  # the usual crossover only swaps values
            return optuna.samplers.NSGAIISampler(seed=seed, population_size=max(8, batch), crossover=blend)
        return optuna.samplers.RandomSampler(seed=seed)


@dataclass
class Optimizer:
    """Runs an Optuna study's trials on an executor, a batch at a time."""

    study: optuna.Study
    executor: LocalExecutor
    space: Mapping[str, Range]
    goal: Goal
    units: Sequence[Unit]
    setting_for: Callable[[Mapping[str, Any]], Setting]

    def run(self, method: str, *, trials: int, seconds: float | None, batch: int, seed: int, progress: bool) -> None:
        """Until the study has `trials` in all, or the time is up."""
        done = trials_of(self.study)
        if not self.goal.ranked(done):  # failures from before a fix do not use up the budget
            done = []
        self.study.sampler = _method(method, hash64(seed, len(self.study.trials)) >> 32, batch)
        usual = {name: span.usual for name, span in self.space.items()}
        usual |= {"temperature": self.space["temperature"].low} if self.goal.greedy_may_win else {}
        for name, span in self.space.items():
            for choice in () if done else span.choices:  # so that chance skips none, and all start on equal terms
                self.study.enqueue_trial(usual | {name: choice})
            if span.is_choice and len(self.space) == 1:  # more trials would only repeat these
                trials = min(trials, len(span.choices))
        deadline, before = time.monotonic() + (seconds or math.inf), len(done)

        def batches() -> Iterator[tuple[list[optuna.Trial], Sequence[Any]]]:
            for asked in range(before, trials, batch):
                if asked and time.monotonic() >= deadline:
                    return
                group = [self.study.ask(self._distributions()) for _ in range(min(batch, trials - asked))]
                yield group, ([self.setting_for(trial.params) for trial in group], self.units, self._prune_below())

        with tqdm(total=trials, initial=min(before, trials), unit="trial", disable=None if progress else True) as bar:
            for group, outcomes in self.executor.map("evaluate", batches()):
                done += map(self._tell, group, outcomes)
                bar.update(len(outcomes))
                if ranked := self.goal.ranked(done):
                    bar.set_postfix_str(f"best {self.goal.names[0]} {ranked[0].scores[self.goal.names[0]]:.3f}")
                elif len(done) >= _FAILURES_IN_A_ROW:
                    break
        if not self.goal.ranked(done):
            raise InputError(f"Every trial failed. {done[-1].error}")

    def _distributions(self) -> dict[str, optuna.distributions.BaseDistribution]:
        kinds = optuna.distributions
        return {
            name: kinds.CategoricalDistribution(list(r.choices))
            if r.is_choice
            else kinds.IntDistribution(int(r.low), int(r.high), log=r.log)
            if r.whole
            else kinds.FloatDistribution(r.low, r.high)
            for name, r in self.space.items()
        }

    def _prune_below(self) -> float | None:
        """Only trials that are worse than most after the first units are stopped, and only with one objective."""
        if len(self.goal.names) > 1:
            return None
        early = [
            value for trial in self.study.get_trials(deepcopy=False) for value in trial.intermediate_values.values()
        ]
        return float(np.percentile(early, _PRUNED_SHARE)) if len(early) >= _BEFORE_PRUNING else -math.inf

    def _tell(self, trial: optuna.Trial, outcome: Evaluation) -> Trial:
        state = "failed" if outcome.error else "pruned" if outcome.pruned else "complete"
        scores = {} if outcome.error else outcome.means()
        result = {
            "state": state,
            "scores": scores,
            "sample": next(iter(outcome.texts.values()), ""),
            "error": outcome.error or "",
        }
        trial.set_user_attr("result", result)
        if outcome.early is not None and not outcome.error:
            trial.report(outcome.early, 0)
        if state == "complete":
            self.study.tell(trial, self.goal.values(scores))
        else:
            self.study.tell(trial, state=TrialState.FAIL if outcome.error else TrialState.PRUNED)
        return Trial(trial.number, params=trial.params, **result)  # type: ignore[arg-type]
