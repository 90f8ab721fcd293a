import ctypes

import numpy as np

from tests.support.fake import FakeTokenizer
from unspool.backends.llamacpp.native import lib
from unspool.sampling import Sampler
from unspool.sampling.chain import SamplerChain

ENTRY = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def tokenizer_of(size):
    tokenizer = FakeTokenizer()
    tokenizer.table += [b"w"] * (size - tokenizer.size)
    tokenizer.size = size
    return tokenizer


def chain_of(*stages, size, history=(1,), seed=0, **arguments):
    return SamplerChain(
        Sampler(*stages), tokenizer_of(size), list(history), seed=seed, eog_ids=frozenset(), **arguments
    )


def left_by(stage, logits, history=(1,)):
    """The logits that a stage leaves, over the whole vocabulary."""
    final = chain_of(stage, size=len(logits), history=history).pick(logits).trace[-1][1]
    return final.spread(final.logits, len(logits), -np.inf)


def left_by_llama(sampler, logits, history=()):
    """The same from one of llama.cpp's samplers, and the token that it selected, if it selects."""
    for token in history:
        lib.llama_sampler_accept(sampler, token)
    data = np.zeros(len(logits), ENTRY)
    data["id"], data["logit"] = np.arange(len(logits)), logits
    array = lib.llama_token_data_array(data.ctypes.data_as(lib.llama_token_data_p), len(data), -1, False)
    lib.llama_sampler_apply(sampler, ctypes.byref(array))
    start = (ctypes.addressof(array.data.contents) - data.ctypes.data) // ENTRY.itemsize
    kept, result = data[start : start + array.size], np.full(len(logits), -np.inf, np.float32)
    result[kept["id"]] = kept["logit"]
    return result, int(kept["id"][array.selected]) if array.selected >= 0 else None


def random_logits():
    """Seeded: flat, peaked, tied, partly masked and extreme, over small and large vocabularies."""
    rng = np.random.default_rng(0)
    for size in (300, 20_011):
        for scale in (0.5, 3, 12):
            yield rng.normal(size=size).astype(np.float32) * scale
        yield np.round(rng.normal(size=size) * 3).astype(np.float32)
        yield np.where(rng.random(size) < 0.7, -np.inf, rng.normal(size=size) * 3).astype(np.float32)
        yield (rng.normal(size=size) * 3 + np.where(np.arange(size) == 7, 500, -500)).astype(np.float32)
