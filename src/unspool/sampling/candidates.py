"""The candidate tokens that stages pass on, with the array operations that they share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

_COLUMNS = 1024
_WIDE = 8 * _COLUMNS


class Candidates:
    """Token ids in rising order, and their logits. Never changed: every method returns new candidates.

    A logit of minus infinity masks its token.
    """

    __slots__ = ("_best", "_ids", "_maxima", "_weights", "logits")

    def __init__(self, logits: Floats, ids: Ids | None = None) -> None:
        """Without `ids`, `logits` covers the whole vocabulary."""
        self.logits = logits
        """One for each id."""
        self._ids = ids
        self._best: float | None = None
        self._weights: Floats | None = None
        self._maxima: Floats | None = None

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def ids(self) -> Ids:
        """The token ids, in rising order."""
        return np.arange(len(self.logits)) if self._ids is None else self._ids

    @property
    def is_whole(self) -> bool:
        """Whether `logits` covers the whole vocabulary."""
        return self._ids is None

    @property
    def best(self) -> float:
        """The highest logit."""
        if self._best is None:
            logits = self._column_maxima() if len(self.logits) >= _WIDE else self.logits
            self._best = logits.item(logits.argmax()) if len(logits) else -np.inf
        return self._best

    def _column_maxima(self) -> Floats:
        """Of the logits laid out in rows, with what is left over. One vector pass serves `best` and `top`."""
        if self._maxima is None:
            whole = len(self.logits) // _COLUMNS * _COLUMNS
            self._maxima = np.concatenate([self.logits[:whole].reshape(-1, _COLUMNS).max(axis=0), self.logits[whole:]])
        return self._maxima

    @property
    def weights(self) -> Floats:
        """Probabilities, scaled so that the likeliest token has 1."""
        if self._weights is None:
            shifted = self.logits - self.best
            self._weights = np.exp(shifted, out=shifted)
        return self._weights

    @property
    def probs(self) -> Floats:
        """The softmax of the logits."""
        probs: Floats = self.weights / self.weights.sum()
        return probs

    @property
    def log_total(self) -> float:
        """What to subtract from a logit to get its log-probability."""
        return self.best + float(np.log(self.weights.sum(dtype=np.float64)))

    @property
    def entropy(self) -> float:
        """In nats."""
        probs = self.probs
        probs = probs[probs > 0]
        return -float((probs * np.log(probs)).sum(dtype=np.float64))

    def count(self) -> int:
        """How many are not masked."""
        return int(np.count_nonzero(self.logits > -np.inf))

    def logit_of(self, token: int) -> float:
        """Minus infinity if it is no candidate."""
        index, _ = self._find(np.array([token]))
        return float(self.logits[index[0]]) if len(index) else -np.inf

    def probability_of(self, token: int) -> float:
        """Its share of the softmax."""
        return float(np.exp(self.logit_of(token) - self.log_total))

    def with_logits(self, logits: ArrayLike) -> "Candidates":
        """The same tokens with other logits."""
        values = np.asarray(logits, np.float32)
        if values.shape != self.logits.shape:
            raise ValueError(f"expected {len(self.logits)} logits, one for each candidate, not shape {values.shape}")
        return Candidates(values, self._ids)

    def keep(self, which: NDArray[Any]) -> "Candidates":
        """Only some: `which` is a boolean array over the candidates, or their indices in rising order."""
        index = which.nonzero()[0] if which.dtype == bool else which
        return Candidates(self.logits[index], index if self._ids is None else self._ids[index])

    def unmasked(self) -> "Candidates":
        """Only those with a finite logit."""
        return self.keep(self.logits > -np.inf)

    def top(self, k: int) -> "Candidates":
        """The `k` likeliest, without sorting. Of equal logits, the lower ids stay."""
        logits = self.logits
        if k >= len(logits):
            return self
        if k == 1:
            return self.keep(np.array([logits.argmax()]))
        narrowed = self
        if len(logits) >= _WIDE and k <= _COLUMNS // 2:  # the k-th highest maximum is a floor under the top k
            maxima = self._column_maxima().copy()
            maxima.partition(-k)
            narrowed = self.keep(logits >= maxima[-k])
        top = narrowed._top_by_partition(k)
        top._best = self._best
        return top

    def _top_by_partition(self, k: int) -> "Candidates":
        if k >= len(self.logits):
            return self
        parted = self.logits.copy()
        parted.partition(-k)
        floor = parted[-k]
        chosen = (self.logits >= floor).nonzero()[0]
        if len(chosen) > k:
            chosen = np.delete(chosen, (self.logits[chosen] == floor).nonzero()[0][k - len(chosen) :])
        return self.keep(chosen)

    def ranked(self, k: int) -> list[tuple[int, float]]:
        """The ids and logits of the `k` likeliest that are not masked, best first."""
        top = self.top(k).unmasked()
        order = np.argsort(-top.logits, kind="stable")
        return list(zip(top.ids[order].tolist(), top.logits[order].tolist(), strict=True))

    def change(self, tokens: ArrayLike, rule: Callable[[Floats, NDArray[np.intp]], ArrayLike]) -> "Candidates":
        """Set the logits of distinct `tokens` to `rule(their logits, their indices in tokens)`."""
        index, present = self._find(np.asarray(tokens, np.int64))
        if not len(index):
            return self
        logits = self.logits.copy()
        logits[index] = rule(logits[index], present)
        return Candidates(logits, self._ids)

    def add(self, tokens: ArrayLike, amounts: ArrayLike) -> "Candidates":
        """Add one amount each, or one for all, to the logits of distinct `tokens`."""
        each = np.asarray(amounts, np.float32)
        return self.change(tokens, lambda logits, present: logits + (each[present] if each.ndim else each))

    def without(self, tokens: ArrayLike) -> "Candidates":
        """The same candidates, with these tokens masked."""
        return self.change(tokens, lambda logits, present: -np.inf)

    def spread(self, values: Floats, size: int, elsewhere: float) -> Floats:
        """A new array over the whole vocabulary, with `values` at the candidates' ids."""
        if self._ids is None:
            return values.copy()
        whole = np.full(size, elsewhere, np.float32)
        whole[self._ids] = values
        return whole

    def _find(self, tokens: Ids) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where the tokens that are candidates stand: among the candidates, and in `tokens`."""
        if self._ids is None:
            present = ((tokens >= 0) & (tokens < len(self.logits))).nonzero()[0]
            return tokens[present], present
        index = np.minimum(np.searchsorted(self._ids, tokens), len(self._ids) - 1)
        present = (self._ids[index] == tokens).nonzero()[0]
        return index[present], present
