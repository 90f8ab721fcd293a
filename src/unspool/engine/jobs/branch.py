"""One reply in the making: its tokens, its text, and why it ended."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from unspool.backends.tokenizer import Tokenizer
from unspool.engine.sequence import Sequence
from unspool.sampling.chain import Sampled, SamplerChain
from unspool.sampling.logprobs import TokenReport, report
from unspool.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "cancelled", "transform"]


@dataclass(frozen=True)
class Choice:
    text: str
    tokens: list[int]
    """What was drawn: a stop string's tokens are among them, the end token is not."""
    finish_reason: FinishReason
    score: float | None = None
    """A beam's log-probability, divided by its length to the power of `length_penalty`."""
    logprobs: list[TokenReport] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """In OpenAI's form."""


@dataclass(frozen=True)
class BranchLimits:
    max_tokens: int | None
    alternatives: int | None
    """How many rivals each token's report lists; None for no reports."""
    frugal: bool
    """Drop no more from the window than this reply needs, as no later one will use the room."""


class Branch:
    def __init__(
        self, sequence: Sequence, chain: SamplerChain, text: Detokenizer, tokenizer: Tokenizer, limits: BranchLimits
    ) -> None:
        self.sequence = sequence
        self.chain = chain
        self.text = text
        self.tokens: list[int] = []
        self.reports: list[TokenReport] = []
        self.finish_reason: FinishReason | None = None
        self.logprob = 0.0
        self.score: float | None = None
        self._tokenizer = tokenizer
        self._limits = limits
        self._check_end()

    def fork(self, chain: SamplerChain | None = None) -> "Branch":
        clone = copy.copy(self)
        clone.sequence, clone.chain, clone.text = self.sequence.fork(), chain or self.chain.fork(), self.text.fork()
        clone.tokens, clone.reports = self.tokens.copy(), self.reports.copy()
        return clone

    def take(self, pick: Sampled) -> bool:
        """Go on with a picked token. Returns False if it completed a banned phrase, which is then taken back."""
        token = pick.token
        if token is None or token in self.chain.eog_ids:
            self.end("transform" if token is None else "stop")
            return True
        self.chain.accept(token, pick.trace)
        self.tokens.append(token)
        self.sequence.push(token)
        if self._limits.alternatives is not None:
            self.reports.append(report(token, pick.trace, self._limits.alternatives, self._tokenizer))
        phrase_start = self.text.push(self._tokenizer.piece(token))
        if phrase_start is not None:
            self.chain.ban_at(phrase_start)
            self.sequence.retract(len(self.tokens) - phrase_start)
            del self.tokens[phrase_start:], self.reports[phrase_start:]
        self._check_end()
        return phrase_start is None

    def end(self, reason: FinishReason) -> None:
        self.text.finish()
        self.finish_reason = "stop" if self.text.stopped else reason

    def choice(self) -> Choice:
        assert self.finish_reason is not None
        reports = None if self._limits.alternatives is None else self.reports
        return Choice("".join(self.text.pieces), self.tokens, self.finish_reason, self.score, reports)

    @property
    def is_reported(self) -> bool:
        """Whether each token gets a report of its odds."""
        return self._limits.alternatives is not None

    @property
    def left(self) -> int | None:
        """How many more tokens it may have."""
        return None if self._limits.max_tokens is None else self._limits.max_tokens - len(self.tokens)

    def _check_end(self) -> None:
        left = self.left
        if self._limits.frugal:
            self.sequence.max_new_tokens = left
        if self.text.stopped or self.chain.is_complete:
            self.end("stop")
        elif left == 0:
            self.end("length")
