"""Stages that cut away unlikely tokens. Each always leaves at least one."""

import math
from dataclasses import dataclass

import numpy as np

from unspool.config.params import param
from unspool.sampling.candidates import Candidates
from unspool.sampling.stage import Stage, Step

_SMALL = 512  # candidates that are cheaper to sort than to narrow down first


def _at_least(candidates: Candidates, probability: float) -> Candidates:
    """Those with at least this probability; the likeliest, if none has it."""
    return candidates.keep(candidates.weights >= min(1.0, probability * float(candidates.weights.sum())))


@dataclass(frozen=True)
class TopNSigma(Stage):
    """Keep the logits within `n` standard deviations of the highest."""

    rank = 20
    n: float = param(
        -1.0, "Keep logits within this many deviations of the best; 0 or -1 is off.",
        option="top_n_sigma", low=-1, off=-1, search=(0.3, 3),
    )  # fmt: skip

    @property
    def is_off(self) -> bool:
        return self.n <= 0

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        logits = candidates.logits
        deviation = float(logits[logits > -np.inf].std(dtype=np.float64))
        return candidates.keep(logits >= candidates.best - self.n * deviation)


@dataclass(frozen=True)
class TopK(Stage):
    """Keep the `k` likeliest tokens."""

    rank = 22
    k: int = param(0, "Keep this many tokens; 0 or -1 is off.", option="top_k", low=-1, off=0, search=(1, 200))

    @property
    def is_off(self) -> bool:
        return self.k <= 0

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return candidates.top(self.k)


@dataclass(frozen=True)
class TailFree(Stage):
    """Cut where the sorted probabilities stop bending: keep the share `z` of their absolute second differences."""

    rank = 24
    z: float = param(1.0, "Tail-free sampling; 1 is off.", option="tfs_z", low=0, high=1, off=1, search=(0.5, 1))

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        weights = np.sort(candidates.weights[candidates.logits > -np.inf])[::-1]
        bends = np.cumsum(np.abs(np.diff(weights.astype(np.float64), 2)))
        if not len(bends) or bends[-1] == 0:  # too few tokens, or a straight line: there is no tail
            return candidates
        return candidates.top(max(1, int(np.searchsorted(bends, self.z * bends[-1], side="right"))))


@dataclass(frozen=True)
class TopA(Stage):
    """Keep the tokens whose probability is at least `a` times the square of the highest."""

    rank = 25
    a: float = param(0.0, "Top-a sampling; 0 is off.", option="top_a", low=0, high=1, off=0, search=(0, 1))

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return _at_least(candidates, self.a / float(candidates.weights.sum()) ** 2)


@dataclass(frozen=True)
class Epsilon(Stage):
    """Keep the tokens whose probability is at least `cutoff`."""

    rank = 26
    cutoff: float = param(
        0.0, "Drop tokens below this probability; 0 is off.",
        option="epsilon_cutoff", low=0, high=1, off=0, search=(0, 0.01),
    )  # fmt: skip

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return _at_least(candidates, self.cutoff)


@dataclass(frozen=True)
class Eta(Stage):
    """Like `Epsilon`, but the floor sinks when the model is unsure: min(cutoff, sqrt(cutoff) / exp(entropy))."""

    rank = 27
    cutoff: float = param(0.0, "Eta sampling; 0 is off.", option="eta_cutoff", low=0, high=1, off=0, search=(0, 0.01))

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return _at_least(candidates, min(self.cutoff, math.sqrt(self.cutoff) * math.exp(-candidates.entropy)))


@dataclass(frozen=True)
class Typical(Stage):
    """Keep the tokens whose surprise is nearest the entropy, until their probability passes `p`."""

    rank = 30
    p: float = param(
        1.0, "Locally typical sampling; 1 is off.", option="typical_p", low=0, high=1, off=1, search=(0.2, 1)
    )

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        distance = np.abs(candidates.logits - np.float32(candidates.log_total - candidates.entropy))
        nearest = Candidates(-distance)
        count = _SMALL
        while True:
            index = nearest.top(count).ids
            index = index[np.argsort(distance[index], kind="stable")]
            mass = np.cumsum(candidates.weights[index], dtype=np.float64)
            kept = int(np.searchsorted(mass, self.p * float(candidates.weights.sum()), side="right")) + 1
            if kept <= len(index) or count >= len(candidates):
                return candidates.keep(np.sort(index[:kept]))
            count *= 8


@dataclass(frozen=True)
class TopP(Stage):
    """Keep the fewest likeliest tokens whose probability reaches `p`."""

    rank = 32
    p: float = param(
        1.0, "Keep the likeliest tokens up to this total probability; 1 is off, 0 is greedy.",
        option="top_p", low=0, high=1, off=1, search=(0.3, 1),
    )  # fmt: skip

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        weights = candidates.weights
        total = float(weights.sum())
        wanted = self.p * total
        if len(weights) > _SMALL:
            # Only the heavy tokens are sorted. Together, those under the last floor weigh less than is cut.
            last = (total - wanted) / len(weights)
            for floor in (max(last, 1e-3), max(last, 3e-5), last):
                heavy = (weights >= floor).nonzero()[0]
                if weights[heavy].sum() >= wanted:
                    candidates, weights = candidates.keep(heavy), weights[heavy]
                    break
        mass = np.sort(weights)[::-1].cumsum(dtype=np.float64)
        return candidates.top(int(mass.searchsorted(wanted)) + 1)


@dataclass(frozen=True)
class MinP(Stage):
    """Keep the tokens whose probability is at least `p` times the highest."""

    rank = 34
    p: float = param(
        0.0, "Drop tokens below this share of the likeliest one's probability; 0 is off.",
        option="min_p", low=0, high=1, off=0, search=(0, 0.5),
    )  # fmt: skip

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return candidates.keep(candidates.logits >= candidates.best + math.log(self.p))


@dataclass(frozen=True)
class XTC(Stage):
    """Exclude top choices: now and then, drop all tokens above `threshold` but the least likely of them."""

    rank = 40
    probability: float = param(
        0.0, "How often the top choices are excluded; 0 is off.",
        option="xtc_probability", low=0, high=1, off=0, search=(0, 1),
    )  # fmt: skip
    threshold: float = param(
        0.1, "The probability from which XTC counts a token as a top choice.",
        option="xtc_threshold", low=0, high=1, search=(0.05, 0.5),
    )  # fmt: skip

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        if step.uniform() >= self.probability:
            return candidates
        above = np.count_nonzero((candidates.probs >= self.threshold) & (candidates.logits > -np.inf))
        return candidates.without(candidates.top(int(above) - 1).ids).unmasked() if above > 1 else candidates
