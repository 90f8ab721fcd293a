"""A whole run: check the input, search, check the finalists, write the files."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Unpack

from tqdm import tqdm

from unspool._utils.files import StrPath, located
from unspool.api.model import Model
from unspool.config.params import params_of
from unspool.config.settings import Settings
from unspool.errors import OptionError
from unspool.frontend import options as request_options
from unspool.sampling import Sampler
from unspool.sampling.stage import stage_options
from unspool.tuning.cases import Case, read_cases
from unspool.tuning.evaluation.evaluator import EvalConfig
from unspool.tuning.evaluation.executors import LocalExecutor, RayExecutor
from unspool.tuning.keywords import TuneOptions
from unspool.tuning.metrics.scorer import Metric, checked_scoring
from unspool.tuning.plan import Plan, experiment
from unspool.tuning.report.html import write_report
from unspool.tuning.report.result import Result
from unspool.tuning.search import study, verdict
from unspool.tuning.search.optimizer import Goal, Optimizer
from unspool.tuning.search.space import Ranges, search_space

_USUAL_LENGTH = 128  # tokens, unless max_tokens is given


def tune(
    cases: StrPath | Iterable[Mapping[str, Any] | Case],
    out: StrPath,
    *,
    model: Model | StrPath | None = None,
    metric: Metric | Sequence[Metric] = "default",
    ranges: Ranges | None = None,
    only: Collection[str] | None = None,
    progress: bool = True,
    **given: Unpack[TuneOptions],
) -> Result:
    """Search sampling settings for `cases`, and write best.toml, trials.csv and report.html in `out`.

    `given` holds the run's own options, any of `load`, and any of `generate`; a stage's keyword
    among them is fixed. `ranges` adds settings or changes their ranges, and `only` replaces the usual list.
    The same call goes on with a study that was interrupted.
    """
    left = request_options.canonical(given)
    plan = Plan(**{name: left.pop(name) for name in params_of(Plan) if name in left})
    settings = {name: left.pop(name) for name in params_of(Settings) if name in left}
    Settings(**settings)
    options = {"max_tokens": _USUAL_LENGTH, **request_options.checked(left)}
    seed = max(0, options.pop("seed", 0))
    if options.get("beams", 1) > 1 or options.get("n", 1) > 1:
        raise OptionError("The tuner draws its own samples. Leave out beams and n, and use samples.")
    if isinstance(model, Model) and (plan.ray or plan.endpoint or settings):
        raise OptionError(
            "A model that is already loaded keeps its settings, and runs only here. Pass its name instead."
        )
    read = read_cases(cases)
    metrics = [metric] if isinstance(metric, str) or callable(metric) else list(metric) or ["default"]
    scoring = checked_scoring(
        metrics, read, plan.language, scorer=plan.scorer, scorer_layer=plan.scorer_layer, idf=plan.idf, judge=plan.judge
    )
    fixed = {name: value for name, value in options.items() if name in stage_options()}
    search_space(ranges or {}, only, fixed, 2048)  # its mistakes too are reported before any model loads
    units, fresh, held_out = plan.units(len(read), seed, diversity_counts="diversity" in scoring.names)
    config = EvalConfig(
        read, scoring, model, settings, options, plan.endpoint, os.environ.get("UNSPOOL_API_KEY"), plan.timeout
    )
    goal, folder = Goal(scoring.names, plan.min_diversity), located(out)

    def sampler_for(params: Mapping[str, Any]) -> Sampler:
        """What is neither searched nor given is off."""
        return request_options.resolve({}, {"preset": Sampler()}, options, params).sampler

    with study.opened(folder, plan.storage, len(metrics)) as stored:
        study.require_same(
            stored, experiment(config, ranges=[ranges or {}, sorted(only or ())], samples=[units, goal.floor]), folder
        )
        with closing(RayExecutor(config, plan.ray) if plan.ray else LocalExecutor(config)) as executor:
            context, default = executor.call("model_defaults")
            search = Optimizer(
                stored, executor, search_space(ranges or {}, only, fixed, context), goal, units, sampler_for
            )
            search.run(
                plan.search,
                trials=plan.trials,
                seconds=plan.time_budget,
                batch=plan.together,
                seed=seed,
                progress=progress,
            )
            trials = study.trials_of(stored)
            waiting = f"Scoring the finalists again, on {len(fresh)} fresh outputs each"
            with tqdm(desc=waiting, bar_format="{desc}...", leave=False, disable=None if progress else True):
                check = verdict.decide(search, trials, fresh, default)
        result = Result(folder, read, held_out, goal, search.space, trials, check)
        result.write_plain_files()
        write_report(result)
    return result
