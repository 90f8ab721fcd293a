"""Logit bias."""

import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unspool.backends.tokenizer import Tokenizer
from unspool.config.params import param
from unspool.errors import OptionError
from unspool.sampling.candidates import Candidates, Floats, Ids
from unspool.sampling.stage import Stage, Step


def _pairs(value: Any) -> tuple[tuple[int, float], ...]:
    """Parse {id: bias} or [[id, bias]]. JSON gives ids as strings, and llama.cpp's users write false for a ban."""
    pairs = {}
    try:
        for token, bias in value.items() if isinstance(value, Mapping) else value:
            pairs[int(token) if isinstance(token, str) else operator.index(token)] = (
                -math.inf if bias is False else bias
            )
    except (TypeError, ValueError):
        raise ValueError(f"give token ids with their biases, like {{42: -5.0}}, not {value!r:.60}.") from None
    for token, bias in pairs.items():
        if not isinstance(bias, numbers.Real) or not float(bias) < 1e30:
            raise ValueError(f"the bias for token {token} must be a number or minus infinity, not {bias!r:.60}.")
    return tuple(sorted((token, float(bias)) for token, bias in pairs.items()))


@dataclass(frozen=True)
class LogitBias(Stage):
    """Add a fixed amount to the logits of some tokens. Minus infinity bans one."""

    rank = 0
    bias: Any = param(
        (), "Amounts to add to logits, by token id; minus infinity bans.",
        kind=dict, option="logit_bias", off=(), parse=_pairs,
        accepts="Mapping[int, float] | Mapping[str, float] | Iterable[tuple[int, float]]",
    )  # fmt: skip

    @cached_property
    def _arrays(self) -> tuple[Ids, Floats]:
        tokens, amounts = zip(*self.bias, strict=True)
        return np.array(tokens), np.array(amounts, np.float32)

    def check(self, tokenizer: Tokenizer) -> None:
        for token, _ in self.bias:
            if not 0 <= token < tokenizer.size:
                raise OptionError(
                    f"logit_bias names token {token}, but this model's ids are 0 to {tokenizer.size - 1}. "
                    "Take ids from model.tokenize."
                )

    def warm_up(self, step: Step) -> None:
        self._arrays  # noqa: B018 (it is cached)

    def apply(self, candidates: Candidates, step: Step) -> Candidates:
        return candidates.add(*self._arrays)
