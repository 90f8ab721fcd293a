"""Stages that sharpen or flatten the distribution."""

import math
from dataclasses import dataclass

from unspool.config.params import param
from unspool.sampling.candidates import Candidates
from unspool.sampling.stage import Stage, Step


def _scale(candidates: Candidates, temperature: float) -> Candidates:
    if temperature < 1e-20:
        return candidates.top(1)
    return candidates.with_logits((candidates.logits - candidates.best) / temperature)


@dataclass(frozen=True)
class Temperature(Stage):
    """Divide the logits by `temperature`. At 0, keep only the likeliest token."""

    rank = 50
    temperature: float = param(
        1.0, "Higher is more varied; 0 is greedy.", option="temperature", low=0, off=1, search=(0.05, 2)
    )

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return _scale(candidates, self.temperature)


@dataclass(frozen=True)
class DynamicTemperature(Stage):
    """A temperature from `temperature - spread` where the model is sure to `temperature + spread` where it is not."""

    rank = 50  # takes the place of Temperature
    temperature: float = param(1.0, option="temperature", low=0)
    spread: float = param(
        0.0, "How far the temperature follows the entropy, either way; 0 is off.",
        option="dynatemp_range", low=0, off=0, search=(0, 1),
    )  # fmt: skip
    exponent: float = param(
        1.0, "The power of the relative entropy in dynamic temperature.",
        option="dynatemp_exponent", low=0, high=100, search=(0.5, 2),
    )  # fmt: skip

    @property
    def is_off(self) -> bool:
        return self.spread == 0 and self.temperature == 1

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        count = candidates.count()
        if count < 2:
            return candidates
        coldest, hottest = max(0.0, self.temperature - self.spread), self.temperature + self.spread
        doubt = max(0.0, candidates.entropy) / math.log(count)
        return _scale(candidates, coldest + (hottest - coldest) * doubt**self.exponent)
