"""The application in front of the replicas: it guards, picks a replica, and relays the answer."""

import asyncio
import math
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from unspool.server.cluster.affinity import Affinity, marks_of
from unspool.server.generation.response import while_connected
from unspool.server.http import limits
from unspool.server.http.access import is_from_this_machine
from unspool.server.http.body import parsed, read_bytes
from unspool.server.http.errors import APIError, Json
from unspool.server.http.guards import add_guards
from unspool.server.http.request_log import record_of

_FORWARDED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")
_ACCEPT_SECONDS = 3.0  # Serve holds a call for a dead replica until it has replaced that
_AVOID_SECONDS = 30.0
_LOST = (RayError, RayServeException, TimeoutError)


@dataclass(eq=False)
class _Target:
    """A replica, with what the gateway knows of its load and its failures."""

    index: int
    handle: Any
    num_in_flight: int = 0
    num_taken: int = 0
    """Requests that were bound to no replica."""
    failed_at: float = -math.inf


def create_gateway(
    handles: Sequence[Any], keys: Mapping[str, str], hosts: Collection[str], origins: Collection[str]
) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)

    @app.get("/health")
    async def health() -> Response:
        return Json({"status": "ok"})

    app.router.default = _Relay(handles)
    add_guards(app, keys, hosts, origins)
    return app


class _Relay:
    """The ASGI application that hands a request to a replica, or to the next if that is lost."""

    def __init__(self, handles: Sequence[Any]) -> None:
        self._targets = [_Target(index, handle.options(stream=True)) for index, handle in enumerate(handles)]
        self._affinity = Affinity()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        body = await read_bytes(http)
        marks: list[Hashable] = ["page"] if scope["path"].startswith("/page/") else []
        if body and not marks:
            with suppress(APIError):  # the replica says what is wrong with it
                marks = await run_in_threadpool(marks_of, await parsed(body))
        await while_connected(receive, self._answer(scope, body, marks, self._in_order(http, marks), send))

    def _in_order(self, http: Request, marks: Sequence[Hashable]) -> list[_Target]:
        """The one that knows the conversation, then the least busy; but last of all those that failed lately."""
        if http.scope["path"] == "/metrics":
            named = [one for one in self._targets if str(one.index) == http.query_params.get("replica", "0")]
            if not named:
                raise APIError(f"replica must be a number from 0 to {len(self._targets) - 1}.", "replica", 404)
            return named
        known, recently = self._affinity.find(http.scope["account"], marks), time.monotonic() - _AVOID_SECONDS
        ordered = sorted(
            self._targets,
            key=lambda one: (one.failed_at > recently, one.index != known, one.num_in_flight, one.num_taken),
        )
        ordered[0].num_taken += bool(marks) and ordered[0].index != known
        return ordered

    async def _answer(
        self, scope: Scope, body: bytes, marks: Sequence[Hashable], targets: Sequence[_Target], send: Send
    ) -> None:
        record = record_of(scope)
        for target in targets:
            for mark in [*marks[:1], *[f"resp_{record.id}"] * (scope["path"] == "/v1/responses")]:
                self._affinity.note(scope["account"], mark, target.index)
            target.num_in_flight += 1
            try:
                return await self._relay(target, scope, body, send)
            except _LOST:
                target.failed_at, record.error = time.monotonic(), "replica_lost" if record.status else None
                if record.status:  # the response has begun, and can only be broken off
                    return None
            finally:
                target.num_in_flight -= 1
        raise APIError("No replica answers. Try again shortly.", status=503, code="no_replica")

    async def _relay(self, target: _Target, scope: Scope, body: bytes, send: Send) -> None:
        record = record_of(scope)
        headers = [(name, value) for name, value in scope["headers"] if name != b"origin"]
        if not is_from_this_machine(Request(scope)):  # a replica sees neither the peer nor the origin
            headers.append((b"via", b"1.1 unspool"))
        forwarded = {key: scope[key] for key in _FORWARDED} | {"headers": headers, "request_id": record.id}
        call, last = target.handle.answer.remote(forwarded, body), None
        try:
            await asyncio.wait_for(anext(call), _ACCEPT_SECONDS)
            async for messages in call:
                for message in messages:
                    if message["type"] == "log":
                        record.relayed = message["line"] | {"replica": target.index}
                    elif message["type"] == "http.response.start":
                        named = (b"x-unspool-replica", b"%d" % target.index)
                        await send(message | {"headers": [*message["headers"], named]})
                    elif not message.get("more_body"):
                        last = message  # it ends this task, so it waits for the log's line
                    elif not await _sent(send, message):
                        return
            if last is not None:
                await _sent(send, last)
        finally:
            call.cancel()


async def _sent(send: Send, message: Any) -> bool:
    """False if the client has stopped reading."""
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.STALLED_SECONDS):
            await send(message)
            return True
    return False
