"""One reply while it is being generated: its sequence, sampler state, text, and finish reason."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from unspool.backends.tokenizer import Tokenizer
from unspool.engine.sequence import Sequence
from unspool.sampling.chain import Sampled, SamplerChain
from unspool.sampling.logprobs import TokenReport, report
from unspool.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "cancelled", "transform", "max_steps"]


@dataclass(frozen=True)
class Choice:
    """One finished reply. A request has several with `n` or `beams`."""

    text: str
    tokens: list[int]
    """What was sampled: a stop string's tokens are among them, the end token is not."""
    finish_reason: FinishReason
    score: float | None = None
    """A beam's log-probability, divided by its length to the power of `length_penalty`."""
    logprobs: list[TokenReport] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """In OpenAI's form."""
    stop_string: str | None = None
    """The one that ended it, if any did."""


@dataclass(frozen=True)
class BranchLimits:
    max_tokens: int | None
    top_logprobs: int | None
    """How many alternatives to report for each token; None for no log-probabilities."""
    evict_minimally: bool
    """Evict no more from the window than this reply needs, as no later one will use the room."""


class Branch:
    """One sample of a request, or one beam."""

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

    def take(self, sampled: Sampled) -> bool:
        """Append a sampled token. Returns False if it completed a banned phrase, which is then taken back."""
        token = sampled.token
        if token is None or token in self.chain.eog_ids:
            self.end("transform" if token is None else "stop")
            return True
        self.chain.accept(token, sampled.trace)
        self.tokens.append(token)
        self.sequence.push(token)
        if self._limits.top_logprobs is not None:
            self.reports.append(report(token, sampled.trace, self._limits.top_logprobs, self._tokenizer))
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
        reports = None if self._limits.top_logprobs is None else self.reports
        text, stop_string = "".join(self.text.pieces), self.text.stop_string
        return Choice(text, self.tokens, self.finish_reason, self.score, reports, stop_string=stop_string)

    @property
    def wants_logprobs(self) -> bool:
        return self._limits.top_logprobs is not None

    @property
    def remaining(self) -> int | None:
        """How many more tokens it may have."""
        return None if self._limits.max_tokens is None else self._limits.max_tokens - len(self.tokens)

    def _check_end(self) -> None:
        remaining = self.remaining
        if self._limits.evict_minimally:
            self.sequence.max_new_tokens = remaining
        if self.text.stopped or self.chain.is_complete:
            self.end("stop")
        elif remaining == 0:
            self.end("length")
