"""Evaluate samplers: generate each case's outputs, and score them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from unspool.api.loading import load
from unspool.api.model import Model
from unspool.errors import InputError, ModelClosed
from unspool.sampling import Sampler
from unspool.tuning.cases import Output
from unspool.tuning.evaluation.divergence import Divergence, divergence
from unspool.tuning.evaluation.endpoint import EndpointGenerator
from unspool.tuning.evaluation.generators import CaseRequest, EvalConfig, Footprint, LocalGenerator
from unspool.tuning.intervals import Unit, by_case
from unspool.tuning.metrics import measures
from unspool.tuning.metrics.scorer import MetricFailed, Scorer

_CUTS = {
    "reply": "Outputs that were cut off, and scored as they stood: {}. --max-tokens allows longer ones.",
    "context": "Outputs for which some text did not fit the context: {}. Raise --context to keep it all.",
}


class Setting(NamedTuple):
    """What is tried on the cases. None is the model's default sampler, or each case's own system prompt."""

    sampler: Sampler | None
    system: str | None = None
    examples: tuple[int, ...] = ()
    """The numbers of the cases that are shown first, with their answers."""


@dataclass
class Evaluation:
    """One setting's outputs and their scores, by unit."""

    texts: dict[Unit, str] = field(default_factory=dict)
    scores: dict[Unit, dict[str, float]] = field(default_factory=dict)
    early: float | None = None
    """The first metric after the first units."""
    pruned: bool = False
    error: str | None = None
    cuts: dict[Unit, Sequence[str]] = field(default_factory=dict)
    """The `Output.cuts` of those that have any."""

    def values(self, name: str) -> dict[Unit, float]:
        if name == "diversity":
            spread = {case: measures.diversity(texts) for case, texts in by_case(self.texts).items() if len(texts) > 1}
            return {unit: spread[unit[0]] for unit in self.texts if unit[0] in spread}
        return {unit: scores[name] for unit, scores in self.scores.items() if name in scores}

    def share_cut(self, cut: str = "reply") -> str:
        """Such as "3 of 48", or nothing if no output was cut so."""
        count = sum(cut in cuts for cuts in self.cuts.values())
        return f"{count} of {len(self.texts)}" if count else ""

    def means(self) -> dict[str, float]:
        names = [*dict.fromkeys(name for scores in self.scores.values() for name in scores), "diversity"]
        return {name: fmean(values.values()) for name in names if (values := self.values(name))}


def cut_notes(outcomes: Mapping[str, Evaluation]) -> list[str]:
    """How many of each contender's outputs were scored on less than the whole, by its name."""
    notes = []
    for cut, what in _CUTS.items():
        if shares := [f"{share} ({name})" for name, one in outcomes.items() if (share := one.share_cut(cut))]:
            notes.append(what.format(", ".join(shares)))
    return notes


class Evaluator:
    """Generates and scores outputs. It loads the models that it needs, and closes them."""

    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._loaded: list[Model] = []
        self._judge: Model | None = None
        self.generator: LocalGenerator | EndpointGenerator
        if config.endpoint:
            self.generator = EndpointGenerator(config.endpoint, config)
        else:
            model = config.model if isinstance(config.model, Model) else self._load(config.model, config.settings)
            self._judge = None if config.scoring.judge else model
            self.generator = LocalGenerator(model, config)
        self._scorer = Scorer(config.scoring, config.cases, self._judge_model)

    def close(self) -> None:
        self._scorer.close()
        for model in self._loaded:
            model.close()

    def model_defaults(self) -> tuple[int, Sampler | None]:
        """The context, and the default sampler if it is known."""
        return self.generator.context, self.generator.default

    def footprint(self) -> Footprint:
        return self.generator.footprint()

    def divergence(self, other: Any, replies: Sequence[tuple[int, str | None, str]]) -> Divergence:
        """Of another model from this one, on replies that each come with their case's number and system prompt."""
        generator = self.generator
        assert isinstance(generator, LocalGenerator)
        encode = generator.model.client.tokenizer.encode_text
        read = [(generator.prompt(number, system), encode(text, after="\n")) for number, system, text in replies]
        with nullcontext(other) if isinstance(other, Model) else load(other, **self._config.settings) as model:
            return divergence(generator.model, model, read)

    def texts(self, settings: Sequence[Setting], units: Sequence[Unit]) -> list[dict[Unit, Output]]:
        """Prompts that start alike go one after another, so that their start stays in the KV cache."""
        wanted: dict[tuple[int, str | None, tuple[int, ...]], list[tuple[int, int]]] = {}  # settings' places, and seeds
        for at, setting in enumerate(settings):
            for number, seed in units:
                wanted.setdefault((number, setting.system, setting.examples), []).append((at, seed))
        requests = [
            CaseRequest(*prompt, [(settings[at].sampler, seed) for at, seed in variants])
            for prompt, variants in wanted.items()
        ]
        generated: list[dict[Unit, Output]] = [{} for _ in settings]
        for ((number, *_), variants), outputs in zip(wanted.items(), self.generator.generate(requests), strict=True):
            for (at, seed), output in zip(variants, outputs, strict=True):
                generated[at][number, seed] = output
        return [{unit: outputs[unit] for unit in units} for outputs in generated]

    def evaluate(
        self, settings: Sequence[Setting], units: Sequence[Unit], prune_below: float | None = None
    ) -> list[Evaluation]:
        """Given `prune_below`, the first third of the units come first, and settings that score below it there stop."""
        evaluations = [Evaluation() for _ in settings]
        pairs = list(zip(settings, evaluations, strict=True))
        first = len(units) if prune_below is None else math.ceil(len(units) / 3)
        self._extend(pairs, units[:first])
        if prune_below is not None and first < len(units):
            for evaluation in evaluations:
                evaluation.early = evaluation.means().get(self._config.scoring.names[0])
                evaluation.pruned = evaluation.early is not None and evaluation.early < prune_below
            self._extend([(setting, one) for setting, one in pairs if not (one.pruned or one.error)], units[first:])
        return evaluations

    def _extend(self, pairs: list[tuple[Setting, Evaluation]], units: Sequence[Unit]) -> None:
        try:
            generated = self.texts([setting for setting, _ in pairs], units) if pairs else []
        except Exception as error:
            if isinstance(self.generator, EndpointGenerator) or isinstance(error, InputError | ModelClosed):
                raise
            if len(pairs) == 1:  # a stage failed under this setting
                pairs[0][1].error = f"{type(error).__name__}: {error}"
            for pair in pairs if len(pairs) > 1 else ():
                self._extend([pair], units)
            return
        for (_, evaluation), outputs in zip(pairs, generated, strict=True):
            try:
                for unit, output in outputs.items():
                    evaluation.texts[unit] = output.shown
                    evaluation.cuts |= {unit: output.cuts} if output.cuts else {}
                    evaluation.scores[unit] = self._scorer(unit[0], output)
            except MetricFailed as error:
                evaluation.error = str(error)

    def _load(self, source: Any, settings: Mapping[str, Any]) -> Model:
        self._loaded.append(load(source, **settings))
        return self._loaded[-1]

    def _judge_model(self) -> Model:
        if isinstance(named := self._config.scoring.judge, Model):
            return named
        self._judge = self._judge or self._load(named, {"threads": self._config.settings.get("threads")})
        return self._judge
