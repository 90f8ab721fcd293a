"""The hook that runs after each draw, and two ready-made uses of it."""

import enum
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from unspool.errors import OptionError
from unspool.sampling.candidates import Floats, Ids


class Action(enum.Enum):
    REDRAW = "redraw"
    END = "end"


REDRAW = Action.REDRAW
"""Mask the drawn token in the raw logits, run the stages again and draw another."""
END = Action.END
"""End the reply without the drawn token."""

Transform = Callable[[Ids, Floats, int], int | Action]
"""`(input_ids, next_probs, next_token)`, returning a token, `REDRAW` or `END`.

One that has a method `for_reply(prompt_length, end_tokens)` is replaced by its result when a reply starts.
"""


class EndOn:
    """End the reply as soon as any of `tokens` is drawn. Their number does not affect the cost."""

    def __init__(self, tokens: Iterable[int]) -> None:
        try:
            self.tokens = frozenset(map(operator.index, tokens))
        except TypeError:
            raise OptionError("EndOn takes token ids. Get them from model.tokenize.") from None

    def __call__(self, input_ids: Ids, next_probs: Floats, next_token: int) -> int | Action:
        return END if next_token in self.tokens else next_token


@dataclass(frozen=True)
class MinTokens:
    """Draw again when the model's end token, or one of `end_tokens`, comes before the reply has `count` tokens."""

    count: int
    end_tokens: frozenset[int] = frozenset()
    prompt_length: int = 0

    def for_reply(self, prompt_length: int, end_tokens: frozenset[int]) -> "MinTokens":
        """The transform for one reply. Called when that starts."""
        return replace(self, prompt_length=prompt_length, end_tokens=self.end_tokens | end_tokens)

    def __call__(self, input_ids: Ids, next_probs: Floats, next_token: int) -> int | Action:
        early = len(input_ids) - self.prompt_length < self.count
        return REDRAW if early and next_token in self.end_tokens else next_token


def parse_transforms(value: Any) -> tuple[Transform, ...]:
    transforms = tuple(value) if isinstance(value, list | tuple) else (value,)
    for transform in transforms:
        if not callable(transform):
            raise TypeError(f"give a function (input_ids, next_probs, next_token), not {transform!r:.60}.")
    return transforms


def for_reply(transforms: Iterable[Any], prompt_length: int, end_tokens: frozenset[int]) -> list[Transform]:
    return [t.for_reply(prompt_length, end_tokens) if hasattr(t, "for_reply") else t for t in transforms]
