"""Stages that discourage repetition. Unless `penalize_all` is set, they spare a dialogue's structure."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.config.params import param, strings
from unspool.sampling.candidates import Candidates, Ids
from unspool.sampling.stage import Stage, Step


def _window() -> Any:
    return param(
        64, "How many recent tokens the three penalties look at; -1 is all.",
        option="repeat_last_n", low=-1, search=(8, 1024),
    )  # fmt: skip


def _penalize_all() -> Any:
    return param(False, "Penalise newlines, end-of-turn tokens and speaker labels too.", option="penalize_all")


def _penalizable(tokens: Ids, values: Ids, step: Step, penalize_all: bool) -> tuple[Ids, Ids]:
    if penalize_all:
        return tokens, values
    fair = ~step.structure.holds(tokens)
    return tokens[fair], values[fair]


def _seen(step: Step, last_n: int, penalize_all: bool) -> tuple[Ids, Ids]:
    """The distinct recent tokens, and how often each came."""
    tokens, counts = np.unique(step.recent(last_n), return_counts=True)
    return _penalizable(tokens, counts, step, penalize_all)


def _continuations(history: Ids, shortest: int, longest: int) -> tuple[Ids, Ids]:
    """Each token that would extend a repeat of at least `shortest` tokens, and its longest one up to `longest`."""
    lengths = np.zeros(len(history), np.int64)  # by the position that follows the earlier occurrence
    alive = np.arange(1, len(history))
    for back in range(1, min(longest, len(history) - 1) + 1):
        alive = alive[alive >= back]
        alive = alive[history[alive - back] == history[-back]]
        if not len(alive):
            break
        lengths[alive] = back
    found = (lengths >= shortest).nonzero()[0]
    found = found[np.argsort(-lengths[found])]
    tokens, first = np.unique(history[found], return_index=True)
    return tokens, lengths[found[first]]


@dataclass(frozen=True)
class RepetitionPenalty(Stage):
    """Divide the positive logits of recent tokens by `penalty`, and multiply the negative ones."""

    rank = 10
    penalty: float = param(
        1.0, "Make recent tokens less likely; 1 is off.",
        option="repeat_penalty", low=0.01, high=100, off=1, search=(1, 1.5),
    )  # fmt: skip
    last_n: int = _window()
    penalize_all: bool = _penalize_all()

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        tokens, _ = _seen(step, self.last_n, self.penalize_all)
        return candidates.change(tokens, lambda old, _: np.where(old > 0, old / self.penalty, old * self.penalty))


@dataclass(frozen=True)
class FrequencyPenalty(Stage):
    """Subtract `penalty` from a token's logit for each time it came recently."""

    rank = 11
    penalty: float = param(
        0.0, "Subtracted for each recent use of a token; 0 is off.",
        option="frequency_penalty", low=-100, high=100, off=0, search=(0, 1),
    )  # fmt: skip
    last_n: int = _window()
    penalize_all: bool = _penalize_all()

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        tokens, counts = _seen(step, self.last_n, self.penalize_all)
        return candidates.add(tokens, -self.penalty * counts)


@dataclass(frozen=True)
class PresencePenalty(Stage):
    """Subtract `penalty` from the logit of each token that came recently."""

    rank = 12
    penalty: float = param(
        0.0, "Subtracted once for a recently used token; 0 is off.",
        option="presence_penalty", low=-100, high=100, off=0, search=(0, 1),
    )  # fmt: skip
    last_n: int = _window()
    penalize_all: bool = _penalize_all()

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return candidates.add(_seen(step, self.last_n, self.penalize_all)[0], -self.penalty)


@dataclass(frozen=True)
class DRY(Stage):
    """Don't repeat yourself: a token that would extend a repeat of n tokens loses multiplier * base^(n - allowed)."""

    rank = 13
    multiplier: float = param(
        0.0, "The penalty for extending a repeated passage; 0 is off.",
        option="dry_multiplier", low=0, high=100, off=0, search=(0, 2),
    )  # fmt: skip
    base: float = param(
        1.75, "How fast DRY grows with the passage's length.", option="dry_base", low=1, high=100, search=(1.1, 3)
    )
    allowed_length: int = param(
        2, "The longest repeat that DRY allows for free.", option="dry_allowed_length", low=1, high=2**24, search=(1, 6)
    )
    last_n: int = param(-1, "How many recent tokens DRY searches; -1 is all.", option="dry_penalty_last_n", low=-1)
    breakers: tuple[str, ...] = param(
        ("\n", ":", '"', "*"), "Text that ends a passage for DRY.", option="dry_sequence_breakers", parse=strings
    )
    penalize_all: bool = _penalize_all()

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        history = step.recent(self.last_n)
        breakers = [breaker.encode() for breaker in self.breakers]
        # Beyond this length the penalty is past all doubt, and would soon overflow.
        longest = (
            self.allowed_length + int(min(256, 60 / math.log(self.base))) if self.base > 1 else self.allowed_length
        )
        longest = _unbroken(history[-longest:], breakers, step)
        tokens, lengths = _continuations(history, self.allowed_length, longest)
        plain = [t >= 0 and not any(b in step.tokenizer.piece(t) for b in breakers) for t in tokens.tolist()]
        tokens, lengths = _penalizable(tokens[plain], lengths[plain], step, self.penalize_all)
        return candidates.add(tokens, -self.multiplier * self.base ** (lengths - self.allowed_length))


def _unbroken(tail: Ids, breakers: list[bytes], step: Step) -> int:
    """How many of the last tokens come after the last breaker."""
    pieces = [step.tokenizer.piece(token) if token >= 0 else b"" for token in tail.tolist()]
    text = b"".join(pieces)
    free = len(text) - max((text.rfind(breaker) + len(breaker) for breaker in breakers if breaker in text), default=0)
    return int(np.searchsorted(np.cumsum([len(piece) for piece in reversed(pieces)]), free, side="right"))


@dataclass(frozen=True)
class NoRepeatNGram(Stage):
    """Ban each token that would complete a run of `size` tokens that has come before."""

    rank = 1
    size: int = param(
        0, "No run of this many tokens may come twice; 0 is off.",
        option="no_repeat_ngram_size", low=0, high=2**24, off=0, search=(2, 8),
    )  # fmt: skip
    penalize_all: bool = _penalize_all()

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        tokens, lengths = _continuations(step.history, self.size - 1, self.size - 1)
        return candidates.without(_penalizable(tokens, lengths, step, self.penalize_all)[0])
