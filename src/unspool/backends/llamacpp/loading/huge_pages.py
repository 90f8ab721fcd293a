"""Have Linux read a model's files into huge pages, which spares decoding a TLB miss for every 4 KiB of weights.

llama.cpp then maps what the page cache holds. What was cached already stays as it is: copying that into huge pages
would add seconds to the load for each gigabyte.
"""

import math
import mmap
from contextlib import suppress

import numpy as np

from unspool.backends.llamacpp.header import Header

_HUGE_PAGE = 2**21  # bytes
_LARGEST_TABLE = 2**31  # weights; llama.cpp may leave a larger embedding table on disk


def read_into_huge_pages(header: Header, free_memory: int) -> None:
    """Does nothing where the system has none, or where the files are not to stay in memory whole."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    largest = max((math.prod(place.shape) for name, place in header.places.items() if "exps." not in name), default=0)
    if advice is None or header.size > free_memory or largest > _LARGEST_TABLE:
        return
    for path in header.paths:
        with suppress(OSError), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            data.madvise(advice)
            np.frombuffer(data, np.uint8)[::_HUGE_PAGE].copy()  # NumPy lets other threads run while the disk works
