"""Runs a request, and sends its events as a protocol's encoder writes them."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unspool.errors import UnspoolError
from unspool.frontend.events import Event
from unspool.frontend.reply import Reply
from unspool.server import limits
from unspool.server.errors import APIError, Json, api_error
from unspool.server.requests import GenerationRequest
from unspool.server.service import Admission, Service

Chunk = dict[str, Any] | str


class ResponseEncoder:
    """One protocol's translation of replies. Unless overridden, streams are server-sent events."""

    media_type = "text/event-stream"
    keep_alive = ": keep-alive\n\n"
    """Sent while there is nothing else to send, since proxies and clients give up on a silent stream."""

    def whole(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """The body of a response that is not streamed. The replies have ended."""
        raise NotImplementedError

    def first_chunks(self, replies: Sequence[Reply]) -> Iterable[Chunk]:
        return ()

    def chunks(self, reply: int, choice: int, event: Event) -> Iterable[Chunk]:
        """For one event of one choice of one of the replies."""
        raise NotImplementedError

    async def last_chunks(self, replies: Sequence[Reply]) -> Iterable[Chunk]:
        return ()

    def frame(self, chunk: Chunk) -> str:
        return f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk, separators=(',', ':'))}\n\n"

    def error(self, error: APIError) -> dict[str, Any]:
        return error.body()


class GenerationResponse(Response):
    """However it ends, its replies are cancelled and their room in the queue is given back."""

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        encoder: ResponseEncoder,
        *,
        stream: bool,
        ignored: Iterable[str] = (),
    ) -> None:
        """`ignored` are the fields that had no effect, to be named in a header."""
        super().__init__()
        self._service, self._request, self._encoder, self._stream = service, request, encoder, stream
        self._extra = _listing("x-unspool-ignored", ignored)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        width = max(request.options.get("beams", 1), self._service.num_choices(request.options))
        try:
            with self._service.admitted(request.num_prompts * width) as admission:
                answer = self._answer(admission, scope, receive, send)
                tasks = [asyncio.ensure_future(answer), asyncio.ensure_future(_disconnected(receive))]
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                for task in done:
                    task.result()
        except (APIError, UnspoolError) as raised:
            error = raised if isinstance(raised, APIError) else api_error(raised, request.subject)
            await error.response(self._encoder.error(error))(scope, receive, send)

    async def _answer(self, admission: Admission, scope: Scope, receive: Receive, send: Send) -> None:
        await self._request.prepare(self._service.model)
        replies = await run_in_threadpool(admission.start, self._request.start(self._service.model))
        if relaxed := dict.fromkeys(keyword for reply in replies for keyword in reply.output.relaxed):
            self._extra |= _listing("x-unspool-relaxed", relaxed)
        await (self._send_stream(replies, send) if self._stream else self._send(replies, scope, receive, send))

    async def _send(self, replies: list[Reply], scope: Scope, receive: Receive, send: Send) -> None:
        for reply in replies:
            await reply
        response = await run_in_threadpool(lambda: Json(self._encoder.whole(replies), headers=self._extra))
        await response(scope, receive, send)

    async def _send_stream(self, replies: list[Reply], send: Send) -> None:
        encoder = self._encoder
        headers = {"content-type": encoder.media_type, "cache-control": "no-store", "x-accel-buffering": "no"}
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._extra).items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})

        async def write(text: str) -> None:
            async with asyncio.timeout(limits.STALLED_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def emit(chunks: Iterable[Chunk]) -> None:
            if text := "".join(map(encoder.frame, chunks)):
                await write(text)
                await asyncio.sleep(0)  # a backlog of events must not keep other clients waiting

        started: float | None = time.monotonic()
        with suppress(TimeoutError):
            try:
                await emit(encoder.first_chunks(replies))
                async with aclosing(_merged(replies)) as events:
                    async for found in events:
                        if found is None:
                            await write(encoder.keep_alive)
                            continue
                        if started is not None:
                            self._service.first_token.observe(time.monotonic() - started)
                            started = None
                        await emit(encoder.chunks(*found))
                await emit(await encoder.last_chunks(replies))
            except UnspoolError as error:
                await emit([encoder.error(api_error(error, self._request.subject))])
            await send({"type": "http.response.body", "body": b""})


def _listing(header: str, names: Iterable[str]) -> dict[str, str]:
    listed = ", ".join(name for name in names if re.fullmatch(r"[\w.$-]+", name, re.ASCII))[:2000]
    return {header: listed} if listed else {}


async def _merged(replies: Sequence[Reply]) -> AsyncGenerator[tuple[int, int, Event] | None, None]:
    """The events of all replies as they come, each with its reply's index and its choice's. None after a silence."""
    queue: asyncio.Queue[tuple[int, int, Event] | Exception | None] = asyncio.Queue(len(replies))

    async def forward(index: int) -> None:
        try:
            async for choice, event in replies[index].output.all_events_async():
                await queue.put((index, choice, event))
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks, running = [asyncio.ensure_future(forward(index)) for index in range(len(replies))], len(replies)
    try:
        while running:
            try:
                async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                    found = await queue.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(found, Exception):
                raise found
            if found is None:
                running -= 1
            else:
                yield found
    finally:
        for task in tasks:
            task.cancel()


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
