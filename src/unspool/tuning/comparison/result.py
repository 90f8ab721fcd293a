"""What a comparison found: each contender's figures, and the differences between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

from unspool.tuning.cases import Case
from unspool.tuning.evaluation.divergence import Divergence
from unspool.tuning.evaluation.evaluator import Evaluation, cut_notes
from unspool.tuning.evaluation.generators import Footprint
from unspool.tuning.intervals import RISK, Interval, Unit, bootstrap, cases_to_tell, fewest_cases, paired
from unspool.tuning.metrics.labels import confusion
from unspool.tuning.metrics.scorer import labelled
from unspool.tuning.report.result import without_empty_columns


@dataclass(frozen=True)
class Entry:
    """One contender's results."""

    name: str
    system: str | None
    outcome: Evaluation
    footprint: Footprint
    divergence: Divergence | None = None
    reference: str | None = None
    """The largest quantisation of its model, which `divergence` is from."""


@dataclass(frozen=True)
class Difference:
    """One contender's score less another's, case by case. `first` is the one that scored higher."""

    first: str
    second: str
    interval: Interval
    cases_to_tell: int | None

    @classmethod
    def of(
        cls, names: tuple[str, str], ours: Mapping[Unit, float], theirs: Mapping[Unit, float], risk: float
    ) -> "Difference":
        if sum(ours.values()) < sum(theirs.values()):
            return cls.of(names[::-1], theirs, ours, risk)
        differences = {unit: value - theirs[unit] for unit, value in ours.items()}
        return cls(*names, paired(differences, risk), cases_to_tell(differences, risk))

    @property
    def verdict(self) -> str:
        return "better" if self.interval.low > 0 else "no difference shown"

    def __str__(self) -> str:
        size = self.interval.signed
        if self.verdict == "better":
            return f"{self.first} is better than {self.second}: {size}."
        more = (
            f"About {self.cases_to_tell:,} cases would tell, if it is that large."
            if self.cases_to_tell
            else "They scored the same, so there is no telling how many cases a difference would take."
        )
        return f"{self.first} against {self.second}: no difference shown, {size}. {more}"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    folder: Path
    cases: list[Case]
    metrics: list[str]
    """The verdicts are about the first."""
    entries: list[Entry]
    """For each contender: its `name`, its `outcome` with texts and scores, its `footprint` and its `divergence`."""

    @cached_property
    def scores(self) -> dict[str, Interval]:
        """By contender, the mean of the first metric and its 95% interval."""
        return {entry.name: bootstrap(entry.outcome.values(self.metrics[0])) for entry in self.entries}

    @cached_property
    def differences(self) -> list[Difference]:
        """For each pair: `first`, `second`, `interval`, `verdict` and `cases_to_tell`. They share a 5% risk."""
        values = {entry.name: entry.outcome.values(self.metrics[0]) for entry in self.entries}
        return [Difference.of((a, b), values[a], values[b], self._risk) for a, b in combinations(values, 2)]

    @property
    def verdict(self) -> str:
        """One sentence on which contender is best, or on what it would take to tell."""
        leader = max(self.scores, key=lambda name: self.scores[name].mean)
        own = [one for one in self.differences if leader in (one.first, one.second)]
        if not (close := [one for one in own if one.verdict != "better"]):
            return f"{leader} is best."
        rivals = " or ".join(one.second if one.first == leader else one.first for one in close)
        needed = [one.cases_to_tell or 0 for one in close]
        more = f"; about {max(needed):,} cases would tell" * all(needed)
        return f"No winner: {leader} is not shown to be better than {rivals}{more}."

    def confusions(self) -> dict[str, list[list[str]]]:
        """For a labelling task, each contender's confusion matrix."""
        found = {entry.name: confusion(self.cases, entry.outcome.texts, self.metrics[0]) for entry in self.entries}
        return {name: rows for name, rows in found.items() if rows}

    def table(self) -> list[list[str]]:
        """A header, and a row for each contender. Columns that are empty are left out."""
        figures = ["cut off", "tokens/s", "prompt tokens/s", "weights", "KV cache", "KL", "same top token"]
        rows = [["", *map(labelled, self.metrics), *figures]]
        for entry in self.entries:
            means, own, apart = entry.outcome.means(), entry.footprint, entry.divergence
            row = [entry.name, self.scores[entry.name].shown]
            row += [f"{means[name]:.3f}" for name in self.metrics[1:]]
            row += [entry.outcome.share_cut()]
            row += [f"{rate:,.1f}" if rate else "" for rate in (own.decode_rate, own.prompt_rate)]
            row += [f"{size / 1e6:,.0f} MB" if size else "" for size in (own.weight_bytes, own.cache_bytes)]
            rows.append(row + ([f"{apart.kl:.4f}", f"{apart.agreement:.1%}"] if apart else ["", ""]))
        return without_empty_columns(rows)

    def summary(self) -> list[str]:
        """The verdict on each pair, and how to read the figures."""
        seeds = len(self.entries[0].outcome.texts) // len(self.cases)
        basis = f"{len(self.cases)} case{'s' * (len(self.cases) > 1)}, {seeds} seed{'s' * (seeds > 1)} each."
        together = ", and those of the differences hold for all pairs together" * (len(self.entries) > 2)
        lines = [*map(str, self.differences), f"{basis} Intervals are at 95%{together}."]
        lines += cut_notes({entry.name: entry.outcome for entry in self.entries})
        if len(self.cases) < (fewest := fewest_cases(self._risk)):
            lines.append(f"No difference can be shown on fewer than {fewest} cases.")
        for name in dict.fromkeys(entry.reference for entry in self.entries if entry.reference):
            lines.append(f"KL, in nats, and the top token are against {name}, at each token of its own replies.")
        return lines

    def units(self) -> list[Unit]:
        """Each case and seed. Those come first on which the contenders' scores differ most."""
        values = [entry.outcome.values(self.metrics[0]) for entry in self.entries]
        return sorted(values[0], key=lambda unit: min(v[unit] for v in values) - max(v[unit] for v in values))

    @property
    def _risk(self) -> float:
        return RISK / math.comb(len(self.entries), 2)
