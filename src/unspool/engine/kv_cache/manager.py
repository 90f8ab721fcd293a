"""The prefix cache: which tokens the backend has computed, who may reuse them, and who gives way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unspool._utils.tokens import common_prefix
from unspool.backends.base import Backend
from unspool.engine.kv_cache.pool import NO_CELLS, CellIds, CellPool
from unspool.engine.window import Cut

_WORTH_PARKING = 32  # tokens, for a slot that no conversation will come back to
_WORTH_RESTORING = 16  # tokens more than a slot in the pool offers
_MOST_PARKED = 256
_MOST_STRAYS = 8  # parked slots that belong to no conversation


@dataclass(frozen=True, eq=False)
class CacheScope:
    """A conversation, or a lone request. Only owners of one family may reuse each other's shifted cells."""

    family: object = field(default_factory=object)

    def fork(self) -> "CacheScope":
        return CacheScope(self.family)


@dataclass(eq=False)
class Slot:
    """The computed tokens of one sequence: in the pool under `id`, or parked in host memory as `state`."""

    id: int | None
    owner: CacheScope
    tokens: list[int] = field(default_factory=list)
    exact: int = 0
    """How many leading cells are what a fresh evaluation would give. The rest were shifted, or came after."""
    cells: CellIds = field(default_factory=lambda: NO_CELLS)
    state: bytes = b""
    busy: bool = True
    retain: bool = False


class Match(NamedTuple):
    slot: Slot | None
    length: int


