"""A compiled grammar's state in one sequence, and the token mask that it gives."""

import weakref
from typing import Any

import numpy as np

from unspool.backends.tokenizer import Tokenizer
from unspool.errors import OptionError, SamplingError
from unspool.sampling.candidates import Candidates
from unspool.sampling.constraints.grammar import grammar_of

_VOCABULARIES: weakref.WeakKeyDictionary[Tokenizer, Any] = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.eos_token_id = tokenizer.eos_id
        self.bos_token_id = tokenizer.bos_id
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.control_ids | {t for t, piece in enumerate(self.tokens) if not piece})

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode_text(text, after="\n"))


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, kind: str, matcher: Any, end: int) -> None:
        self.kind = kind
        self._matcher = matcher
        self._end = end

    @classmethod
    def compile(cls, kind: str, value: Any, tokenizer: Tokenizer) -> "Constraint":
        """`kind` is the option's name: json_schema, regex, grammar or choices."""
        import llguidance

        if tokenizer.eos_id is None:
            raise OptionError(f"{kind} needs a model with an end token, and this one has none.")
        if tokenizer not in _VOCABULARIES:
            _VOCABULARIES[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
        try:
            grammar = grammar_of(kind, value)
        except Exception as error:  # its GBNF reader raises plain exceptions
            raise OptionError(f"The {kind} cannot be read: {error}") from None
        matcher = llguidance.LLMatcher(_VOCABULARIES[tokenizer], grammar, log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise OptionError(f"The {kind} is invalid or cannot be met: {_reason(matcher)}")
        return cls(kind, matcher, tokenizer.eos_id)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return bool(self._matcher.is_stopped())

    def fork(self) -> "Constraint":
        return Constraint(self.kind, self._matcher.deep_copy(), self._end)

    def mask(self, candidates: Candidates, size: int, eog_ids: frozenset[int]) -> Candidates:
        """Keep what the grammar allows next. Any of `eog_ids` may come where it allows the end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        allowed[list(eog_ids)] = allowed[self._end]
        return candidates.keep(allowed if len(candidates) == size else allowed[candidates.ids])

    def forced(self) -> list[int]:
        return list(self._matcher.compute_ff_tokens())

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SamplingError(f"The {self.kind} cannot be met from here: {_reason(self._matcher)}")


def _reason(matcher: Any) -> str:
    return str(matcher.get_error()).split("<state>")[0].strip()[:400]
