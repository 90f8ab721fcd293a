"""Choose the context, the size of the KV cache and the GPU layers. Pure arithmetic, the same for every backend."""

import warnings
from bisect import bisect_right
from collections.abc import Callable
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


def size_pool(
    settings: Settings, *, trained: int | None, fixed_positions: bool, cache_bytes: Callable[[int], int], memory: int
) -> Pool:
    """Choose the context and the pool. `cache_bytes` gives the size of a pool of so many cells.

    A default context may take three fifths of the free `memory`, and a default pool is larger only within a quarter.
    """
    context = settings.context
    if context is None:
        context = min(trained or _LARGEST_DEFAULT_CONTEXT, _LARGEST_DEFAULT_CONTEXT)
        while cache_bytes(context) > memory * 3 // 5 and context >= 2 * _SMALLEST_DEFAULT_CONTEXT:
            context //= 2
        context = min(context, settings.cache_tokens or context)
    elif trained and context > trained and fixed_positions:
        raise OptionError(
            f"context is {context}, but this model has learned only {trained} positions. Pass a context of "
            f"{trained} or less: longer text still works, because the window slides."
        )
    sizes = range(min(4 * context, _LARGEST_DEFAULT_POOL) + 1)
    cells = settings.cache_tokens or max(context, bisect_right(sizes, memory // 4, key=cache_bytes) - 1)
    if cells < context:
        raise OptionError(f"cache_tokens is {cells}, less than one context of {context}. Raise it or lower context.")
    if cache_bytes(cells) > memory:
        raise OptionError(
            f"A cache of {cells} tokens needs {cache_bytes(cells) / 2**30:.1f} GiB, but {memory / 2**30:.1f} GiB "
            "are free. Lower context or cache_tokens: longer text still works, because the window slides."
        )
    if trained and context > trained:
        warnings.warn(
            f"context is {context}, but this model was trained on {trained} tokens: quality drops beyond that.",
            UnspoolWarning,
            stacklevel=2,
        )
    return Pool(context, cells)


def expert_layers_to_move(
    *, layers: int, weight_bytes: int, expert_bytes: int, cache_bytes: int, gpu_memory: int
) -> int:
    """Of how many layers the experts must stay on the CPU, for the rest of the model to fit on a GPU.

    A token reads only a few experts, so they are what loses least there.
    """
    excess = weight_bytes + cache_bytes - _usable(gpu_memory)
    return min(layers, -(-excess * layers // expert_bytes)) if expert_bytes and excess > 0 else 0


def _usable(gpu_memory: int) -> int:
    return gpu_memory - max(2**29, gpu_memory // 10)  # the rest is for the compute graph


def layers_that_fit(*, layers: int, weight_bytes: int, cache_bytes: int, gpu_memory: int) -> int:
    """How many layers, with their share of the cache, fit on a GPU. The output layer counts as one more."""
    return max(0, min(layers + 1, _usable(gpu_memory) * (layers + 1) // (weight_bytes + cache_bytes)))
