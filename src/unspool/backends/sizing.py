"""Choose the context, the size of the KV cache and the GPU layers. Pure arithmetic, the same for every backend."""

import warnings
from typing import NamedTuple

from unspool.config.settings import Settings
from unspool.errors import OptionError, UnspoolWarning

_LARGEST_DEFAULT_CONTEXT = 32768
_SMALLEST_DEFAULT_CONTEXT = 512
# Each shift passes over the whole pool, and idle sequences can be swapped out, so a huge pool only costs.
_LARGEST_DEFAULT_POOL = 16384


class Pool(NamedTuple):
    context: int
    cells: int


def size_pool(settings: Settings, *, trained: int | None, fixed_positions: bool, cell_bytes: int, memory: int) -> Pool:
    """Choose the context and the pool. A default pool takes at most a quarter of the free `memory`."""
    cell_bytes = max(cell_bytes, 1)
    affordable = memory // 4 // cell_bytes
    context = settings.context
    if context is None:
        context = min(trained or _LARGEST_DEFAULT_CONTEXT, _LARGEST_DEFAULT_CONTEXT)
        while context > affordable and context >= 2 * _SMALLEST_DEFAULT_CONTEXT:
            context //= 2
        context = min(context, settings.cache_tokens or context)
    elif trained and context > trained and fixed_positions:
        raise OptionError(
            f"context is {context}, but this model has learned only {trained} positions. Pass a context of "
            f"{trained} or less: longer text still works, because the window slides."
        )
    cells = settings.cache_tokens or max(context, min(4 * context, _LARGEST_DEFAULT_POOL, affordable))
    if cells < context:
        raise OptionError(f"cache_tokens is {cells}, less than one context of {context}. Raise it or lower context.")
    if cells * cell_bytes > memory:
        raise OptionError(
            f"A cache of {cells} tokens needs {cells * cell_bytes / 2**30:.1f} GiB, but {memory / 2**30:.1f} GiB "
            "are free. Lower context or cache_tokens: longer text still works, because the window slides."
        )
    if trained and context > trained:
        warnings.warn(
            f"context is {context}, but this model was trained on {trained} tokens: quality drops beyond that.",
            UnspoolWarning,
            stacklevel=2,
        )
    return Pool(context, cells)


def layers_that_fit(*, layers: int, weight_bytes: int, cache_bytes: int, gpu_memory: int) -> int:
    """How many layers, with their share of the cache, fit on a GPU. The output layer counts as one more."""
    usable = gpu_memory - max(2**29, gpu_memory // 10)  # the rest is for the compute graph
    return max(0, min(layers + 1, usable * (layers + 1) // (weight_bytes + cache_bytes)))
