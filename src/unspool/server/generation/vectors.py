"""Embedding and reranking for any protocol. They go in slices, so that a client that leaves ends the work."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from starlette.concurrency import run_in_threadpool

from unspool.embedding.models import Vectors, unit_length
from unspool.server.generation.fields import ForModel
from unspool.server.generation.routes import Exchange
from unspool.server.http import limits
from unspool.server.http.errors import APIError

Side = Literal["query", "document"] | None

_SLICE = 128  # texts


async def embed(
    exchange: Exchange, body: ForModel, given: str | Sequence[str], dimensions: int | None = None, kind: Side = None
) -> tuple[Vectors, float]:
    """The vectors, and when the model was ready. With `dimensions`, the first so many, at unit length again."""
    texts = [given] if isinstance(given, str) else given
    exchange.ignored += body.model_extra or ()
    limits.at_most(sum(map(len, texts)), limits.TEXT_CHARACTERS, "input", "characters")
    async with exchange.using(body.model, "embedder", body.seconds()) as (embedder, _):
        ready, size = time.perf_counter(), embedder.size
        if dimensions is not None and dimensions > size:
            raise APIError(f"dimensions is {dimensions}, and this model has {size}. Ask for fewer.", "dimensions")
        vectors = await _in_slices(exchange, embedder, texts, partial(embedder.embed, kind=kind), "input")
    return vectors if dimensions is None else unit_length(vectors[:, :dimensions]), ready


async def rerank(exchange: Exchange, body: ForModel, query: str, texts: Sequence[str]) -> Vectors:
    """For each text, the probability that it answers the query."""
    exchange.ignored += body.model_extra or ()
    size = sum(map(len, texts)) + len(query) * len(texts)
    limits.at_most(size, limits.TEXT_CHARACTERS, "documents", "characters, with the query counted for each")
    limits.at_most(len(query), limits.QUERY_CHARACTERS, "query", "characters")
    async with exchange.using(body.model, "reranker") as (reranker, _):
        logits = await _in_slices(exchange, reranker, texts, partial(reranker.score, query), "documents")
        exchange.record.num_encoded += len(texts) * await run_in_threadpool(reranker.count_tokens, [query])
    probabilities: Vectors = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def listing(exchange: Exchange, **entries: Any) -> dict[str, Any]:
    """OpenAI's envelope for embeddings, which rerankers have taken up."""
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), exchange.record.num_encoded)
    return {"object": "list", "model": exchange.record.model, **entries, "usage": usage}


def as_lists(vectors: Vectors) -> list[list[float]]:
    """With no more digits than 32 bits hold."""
    lists: list[list[float]] = vectors.astype(float).round(8).tolist()
    return lists


async def _in_slices(
    exchange: Exchange, encoder: Any, texts: Sequence[str], work: Callable[[Sequence[str]], Vectors], param: str
) -> Vectors:
    limits.at_most(len(texts), limits.TEXTS, param, "texts")
    results = []
    for start in range(0, len(texts) or 1, _SLICE):
        if start and await exchange.http.is_disconnected():
            raise APIError("The client has left.", status=408, code="cancelled")
        some = texts[start : start + _SLICE]
        found, count = await run_in_threadpool(lambda some: (work(some), encoder.count_tokens(some)), some)
        results.append(found)
        exchange.record.num_encoded += count
    return np.concatenate(results)
