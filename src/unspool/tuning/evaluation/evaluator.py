"""Evaluate samplers: generate each case's outputs, and score them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from unspool.api.loading import load
from unspool.api.model import Model
from unspool.errors import InputError, ModelClosed
from unspool.sampling import Sampler
from unspool.tuning.cases import Case
from unspool.tuning.evaluation.generators import CaseRequest, EndpointGenerator, LocalGenerator
from unspool.tuning.metrics import measures
from unspool.tuning.metrics.scorer import MetricFailed, Scorer, ScoringConfig
from unspool.tuning.output import Output

Unit = tuple[int, int]
"""A case's number and a seed. All settings are tried on the same units, so they share their random numbers."""


@dataclass(frozen=True)
class EvalConfig:
    """All that is needed to set up an evaluator, here or on a worker."""

    cases: list[Case]
    scoring: ScoringConfig
    model: Any
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    endpoint: str | None = None
    endpoint_key: str | None = field(default=None, repr=False)
    timeout: float = 120


@dataclass
class Evaluation:
    """One sampler's outputs and their scores, by unit."""

    texts: dict[Unit, str] = field(default_factory=dict)
    scores: dict[Unit, dict[str, float]] = field(default_factory=dict)
    early: float | None = None
    """The first metric after the first units."""
    pruned: bool = False
    error: str | None = None

    def diversities(self) -> dict[int, float]:
        by_case: dict[int, list[str]] = {}
        for (number, _), text in self.texts.items():
            by_case.setdefault(number, []).append(text)
        return {number: measures.diversity(texts) for number, texts in by_case.items() if len(texts) > 1}

    def values(self, name: str) -> dict[Unit, float]:
        if name == "diversity":
            by_case = self.diversities()
            return {unit: by_case[unit[0]] for unit in self.texts if unit[0] in by_case}
        return {unit: scores[name] for unit, scores in self.scores.items() if name in scores}

    def means(self) -> dict[str, float]:
        names = [*dict.fromkeys(name for scores in self.scores.values() for name in scores), "diversity"]
        return {name: fmean(values.values()) for name in names if (values := self.values(name))}


class Evaluator:
    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._loaded: list[Model] = []
        self._judge: Model | None = None
        scoring = config.scoring
        self.generator: LocalGenerator | EndpointGenerator
        if config.endpoint:
            where = {
                "key": config.endpoint_key,
                "timeout": config.timeout,
                "context": config.settings.get("context", 2048),
            }
            self.generator = EndpointGenerator(
                config.endpoint, str(config.model or "default"), config.cases, config.options, **where
            )
        else:
            model = config.model if isinstance(config.model, Model) else self._load(config.model, config.settings)
            self._judge = None if scoring.judge else model
            self.generator = LocalGenerator(
                model, config.cases, config.options, logprobs=scoring.needs_logprobs and not scoring.judge
            )
        self._scorer = Scorer(scoring, config.cases, self._judge_model)

    def close(self) -> None:
        for model in self._loaded:
            model.close()

    def model_defaults(self) -> tuple[int, Sampler | None]:
        """The context, and the default sampler if it is known."""
        return self.generator.context, self.generator.default

    def texts(self, samplers: Sequence[Sampler | None], units: Sequence[Unit]) -> list[dict[Unit, Output]]:
        seeds: dict[int, list[int]] = {}
        for number, seed in units:
            seeds.setdefault(number, []).append(seed)
        requests = [
            CaseRequest(number, [(sampler, seed) for sampler in samplers for seed in some])
            for number, some in seeds.items()
        ]
        generated: list[dict[Unit, Output]] = [{} for _ in samplers]
        for (number, variants), outputs in zip(requests, self.generator.generate(requests), strict=True):
            for at, ((_, seed), output) in enumerate(zip(variants, outputs, strict=True)):
                generated[at // len(seeds[number])][number, seed] = output
        return generated

    def evaluate(
        self,
        samplers: Sequence[Sampler | None],
        units: Sequence[Unit],
        prune_below: float | None = None,
        scored: bool = True,
    ) -> list[Evaluation]:
        """Given `prune_below`, the first third of the units come first, and samplers that score below it there stop."""
        evaluations = [Evaluation() for _ in samplers]
        first = len(units) if prune_below is None else math.ceil(len(units) / 3)
        self._extend(list(zip(samplers, evaluations, strict=True)), units[:first], scored)
        if prune_below is not None and first < len(units):
            for evaluation in evaluations:
                evaluation.early = evaluation.means().get(self._config.scoring.names[0])
                evaluation.pruned = evaluation.early is not None and evaluation.early < prune_below
            self._extend(
                [(s, o) for s, o in zip(samplers, evaluations, strict=True) if not (o.pruned or o.error)], units[first:]
            )
        return evaluations

    def _extend(
        self, pairs: list[tuple[Sampler | None, Evaluation]], units: Sequence[Unit], scored: bool = True
    ) -> None:
        try:
            generated = self.texts([sampler for sampler, _ in pairs], units) if pairs else []
        except Exception as error:
            if isinstance(self.generator, EndpointGenerator) or isinstance(error, InputError | ModelClosed):
                raise
            if len(pairs) == 1:  # a stage failed under this setting
                pairs[0][1].error = f"{type(error).__name__}: {error}"
            for pair in pairs if len(pairs) > 1 else ():
                self._extend([pair], units, scored)
            return
        for (_, evaluation), outputs in zip(pairs, generated, strict=True):
            try:
                for unit, output in outputs.items():
                    evaluation.texts[unit] = output.text
                    evaluation.scores[unit] = self._scorer(unit[0], output) if scored else {}
            except MetricFailed as error:
                evaluation.error = str(error)

    def _load(self, source: Any, settings: Mapping[str, Any]) -> Model:
        self._loaded.append(load(source, **settings))
        return self._loaded[-1]

    def _judge_model(self) -> Model:
        self._judge = self._judge or self._load(
            self._config.scoring.judge, {"threads": self._config.settings.get("threads")}
        )
        return self._judge
