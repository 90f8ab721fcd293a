"""What a run found, as figures and in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unspool.frontend.request.options import resolve
from unspool.sampling import Sampler
from unspool.tuning.cases import Case
from unspool.tuning.evaluation.evaluator import cut_notes
from unspool.tuning.examples import as_messages
from unspool.tuning.metrics.labels import confusion
from unspool.tuning.metrics.scorer import labelled
from unspool.tuning.search.optimizer import Goal
from unspool.tuning.search.space import CHOICES, EXAMPLES, SYSTEM, Range
from unspool.tuning.search.study import Trial
from unspool.tuning.search.verdict import ENOUGH_CASES, Verdict


def settings_text(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{'example set' if name == EXAMPLES else name} {value:.4g}" for name, value in params.items())


def without_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    kept = [at for at in range(len(rows[0])) if any(row[at] for row in rows[1:])]
    return [[row[at] for at in kept] for row in rows]


def too_few_cases(held_out: int) -> str:
    return (
        f"It takes {ENOUGH_CASES} held-out cases to be sure of showing a clear gain, and this has {held_out}. "
        "Add cases, raise --held-out, or pass --held-out 0 for a verdict that holds only for these cases."
    )


@dataclass(frozen=True)
class Result:
    """What `tune` found."""

    folder: Path
    cases: list[Case]
    held_out: int
    """How many of the cases only the final check saw."""
    goal: Goal
    space: Mapping[str, Range]
    trials: list[Trial]
    check: Verdict
    example_sets: Sequence[Sequence[int]] = ()
    """The sets of few-shot examples that were tried, each as indices of `cases`."""

    @property
    def verdict(self) -> str:
        """Either "gain" or "no gain", over the defaults."""
        return "gain" if self.check.gained else "no gain"

    @property
    def best(self) -> Sampler:
        """The best setting that the search found, whether or not it beats the defaults."""
        sampler = self.check.winner.setting.sampler
        return resolve({}).sampler if sampler is None else sampler

    @property
    def system(self) -> str | None:
        """The system prompt that goes with `best`; None for each case's own."""
        return self.check.winner.setting.system

    @property
    def examples(self) -> list[dict[str, Any]]:
        """The few-shot examples that go with `best`, as messages."""
        return as_messages(self.cases, self.check.winner.setting.examples)

    @property
    def params(self) -> dict[str, Any]:
        """The searched keywords that matter, with their values in `best`."""
        return {name: value for name, value in self.check.winner.params.items() if name not in CHOICES}

    @property
    def front(self) -> list[Trial]:
        """The trials that no other beats on every objective."""
        return self.goal.front(self.trials)

    def table(self) -> list[list[str]]:
        """A header, and a row for each finalist, the defaults and greedy decoding, as the final check scored them."""
        rows = [["", *map(labelled, self.goal.names), "gain over the defaults", "in the search", "cut off"]]
        for one in self.check.contenders:
            means = one.outcome.means()
            row = [one.label + " (under the floor)" * (not one.allowed), one.score.shown]
            row += [f"{means[name]:.3f}" if name in means else "" for name in self.goal.names[1:]]
            row += [one.gain.signed * (one.name != "defaults"), "" if one.in_search is None else f"{one.in_search:.3f}"]
            rows.append([*row, one.outcome.share_cut()])
        return without_empty_columns(rows)

    def confusions(self) -> dict[str, list[list[str]]]:
        """For a labelling task, the confusion matrices of the best setting and of the defaults."""
        shown, metric = (self.check.winner, self.check.contenders[-2]), self.goal.names[0]
        return {one.label: rows for one in shown if (rows := confusion(self.cases, one.outcome.texts, metric))}

    def summary(self) -> list[str]:
        """The findings in a few lines, the verdict first."""
        check, metric = self.check, labelled(self.goal.names[0])
        winner, (defaults, greedy) = check.winner, check.contenders[-2:]
        if self.held_out:
            basis, scope = f"{self.held_out} held-out case{'s' * (self.held_out > 1)} and fresh seeds", ""
        else:
            basis, scope = "fresh seeds", ", on the cases that it was tuned on"
        mean, low, high = winner.gain
        lines = [
            f"Gain: the best setting beats the defaults{scope}."
            if check.gained
            else "No gain: nothing was shown to beat the defaults. Keep them.",
            f"On {basis}, the score ({metric}) is {winner.score.mean:.3f}, "
            f"against {defaults.score.mean:.3f} for the defaults and "
            f"{greedy.score.mean:.3f} for greedy decoding. The difference from the defaults is {mean:+.3f}"
            + (f" (95% interval {low:+.3f} to {high:+.3f})." if math.isfinite(low) else ".")
            + ("" if winner.in_search is None else f" In the search it scored {winner.in_search:.3f}."),
            *self._best_found(),
        ]
        if check.irrelevant:
            lines.append(f"These are left out, and have no best value: {', '.join(check.irrelevant)}.")
        lines += self._open_question()
        lines += cut_notes({"best": winner.outcome, "defaults": defaults.outcome})
        if not winner.allowed:
            lines.append(
                f"No finalist keeps its diversity at {self.goal.floor} or more. --min-diversity 0 lifts that floor."
            )
        if len(self.goal.names) > 1:
            lines.append(f"{len(self.front)} trials are on the Pareto front; the verdict is about {metric}.")
        if failed := [trial for trial in self.trials if trial.state == "failed"]:
            lines.append(f"{len(failed)} of {len(self.trials)} trials failed. The last: {failed[-1].error}")
        return lines

    def _best_found(self) -> list[str]:
        winner, lines = self.check.winner, []
        if self.space.keys() - set(CHOICES):
            doubt = ", not shown to help" * (bool(self.params) and not self.check.gained)
            lines.append(f"Best found{doubt}: {settings_text(self.params) or 'no sampling setting matters'}.")
        if SYSTEM in self.space:
            number, text = winner.params.get(SYSTEM), " ".join((self.system or "").split())[:200]
            lines.append("Best system prompt: " + (f'number {number}, "{text}"' if number else "the cases' own."))
        if EXAMPLES in self.space:
            shown = ", ".join(self.cases[number].id or str(number + 1) for number in winner.setting.examples)
            tried = f"{len(self.example_sets)} set{'s' * (len(self.example_sets) > 1)}"
            lines.append(f"Best examples, of {tried}: {f'cases {shown}' if shown else 'none'}.")
        rival = max(self.check.contenders[:-2], key=lambda one: (one.allowed, one.gained, one.score.mean))
        if rival.score.mean > winner.score.mean:
            lines.append(f"{rival.name.capitalize()} scored higher, but within chance, so greedy decoding is kept.")
        return lines

    def _open_question(self) -> list[str]:
        """What it would take to show a gain that was seen, and could be luck."""
        winner = self.check.winner
        if winner.gain.low > 0:
            return []
        if winner.gain.mean <= 0 or not winner.cases_to_tell:
            return [too_few_cases(self.held_out)] * (self.held_out > 0 and not math.isfinite(winner.gain.low))
        if not self.held_out:
            return [f"About {winner.cases_to_tell:,} outputs would tell, if it is that large. Raise --check-seeds."]
        return [f"About {winner.cases_to_tell:,} held-out cases would tell, if the gain is that large."]
