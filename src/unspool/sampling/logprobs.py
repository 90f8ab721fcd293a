"""What can be told about a drawn token: its odds, its rivals, and what each stage did."""

import math
from dataclasses import dataclass

from unspool.backends.tokenizer import Tokenizer
from unspool.sampling.chain import Trace


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    """The token alone, so part of a character shows as U+FFFD."""
    logprob: float
    """The model's own, before any stage."""
    probability: float
    """In the final distribution."""
    removed_by: str | None


@dataclass(frozen=True)
class TokenReport(TokenLogprob):
    top: tuple[TokenLogprob, ...]
    """The model's likeliest tokens here, best first."""
    stages: tuple[tuple[str, int], ...]
    """Each rule's name, and how many candidates it left."""


def report(token: int, trace: Trace, alternatives: int, tokenizer: Tokenizer) -> TokenReport:
    raw, final = trace[0][1], trace[-1][1]
    raw_total, final_total = raw.log_total, final.log_total

    def odds(token: int) -> TokenLogprob:
        probability = math.exp(final.logit_of(token) - final_total)
        removed_by = None if probability else next((n for n, left in trace if left.logit_of(token) == -math.inf), None)
        return TokenLogprob(token, tokenizer.decode([token]), raw.logit_of(token) - raw_total, probability, removed_by)

    return TokenReport(
        **vars(odds(token)),
        top=tuple(odds(rival) for rival, _ in raw.ranked(alternatives)) if alternatives else (),
        stages=tuple((name, left.count()) for name, left in trace[1:]),
    )
