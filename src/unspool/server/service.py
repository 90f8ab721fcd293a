"""What the routes share: the model, a bound on the work in hand, and the counts."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unspool.api.model import Model
from unspool.errors import BackendError, ContextOverflow, InputError, ModelClosed, SamplingError, UnspoolError
from unspool.frontend.options import request_options
from unspool.frontend.reply import Reply
from unspool.sampling import Sampler
from unspool.server import limits
from unspool.server.limits import APIError, Json

STALLED_SECONDS = 30.0
"""How long a client may send or read nothing before it is dropped."""


def api_error(error: UnspoolError, subject: str | None = None) -> APIError:
    """The field at fault is the one that the message starts with, or else `subject`."""
    if isinstance(error, ContextOverflow):
        return APIError(str(error), subject, code="context_length_exceeded")
    if isinstance(error, InputError | SamplingError):
        named = re.match(r"(?:The )?([a-z_]+)", str(error))
        known = named and named[1] in (*request_options(), "messages", "tools")
        return APIError(str(error), named[1] if named and known else subject)
    return APIError(
        str(error), status=503 if isinstance(error, ModelClosed) else 500 if isinstance(error, BackendError) else 507
    )


class Service:
    def __init__(self, model: Model, presets: Mapping[str, Sampler], queue: int) -> None:
        self.model = model
        self.presets = presets
        self.created = int(time.time())
        self._capacity = model.info.max_sequences + queue
        self._in_hand = 0
        self._registry = registry = CollectorRegistry()
        self._replies = Counter("unspool_replies", "Replies, by how they ended.", ["finish_reason"], registry=registry)
        self._tokens = Counter("unspool_tokens", "Tokens of finished replies.", ["kind"], registry=registry)
        self._refused = Counter("unspool_refused_for_load", "Requests that got a 429.", registry=registry)
        self.first_token = Histogram("unspool_first_token_seconds", "Until a stream's first text.", registry=registry)
        self._state = Gauge("unspool_engine", "The pool's cells, and the replies in it.", ["what"], registry=registry)

    def metrics(self) -> bytes:
        for name, value in vars(self.model.stats()).items():
            self._state.labels(name).set(value)
        return generate_latest(self._registry)

    async def read(self, request: Request) -> dict[str, Any]:
        too_large = APIError(
            f"The body is over {limits.BODY_BYTES >> 20} MiB, which is the limit. Send less.", status=413
        )
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise too_large
        body, stream = bytearray(), request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), STALLED_SECONDS):
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise too_large
        except (TimeoutError, ClientDisconnect):
            raise APIError("The body did not arrive whole.", status=408) from None
        if len(body) < 2**16:
            return limits.parse_body(bytes(body))
        return await run_in_threadpool(limits.parse_body, bytes(body))

    @contextmanager
    def admitted(self, count: int) -> Iterator[list[Reply]]:
        """Room for `count` sequences. The replies that are put in the list are cancelled and counted at the end."""
        if self._in_hand and self._in_hand + count > self._capacity:
            self._refused.inc()
            raise APIError(
                f"The server has {self._in_hand} replies in hand. Try again shortly.", status=429, code="server_busy"
            )
        self._in_hand += count
        replies: list[Reply] = []
        try:
            yield replies
        finally:
            self._in_hand -= count
            for reply in replies:
                self._count(reply)
                reply.cancel()

    def _count(self, reply: Reply) -> None:
        if not reply.done or isinstance(reply.feed.result, BaseException):
            self._replies.labels("error" if reply.done else "cancelled").inc()
            return
        self._replies.labels(reply.finish_reason).inc()
        for name, value in vars(reply.usage).items():
            self._tokens.labels(name.removesuffix("_tokens")).inc(value)


Events = AsyncGenerator[dict[str, Any] | str, None]
Begin = Callable[[list[Reply]], Awaitable[Events | Awaitable[dict[str, Any]]]]


class Exchange(Response):
    """A response that holds replies. However it ends, they are cancelled and their room is given back.

    `begin` starts the replies, and returns either events to stream or the whole answer to wait for.
    """

    def __init__(self, service: Service, count: int, begin: Begin, *, subject: str, ignored: list[str]) -> None:
        super().__init__()
        self._service, self._count, self._begin, self._subject = service, count, begin, subject
        names = ", ".join(name for name in ignored if re.fullmatch(r"[\w.-]+", name, re.ASCII))[:2000]
        self._extra = {"x-unspool-ignored": names} if names else {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admitted(self._count) as replies:
                result = await self._begin(replies)
                tasks = [
                    asyncio.ensure_future(self._answer(result, scope, receive, send)),
                    asyncio.ensure_future(_left(receive)),
                ]
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                for task in done:
                    task.result()
        except (APIError, UnspoolError) as error:
            refusal = error if isinstance(error, APIError) else api_error(error, self._subject)
            await refusal.response()(scope, receive, send)

    async def _answer(
        self, result: Events | Awaitable[dict[str, Any]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not isinstance(result, AsyncGenerator):
            await Json(await result, headers=self._extra)(scope, receive, send)
            return
        headers = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._extra).items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})

        async def emit(event: dict[str, Any] | str) -> None:
            data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
            async with asyncio.timeout(STALLED_SECONDS):
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})
            await asyncio.sleep(0)  # a backlog of events must not keep other clients waiting

        with suppress(TimeoutError):
            try:
                async with aclosing(result) as events:
                    async for event in events:
                        await emit(event)
            except UnspoolError as error:
                await emit(api_error(error, self._subject).body())
            await send({"type": "http.response.body", "body": b""})


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
