"""A whole comparison: check the input, run what the journal lacks, and write the report."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

from tqdm import tqdm

from unspool._utils import files
from unspool._utils.files import StrPath
from unspool.api.model import Model
from unspool.errors import InputError
from unspool.hub import names
from unspool.sampling import Sampler
from unspool.tuning import identity
from unspool.tuning.cases import Case, read_cases
from unspool.tuning.comparison.journal import Journal
from unspool.tuning.comparison.plan import ComparisonPlan, Contender, contenders
from unspool.tuning.comparison.result import Comparison, Entry
from unspool.tuning.evaluation.divergence import Divergence
from unspool.tuning.evaluation.evaluator import Evaluation
from unspool.tuning.evaluation.executors import executor_for
from unspool.tuning.evaluation.generators import EvalConfig, Footprint
from unspool.tuning.identity import case_identity, digest, experiment
from unspool.tuning.intervals import Unit
from unspool.tuning.keywords import CompareOptions
from unspool.tuning.metrics.scorer import Metric
from unspool.tuning.metrics.tasks import suited_to
from unspool.tuning.report.writing import require_own_outputs, template, write_outputs
from unspool.tuning.setup import checked_systems, eval_config, listed, locked, require_unwritten, split_keywords

_BATCH = 16  # outputs of one contender that are generated together, and stored together
_DIVERGENCE_CHARACTERS = 16_000  # of replies


def compare(
    cases: StrPath | Iterable[Mapping[str, Any] | Case],
    out: StrPath,
    *,
    models: Sequence[Model | StrPath] = (),
    presets: Sequence[Sampler | StrPath | None] = (),
    systems: Sequence[str] = (),
    metric: Metric | Sequence[Metric] = (),
    progress: bool = True,
    **given: Unpack[CompareOptions],
) -> Comparison:
    """Run each combination of `models`, `presets` and `systems` on `cases`, and write a report in `out`.

    Without a `metric`, the cases' own fields choose it. `given` holds the run's own options, any of `load`, and any
    of `generate`. The same call goes on with a comparison that was interrupted.
    """
    plan, settings, options, seed = split_keywords(ComparisonPlan, given)
    read, folder, sources = read_cases(cases), files.located(out), listed(models) or [None]
    field = contenders(sources, listed(presets), checked_systems(systems), options)
    configs = [eval_config(read, listed(metric) or [suited_to(read)], one, plan, settings, options) for one in sources]
    scoring = configs[0].scoring
    if scoring.needs_judge and not scoring.judge and not plan.endpoint and len(sources) > 1:
        first = sources[0] if isinstance(sources[0], Model) else str(names.parse(sources[0]))
        configs = [replace(one, scoring=replace(scoring, judge=first)) for one in configs]  # one judge for all
    is_greedy = options.get("temperature") == 0
    units = plan.units(len(read), seed, is_greedy=is_greedy, needs_pairs="diversity" in scoring.names)
    with locked(folder):
        journal = Journal(folder)
        if not journal.results:
            require_unwritten(folder, "report.html")
        require_own_outputs(folder)
        runs = [
            _ModelRun(config, [one for one in field if one.model == at], units, journal, plan.ray)
            for at, config in enumerate(configs)
        ]
        with tqdm(total=len(field) * len(units), unit="output", disable=None if progress else True) as bar:
            for run in runs:
                run.generate(bar)
            bar.set_postfix_str("measuring KL")
            entries = [entry for run in runs for entry in run.entries(_largest_sibling(run, runs))]
        comparison = Comparison(folder, read, scoring.names, entries)
        write_outputs(folder, read, {entry.name: entry.outcome for entry in entries})
        files.write_text(folder / "report.html", template("comparison").render(comparison=comparison))
    return comparison


class _ModelRun:
    """One model's contenders. It is loaded only if the journal lacks something."""

    def __init__(
        self, config: EvalConfig, field: list[Contender], units: list[Unit], journal: Journal, ray: str | None
    ) -> None:
        self._config, self._field, self._units, self._journal, self._ray = config, field, units, journal, ray
        self._parts = experiment(config)
        # With IDF, each score depends on all the references.
        shared = [value for what, value in self._parts.items() if what != "cases" or config.scoring.idf]
        cases, settings, models = [digest(case_identity(c)) for c in config.cases], [], identity.of_models(config)
        for one in field:
            key, functions = digest(one.setting[:2]), identity.of_functions(config, one.setting.sampler)
            settings.append(key + journal.variant(digest([shared, key]), models + functions, one))
        self._keys = [{unit: digest([shared, one, cases[unit[0]], unit[1]]) for unit in units} for one in settings]
        self._variant = journal.variant(self._parts["model"], models, config)
        self._footprint_key = digest(["footprint", self._parts["model"], config.settings]) + self._variant

    @property
    def footprint(self) -> Footprint:
        return Footprint(*self._journal.results[self._footprint_key])

    def generate(self, bar: "tqdm[Any]") -> None:
        done = self._journal.results
        missing: dict[tuple[int, ...], list[Unit]] = {}  # by the contenders that lack them
        for unit in self._units:
            lacking = tuple(at for at, keys in enumerate(self._keys) if keys[unit] not in done)
            bar.update(len(self._keys) - len(lacking))
            missing.setdefault(lacking, []).append(unit)
        batches = [
            (who, own[at : at + _BATCH]) for who, own in missing.items() for at in range(0, len(own), _BATCH) if who
        ]
        if not batches and self._footprint_key in done:
            return
        with closing(executor_for(self._config, self._ray)) as executor:
            if self._footprint_key not in done:  # first, while nothing else runs
                self._journal.add({self._footprint_key: executor.call("footprint")})
            tasks = ((who, ([self._field[at].setting for at in who], units)) for who, units in batches)
            for who, outcomes in executor.map("evaluate", tasks):
                for at, outcome in zip(who, outcomes, strict=True):
                    self._store(at, outcome)
                    bar.update(len(outcome.texts))

    def entries(self, reference: "_ModelRun | None") -> list[Entry]:
        apart = reference._divergence_of(self) if reference else None
        name = reference._field[0].name if reference else None
        return [
            Entry(one.name, one.setting.system, self._outcome(at), self.footprint, apart, name)
            for at, one in enumerate(self._field)
        ]

    def _store(self, at: int, outcome: Evaluation) -> None:
        if outcome.error:
            raise InputError(f"{self._field[at].name} failed. {outcome.error}")
        self._journal.add({f"{self._keys[at][unit]} cuts": cuts for unit, cuts in outcome.cuts.items()})
        self._journal.add({self._keys[at][u]: [text, outcome.scores[u]] for u, text in outcome.texts.items()})

    def _outcome(self, at: int) -> Evaluation:
        done, outcome = self._journal.results, Evaluation()
        for unit, key in self._keys[at].items():
            outcome.texts[unit], outcome.scores[unit] = done[key]
            outcome.cuts |= {unit: cuts} if (cuts := done.get(f"{key} cuts")) else {}
        return outcome

    def _divergence_of(self, other: "_ModelRun") -> Divergence:
        """On one of this model's replies to each case, until there is enough text."""
        replies, size = [], 0
        for number, text in {number: text for (number, _), text in self._outcome(0).texts.items()}.items():
            if size < _DIVERGENCE_CHARACTERS:
                replies.append((number, self._field[0].setting.system, text or "\n"))
                size += len(text) + 1
        key = digest(["divergence", self._parts, other._parts["model"] + other._variant, replies]) + self._variant
        if key not in self._journal.results:
            with closing(executor_for(self._config, self._ray)) as executor:
                self._journal.add({key: executor.call("divergence", other._config.model, replies)})
        return Divergence(*self._journal.results[key])


def _largest_sibling(run: _ModelRun, runs: Sequence[_ModelRun]) -> _ModelRun | None:
    """The largest quantisation of the same model, if that is another one."""
    siblings = [one for one in runs if one.footprint.checkpoint == run.footprint.checkpoint]
    largest = max(siblings, key=lambda one: one.footprint.weight_bytes or 0)
    return largest if run.footprint.checkpoint and largest is not run else None
