"""A comparison's own options, its contenders, and the cases and seeds that they all get."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from unspool._utils import files
from unspool.api.model import Model
from unspool.config.params import param
from unspool.errors import OptionError
from unspool.frontend.request import options as request_options
from unspool.sampling.draw import hash64
from unspool.tuning.evaluation.evaluator import Setting
from unspool.tuning.intervals import Unit
from unspool.tuning.setup import RunOptions

_USUAL_OUTPUTS = 100  # for each contender, unless that takes more than the most seeds for a case
_MOST_SEEDS = 4
_MOST_CONTENDERS = 32
_NO_PRESET = ("default", "defaults", "none")


@dataclass(frozen=True)
class ComparisonPlan(RunOptions):
    """The options of `compare` itself."""

    samples: int | None = param(
        None, "Seeds for each case. Default: 1 to 4, for about 100 outputs; 1 at temperature 0.", kind=int, low=1
    )

    def units(self, cases: int, seed: int, *, is_greedy: bool, needs_pairs: bool) -> list[Unit]:
        samples = self.samples or max(
            1 + needs_pairs, min(_MOST_SEEDS, math.ceil(_USUAL_OUTPUTS / cases)) * (not is_greedy)
        )
        if needs_pairs and samples < 2:
            raise OptionError("Diversity needs samples of 2 or more. Raise it.")
        return [(case, hash64(seed, case, sample) >> 33) for case in range(cases) for sample in range(samples)]


@dataclass(frozen=True)
class Contender:
    """One combination of a model, a preset and a system prompt."""

    name: str
    model: int
    """Its place among the models."""
    setting: Setting


def contenders(
    models: Sequence[Any], presets: Sequence[Any], systems: Sequence[str], options: Mapping[str, Any]
) -> list[Contender]:
    """Every combination. A name says only what they differ in."""
    for name in (one for one in presets if one in _NO_PRESET):
        files.warn_if_file(name, "the model's own settings")
    samplers = [None if _is_none(one) else request_options.checked({"preset": one}) for one in presets or [None]]
    axes: list[list[tuple[Any, str]]] = [
        list(enumerate(_shortest([one.name if isinstance(one, Model) else one or "default" for one in models]))),
        list(zip(samplers, _shortest([_preset_name(*one) for one in enumerate(presets or [None], 1)]), strict=True)),
        [(text, f"system {number}") for number, text in enumerate(systems, 1)] or [(None, "")],
    ]
    count = math.prod(map(len, axes))
    if not 2 <= count <= _MOST_CONTENDERS:
        raise OptionError(
            f"A comparison takes 2 to {_MOST_CONTENDERS} contenders, and this has {count}. "
            'Give two or more of --model, --preset or --system; "--preset default" is the model\'s own settings.'
        )
    found, seen = [], Counter[str]()
    for combination in product(*axes):
        (model, _), (preset, _), (system, _) = combination
        name = ", ".join(label for (_, label), axis in zip(combination, axes, strict=True) if len(axis) > 1)
        seen[name] += 1
        sampler = preset and request_options.resolve({}, preset, options).sampler
        found.append(Contender(name + f" ({seen[name]})" * (seen[name] > 1), model, Setting(sampler, system)))
    return found


def _is_none(preset: Any) -> bool:
    return preset is None or preset in _NO_PRESET


def _preset_name(number: int, preset: Any) -> Any:
    return "defaults" if _is_none(preset) else preset if isinstance(preset, str | os.PathLike) else f"preset {number}"


def _shortest(paths: Sequence[Any]) -> list[str]:
    """Without their folders or owners, unless only those tell them apart."""
    whole = list(map(str, paths))
    short = [os.path.basename(one.rstrip("/")) for one in whole]
    return short if len(set(short)) == len(set(whole)) else whole
