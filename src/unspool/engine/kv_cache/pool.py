"""The count of the pool's cells, which sequences share."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

CellIds = NDArray[np.intp]
NO_CELLS: CellIds = np.empty(0, np.intp)


class CellPool:
    """Mirrors the backend's pool, so that the engine knows what fits before it asks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = np.zeros(size, np.int32)
        self._free = list(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> CellIds:
        assert count <= len(self._free)
        first = len(self._free) - count
        cells = np.array(self._free[first:], np.intp)
        del self._free[first:]
        return self.share(cells)

    def share(self, cells: CellIds) -> CellIds:
        self.holders[cells] += 1
        return cells

    def release(self, cells: CellIds) -> None:
        self.holders[cells] -= 1
        self._free += cells[self.holders[cells] == 0].tolist()

    def any_shared(self, cells: CellIds) -> bool:
        return bool((self.holders[cells] > 1).any())

    def outside(self, groups: Iterable[CellIds]) -> int:
        """How many cells are in none of the groups."""
        inside = np.zeros(self.size, bool)
        for cells in groups:
            inside[cells] = True
        return self.size - int(np.count_nonzero(inside))