class KVCacheManager:
    def __init__(self, backend: Backend, parking_bytes: int) -> None:
        self.backend = backend
        self.cells = CellPool(backend.info.cache_tokens)
        self.slots: list[Slot] = []  # least recently used first
        self._free_ids = list(reversed(range(backend.info.max_sequences)))
        self._parking_bytes = parking_bytes

    def match(self, tokens: list[int], limit: int, owner: CacheScope, *, exact: bool, kin_only: bool) -> Match:
        """The slot that spares `owner` the most work on the first `limit` of `tokens`."""
        best, best_worth = Match(None, 0), (0, False)
        for slot in self.slots:
            kin = slot.owner.family is owner.family
            trusted = len(slot.tokens) if kin and not exact else slot.exact if kin or not kin_only else 0
            length = min(common_prefix(slot.tokens, tokens), trusted, limit)
            worth = (length - _WORTH_RESTORING * (slot.id is None), self._may_take(slot, length, owner))
            if length and worth >= best_worth:
                best, best_worth = Match(slot, length), worth
        return best

    def room(self, match: Match) -> int:
        """How long a new sequence on `match` could grow if every idle slot gave way."""
        busy = [slot.cells for slot in self.slots if slot.busy]
        if len(busy) == self.backend.info.max_sequences:
            return 0
        lent = match.slot.cells[: match.length] if match.slot else NO_CELLS
        return self.cells.outside([*busy, lent]) + len(lent)

    def lease(self, match: Match, owner: CacheScope) -> Slot:
        """A busy slot that holds the matched tokens, or fewer if the backend declines."""
        source, length = match
        if source is not None and source.id is not None:
            spare = self._free_ids or any(self._evictable(slot) and slot is not source for slot in self.slots)
            if self._may_take(source, length, owner) or not (spare or self._worth_parking(source)):
                source.owner, source.busy = owner, True
                self.truncate(source, length)
                return source
            if not spare:
                self._evict(source)
        taken = source is not None and self._may_take(source, length, owner)
        state = source.state if source else b""
        if source is not None and taken:
            self.slots.remove(source)
        if not self._free_ids:
            self._evict(next(slot for slot in self.slots if self._evictable(slot) and slot is not source))
        slot = Slot(number := self._free_ids.pop(), owner)
        self.slots.append(slot)
        if source is not None and source.id is None:
            self._load(slot, state, source.tokens, source.exact)
            self.truncate(slot, length)
        elif source is not None and source.id is not None and self.backend.copy(source.id, number, length):
            slot.tokens, slot.exact = source.tokens[:length], min(source.exact, length)
            slot.cells = self.cells.share(source.cells[:length])
        return slot

    def extend(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Count tokens that the backend is about to compute."""
        if slot.exact == len(slot.tokens):
            slot.exact += len(tokens)
        slot.tokens += tokens
        slot.cells = np.concatenate([slot.cells, self.cells.take(len(tokens))])

    def truncate(self, slot: Slot, length: int) -> None:
        assert slot.id is not None
        if length < len(slot.tokens):
            if not self.backend.truncate(slot.id, length):
                self.backend.truncate(slot.id, length := 0)
            self.cells.release(slot.cells[length:])
            slot.tokens, slot.cells, slot.exact = slot.tokens[:length], slot.cells[:length], min(slot.exact, length)

    def cut(self, slot: Slot, cut: Cut, *, shift: bool) -> None:
        """Remove a range of tokens. What follows it is shifted if it can be, and otherwise forgotten."""
        assert slot.id is not None
        start, end = cut
        shift = shift and end < len(slot.tokens)
        if shift and self.cells.any_shared(slot.cells[end:]):  # a shift moves the cell, for all that hold it
            shift = self._unshare(slot)
        if shift and self.backend.shift(slot.id, start, end):
            self.cells.release(slot.cells[start:end])
            slot.cells = np.concatenate([slot.cells[:start], slot.cells[end:]])
            slot.tokens, slot.exact = slot.tokens[:start] + slot.tokens[end:], min(slot.exact, start)
        else:
            self.truncate(slot, start)

    def release(self, slot: Slot, *, retain: bool) -> None:
        """Keep a slot for reuse, until its room is needed."""
        slot.busy, slot.retain = False, retain
        self.slots.remove(slot)
        self.slots.append(slot)
        if not slot.tokens:
            self.discard(slot)

    def discard(self, slot: Slot) -> None:
        if slot in self.slots:
            self.slots.remove(slot)
            self._vacate(slot)

    def export(self, owner: CacheScope) -> Slot | None:
        """A parked copy of the newest idle slot that `owner` can go on from."""
        kin = [slot for slot in self.slots if slot.owner.family is owner.family and not slot.busy]
        slot = max(reversed(kin), key=lambda slot: slot.owner is owner, default=None)
        if slot is None:
            return None
        state = slot.state if slot.id is None else self.backend.save(slot.id)
        return Slot(None, owner, slot.tokens.copy(), slot.exact, state=state)

    def adopt(self, owner: CacheScope, tokens: list[int], exact: int, *, state: bytes) -> None:
        """Park cells that were exported earlier."""
        self.slots.append(Slot(None, owner, tokens, exact, state=state, busy=False, retain=True))

    def discard_idle(self, which: Callable[[Slot], bool]) -> None:
        for slot in [slot for slot in self.slots if not slot.busy and which(slot)]:
            self.discard(slot)

    def make_room(self, count: int) -> bool:
        """Evict idle slots, least recently used first, until `count` cells are free."""
        while self.cells.free < count:
            idle = next(filter(self._evictable, self.slots), None)
            if idle is None:
                return False
            self._evict(idle)
        return True

    def _may_take(self, slot: Slot, length: int, owner: CacheScope) -> bool:
        """Whether no one else loses by it. One token is allowed for, since logits need the last one again."""
        return not slot.busy and (slot.owner is owner or length >= len(slot.tokens) - (not slot.retain))

    @staticmethod
    def _evictable(slot: Slot) -> bool:
        return not slot.busy and slot.id is not None

    def _worth_parking(self, slot: Slot) -> bool:
        return bool(self._parking_bytes) and (slot.retain or len(slot.tokens) >= _WORTH_PARKING)

    def _evict(self, slot: Slot) -> None:
        assert slot.id is not None
        if not self._worth_parking(slot):
            self.discard(slot)
            return
        slot.state = self.backend.save(slot.id)
        self._vacate(slot)
        for stray in [slot for slot in self.slots if slot.id is None and not slot.retain][:-_MOST_STRAYS]:
            self.discard(stray)
        parked = [slot for slot in self.slots if slot.id is None]
        while len(parked) > _MOST_PARKED or sum(len(slot.state) for slot in parked) > self._parking_bytes:
            self.discard(parked.pop(0))

    def _vacate(self, slot: Slot) -> None:
        if slot.id is not None:
            self.backend.truncate(slot.id, 0)
            self.cells.release(slot.cells)
            self._free_ids.append(slot.id)
            slot.id, slot.cells = None, NO_CELLS

    def _load(self, slot: Slot, state: bytes, tokens: list[int], exact: int) -> bool:
        assert slot.id is not None
        if self.make_room(len(tokens)) and self.backend.load(slot.id, state):
            slot.tokens, slot.exact, slot.cells = tokens.copy(), exact, self.cells.take(len(tokens))
            return True
        self.backend.truncate(slot.id, 0)
        return False

    def _unshare(self, slot: Slot) -> bool:
        assert slot.id is not None
        room = self.cells.outside(other.cells for other in self.slots if other.busy and other is not slot)
        if room < len(slot.tokens):
            return False
        state, tokens, exact = self.backend.save(slot.id), slot.tokens, slot.exact
        self.truncate(slot, 0)
        return self._load(slot, state, tokens, exact)
