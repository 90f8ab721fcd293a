"""What sliding costs in quality and in memory."""

import gc
import math
from statistics import mean
from unittest import mock

import psutil

from benchmarks.common import row, words
from unspool.engine import window


def perplexity(setup):
    """Recomputing is made to drop as little at a time as shifting does, so that both see the same text."""
    context = setup.size(256, 32)
    with setup.load(context=context) as model, mock.patch.object(window, "_RECOMPUTED_SHARE", window._SHIFTED_SHARE):
        text = words(model, 20 * context)
        shifted, recomputed = (math.exp(-mean(model.score(text, exact=exact))) for exact in (False, True))
    change = shifted / recomputed - 1
    workload = f"perplexity over 20 windows of {context}, with equal cuts"
    yield row(
        workload,
        f"shift: {shifted:.2f}",
        f"recompute: {recomputed:.2f}",
        f"{change:+.1%}",
        "at most +3%",
        change < 0.03,
    )


def memory(setup):
    context, windows = setup.size((128, 50), (96, 6))
    with setup.load(context=context) as model:
        chat, sizes, turn = model.chat("Be brief.", max_tokens=6), [], 0
        for until in (5, windows):
            while chat.send(words(model, 40, turn := turn + 1)).usage.total_tokens < until * context:
                pass
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    growth = sizes[1] - sizes[0]
    yield row(
        f"memory after {windows} windows of chat",
        f"{sizes[1]:.1f} MiB",
        f"after 5: {sizes[0]:.1f} MiB",
        f"{growth:+.1f} MiB",
        "flat",
        growth < 2,
    )


ALL = [perplexity, memory]
