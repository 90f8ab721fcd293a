"""Read the grids of the IQ2 and IQ3 formats out of ggml, by having it decode one unit for each index."""

import ctypes
from typing import NamedTuple

import numpy as np

from unspool.backends.llamacpp.kernels import ggml


class _Grid(NamedTuple):
    """Where a format keeps the first index of a unit, whose low byte follows the F16 factor."""

    size: int
    width: int
    """The weights that one index picks."""
    high_bits_at: int


GRIDS = {
    "iq2_xxs": _Grid(256, 8, 3),
    "iq2_xs": _Grid(512, 8, 3),
    "iq2_s": _Grid(1024, 8, 66),
    "iq3_xxs": _Grid(256, 4, 3),
    "iq3_s": _Grid(512, 4, 66),
}
_UNIT = 256  # weights
_SHIFTS = {4: [0, 4, 8, 12], 8: [0, 2, 8, 10, 4, 6, 12, 14]}  # of each rank in an entry; see native/matmul/kernel.h


def install(library: ctypes.PyDLL) -> None:
    library.unspool_grid.restype = ctypes.POINTER(ctypes.c_uint16)
    for name, (size, width, high_bits_at) in GRIDS.items():
        units = np.zeros((size, ggml.call("ggml_type_size", ctypes.c_size_t, ggml.TYPES[name])), np.uint8)
        units[:, :2] = np.array([1], np.float16).view(np.uint8)
        units[:, high_bits_at], units[:, 2] = np.divmod(np.arange(size), 256)
        weights = np.empty((size, _UNIT), np.float32)
        ggml.call(f"dequantize_row_{name}", None, units.ctypes, weights.ctypes, weights.size)
        magnitudes = weights[:, :width]
        ranks = np.searchsorted(sorted(set(magnitudes.ravel().tolist())), magnitudes)
        entries = (ranks << np.array(_SHIFTS[width])).sum(axis=1).astype(np.uint16)
        ctypes.memmove(library.unspool_grid(ggml.TYPES[name]), entries.ctypes.data, entries.nbytes)
