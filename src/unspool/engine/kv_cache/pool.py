"""Reference counts for the cells of the KV cache. A cell holds one token's keys and values."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

CellIds = NDArray[np.intp]
NO_CELLS: CellIds = np.empty(0, np.intp)


class CellPool:
    """Mirrors the backend's pool, so that the scheduler knows what fits before it asks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = np.zeros(size, np.int32)
        self._free = list(range(size))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> CellIds:
        assert count <= len(self._free)
        first = len(self._free) - count
        cells = np.array(self._free[first:], np.intp)
        del self._free[first:]
        return self.share(cells)

    def share(self, cells: CellIds) -> CellIds:
        self.ref_counts[cells] += 1
        return cells

    def release(self, cells: CellIds) -> None:
        self.ref_counts[cells] -= 1
        self._free += cells[self.ref_counts[cells] == 0].tolist()

    def any_shared(self, cells: CellIds) -> bool:
        return bool((self.ref_counts[cells] > 1).any())

    def count_outside(self, groups: Iterable[CellIds]) -> int:
        """How many cells are in none of the groups."""
        inside = np.zeros(self.size, bool)
        for cells in groups:
            inside[cells] = True
        return self.size - int(np.count_nonzero(inside))
