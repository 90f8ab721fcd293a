"""What the routes share: the model, the bound on requests in flight, and the Prometheus metrics."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from unspool.api.model import EmbedderOption, Model
from unspool.frontend.reply import Reply
from unspool.sampling import Sampler
from unspool.server.errors import APIError


class Admission:
    """One request's replies. One that starts after the request has been given up is cancelled at once."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self.is_over = False

    def start(self, replies: Iterable[Reply]) -> list[Reply]:
        for reply in replies:
            self.replies.append(reply)
            if self.is_over:
                reply.cancel()
        return self.replies


class Service:
    def __init__(
        self, model: Model, presets: Mapping[str, Sampler], queue: int, embedder: EmbedderOption = "default"
    ) -> None:
        self.model = model
        self.embedder = embedder
        self.presets = presets
        self.created = int(time.time())
        self._capacity = model.info.max_sequences + queue
        self._in_flight = 0
        self._registry = registry = CollectorRegistry()
        self._replies = Counter("unspool_replies", "Replies, by how they ended.", ["finish_reason"], registry=registry)
        self._tokens = Counter("unspool_tokens", "Tokens of finished replies.", ["kind"], registry=registry)
        self._refused = Counter("unspool_refused_for_load", "Requests that got a 429.", registry=registry)
        self.first_token = Histogram("unspool_first_token_seconds", "Until a stream's first text.", registry=registry)
        self._state = Gauge(
            "unspool_engine", "The KV cache's cells, and the replies in the engine.", ["what"], registry=registry
        )

    def num_choices(self, options: Mapping[str, Any]) -> int:
        return int(options.get("n", self.model.client.defaults.get("n", 1)))

    def metrics(self) -> bytes:
        for name, value in vars(self.model.stats()).items():
            self._state.labels(name).set(value)
        return generate_latest(self._registry)

    @contextmanager
    def admitted(self, count: int) -> Iterator[Admission]:
        """Room for `count` sequences. Its replies are cancelled and counted at the end."""
        if self._in_flight and self._in_flight + count > self._capacity:
            self._refused.inc()
            raise APIError(
                f"The server has {self._in_flight} replies in flight. Try again shortly.",
                status=429,
                code="server_busy",
            )
        self._in_flight += count
        admission = Admission()
        try:
            yield admission
        finally:
            self._in_flight -= count
            admission.is_over = True
            for reply in admission.replies:
                self._count(reply)
                reply.cancel()

    def _count(self, reply: Reply) -> None:
        if not reply.done or reply.output.error:
            self._replies.labels("error" if reply.done else "cancelled").inc()
            return
        for choice in reply.choices:
            self._replies.labels(choice.finish_reason).inc()
        for name, value in vars(reply.usage).items():
            self._tokens.labels(name.removesuffix("_tokens")).inc(value)
