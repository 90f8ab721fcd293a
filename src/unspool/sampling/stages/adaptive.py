"""Mirostat and adaptive-p, which adapt to the tokens sampled so far. They belong last in a chain."""

import math
from dataclasses import dataclass

import numpy as np

from unspool.config.params import param
from unspool.sampling.candidates import Candidates
from unspool.sampling.stage import Stage, Step

_ZIPF_SAMPLE = 100  # tokens from which mirostat 1 estimates the slope


@dataclass(frozen=True)
class Mirostat(Stage):
    """Hold the text's surprise near `tau` bits a token, by moving a cut-off after each draw.

    Version 1 turns the cut-off into a top-k through Zipf's law; version 2 drops what is more surprising.
    """

    rank = 60
    standalone = True
    version: int = param(2, "Mirostat's version, 1 or 2; 0 is off.", option="mirostat", low=0, high=2, off=0)
    tau: float = param(
        5.0, "Mirostat's target surprise, in bits.", option="mirostat_tau", low=0, high=100, search=(2, 8)
    )
    eta: float = param(0.1, "How fast mirostat adapts.", option="mirostat_eta", low=0, high=10, search=(0.01, 0.5))

    def initial(self) -> float:
        return 2 * self.tau

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        if self.version == 2:
            floor = candidates.log_total - step.state * math.log(2)
            return candidates.keep(candidates.logits >= min(floor, candidates.best))
        logits = np.array([logit for _, logit in candidates.ranked(_ZIPF_SAMPLE)])
        steps = np.diff(np.log(np.arange(1, len(logits) + 1)))
        slope = -(steps @ np.diff(logits)) / (steps @ steps)
        k = ((slope - 1) * np.exp2(step.state) / (1 - float(step.tokenizer.size) ** (1 - slope))) ** (1 / slope)
        return candidates.top(max(1, int(k))) if np.isfinite(k) and slope > 0 else candidates

    def advance(self, state: float, before: Candidates, after: Candidates, token: int) -> float:
        surprise = (after.log_total - after.logit_of(token)) / math.log(2)
        # A transform may pick a token that was cut, which says nothing about the cut-off.
        return state - self.eta * (surprise - self.tau) if math.isfinite(surprise) else state


@dataclass(frozen=True)
class AdaptiveP(Stage):
    """Prefer tokens whose probability is near `target`, making up for recent draws that were not."""

    rank = 61
    target: float = param(
        -1.0, "The probability that adaptive-p aims for; below 0 is off.",
        option="adaptive_target", low=-1, high=1, off=-1, search=(0.2, 0.9),
    )  # fmt: skip
    decay: float = param(
        0.9, "How long adaptive-p remembers its draws.", option="adaptive_decay", low=0, high=0.99, search=(0.5, 0.99)
    )

    @property
    def is_off(self) -> bool:
        return self.target < 0

    def initial(self) -> float:
        """The moving average of the drawn tokens' probabilities."""
        return self.target

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        candidates = candidates.unmasked()
        distance = np.abs(candidates.probs - min(1.0, max(0.0, 2 * self.target - step.state))) / 0.3
        return candidates.with_logits(5 - 10 * distance**2 / (1 + distance))  # llama.cpp's peak and width

    def advance(self, state: float, before: Candidates, after: Candidates, token: int) -> float:
        return self.decay * state + (1 - self.decay) * before.probability_of(token)
