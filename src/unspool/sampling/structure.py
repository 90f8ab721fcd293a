"""The tokens that repetition penalties spare, since penalising them turns a dialogue into a monologue."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unspool.backends.tokenizer import Tokenizer

_LABEL = re.compile(r"\s*[^\W\d][\w.'’-]*( [\w.'’-]+){0,2}[:：]\s*")
_LONGEST_LABEL = 16  # tokens
_SEARCHED = 4096  # tokens at the end of the prompt


class DialogueTokens:
    """Newlines, end-of-turn and other control tokens, and the `Name:` labels that start the prompt's lines."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt

    def holds(self, tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
        labels = self._labels
        return np.array([token in labels or self._breaks_line(token) for token in tokens.tolist()], bool)

    def _breaks_line(self, token: int) -> bool:
        return token < 0 or token in self._tokenizer.control_ids or b"\n" in self._tokenizer.piece(token)

    @cached_property
    def _labels(self) -> frozenset[int]:
        found: set[int] = set(self._tokenizer.eog_ids)
        line: list[int] = []
        for token in self._prompt[-_SEARCHED:]:
            if self._breaks_line(token):
                line = []
            elif len(line) < _LONGEST_LABEL:
                line.append(token)
                if _LABEL.fullmatch(self._tokenizer.decode(line)):
                    found.update(line)
        return frozenset(found)
