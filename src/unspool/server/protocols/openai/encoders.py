"""Replies in OpenAI's shapes, whole or streamed."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from unspool.engine.jobs.branch import Choice
from unspool.frontend.output import Delta
from unspool.frontend.reply import Reply
from unspool.sampling.logprobs import TokenLogprob, TokenReport
from unspool.server.service import Events, Service

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


def _finish(choice: Choice) -> str:
    if choice.finish_reason in ("length", "cancelled"):
        return "length"
    return "tool_calls" if choice.tool_calls else "stop"


async def _merged(replies: Sequence[Reply]) -> AsyncGenerator[tuple[int, Delta | None], None]:
    """Each reply's deltas as they come, then None for its end."""
    queue: asyncio.Queue[tuple[int, Delta | Exception | None]] = asyncio.Queue(len(replies))

    async def pump(index: int) -> None:
        try:
            async for delta in replies[index].deltas():
                await queue.put((index, delta))
            await queue.put((index, None))
        except Exception as error:
            await queue.put((index, error))

    tasks, running = [asyncio.ensure_future(pump(index)) for index in range(len(replies))], len(replies)
    try:
        while running:
            index, delta = await queue.get()
            if isinstance(delta, Exception):
                raise delta
            running -= delta is None
            yield index, delta
    finally:
        for task in tasks:
            task.cancel()


class Shape:
    """`replies` are in the order of the choices, `each` for one prompt. A reply of beams holds several choices."""

    id_prefix = whole_object = chunk_object = ""

    def __init__(self, service: Service, model: str | None, replies: list[Reply], each: int) -> None:
        self._service, self._replies, self._each = service, replies, each
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model or service.model.name,
        }

    def choice(self, index: int, choice: Choice) -> dict[str, Any]:
        raise NotImplementedError

    def opening(self, index: int) -> dict[str, Any] | None:
        raise NotImplementedError

    def chunk(self, index: int, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError

    async def whole(self) -> dict[str, Any]:
        choices = [choice for reply in self._replies for choice in (await reply).choices]
        listed = [
            {"index": at, **self.choice(at, one), "finish_reason": _finish(one)} for at, one in enumerate(choices)
        ]
        return {**self._head, "object": self.whole_object, "choices": listed, "usage": self._usage()}

    async def stream(self, with_usage: bool) -> Events:
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if with_usage else {})}
        started: float | None = time.monotonic()

        def event(index: int, body: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
            return {**head, "choices": [{"index": index, **body, "finish_reason": finish}]}

        for index in range(len(self._replies)):
            if opening := self.opening(index):
                yield event(index, opening)
        async with aclosing(_merged(self._replies)) as deltas:
            async for index, delta in deltas:
                if started is not None:
                    self._service.first_token.observe(time.monotonic() - started)
                    started = None
                finish = None if delta else _finish(self._replies[index].choices[0])
                yield event(index, self.chunk(index, delta or Delta()), finish)
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def _usage(self) -> dict[str, Any]:
        usages = [reply.usage for reply in self._replies]
        firsts = usages[:: self._each]  # a prompt counts once, however many choices it has
        prompt, completion = sum(u.prompt_tokens for u in firsts), sum(u.completion_tokens for u in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
            "dropped_tokens": sum(usage.dropped_tokens for usage in firsts),
        }


class ChatShape(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def choice(self, index: int, choice: Choice) -> dict[str, Any]:
        message = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
        optional = {"reasoning_content": choice.reasoning, "tool_calls": choice.tool_calls}
        logprobs = None if choice.logprobs is None else self._logprobs(choice.logprobs)
        return {"message": message | {key: value for key, value in optional.items() if value}, "logprobs": logprobs}

    def opening(self, index: int) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, index: int, delta: Delta) -> dict[str, Any]:
        calls: dict[int, dict[str, Any]] = {}  # clients expect one entry for each call in a chunk
        for piece in delta.calls:
            call = calls.setdefault(piece.number, {"index": piece.number, "function": {"arguments": ""}})
            call["function"]["arguments"] += piece.arguments
            if piece.id is not None:
                call.update(id=piece.id, type="function", function={**call["function"], "name": piece.name})
        parts = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": list(calls.values())}
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        return {"delta": {key: value for key, value in parts.items() if value}, "logprobs": logprobs}

    def _logprobs(self, reports: list[TokenReport]) -> dict[str, Any]:
        piece = self._service.model.client.tokenizer.piece

        def entry(odds: TokenLogprob) -> dict[str, Any]:
            return {"token": odds.text, "logprob": max(odds.logprob, _IMPOSSIBLE), "bytes": list(piece(odds.token))}

        return {
            "content": [{**entry(one), "top_logprobs": list(map(entry, one.top))} for one in reports],
            "refusal": None,
        }


class TextShape(Shape):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, service: Service, model: str | None, replies: list[Reply], each: int, *, prompts: list[str], echo: bool
    ) -> None:
        """`prompts` has one entry for each choice."""
        super().__init__(service, model, replies, each)
        self._echoes = prompts if echo else [""] * len(prompts)
        self._offsets = list(map(len, prompts))

    def choice(self, index: int, choice: Choice) -> dict[str, Any]:
        logprobs = None if choice.logprobs is None else self._logprobs(index, choice.logprobs)
        return {"text": self._echoes[index] + choice.text, "logprobs": logprobs}

    def opening(self, index: int) -> dict[str, Any] | None:
        return {"text": self._echoes[index], "logprobs": None} if self._echoes[index] else None

    def chunk(self, index: int, delta: Delta) -> dict[str, Any]:
        return {"text": delta.text, "logprobs": self._logprobs(index, delta.logprobs) if delta.logprobs else None}

    def _logprobs(self, index: int, reports: list[TokenReport]) -> dict[str, Any]:
        offsets = []
        for report in reports:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(report.text)
        return {
            "tokens": [report.text for report in reports],
            "token_logprobs": [max(report.logprob, _IMPOSSIBLE) for report in reports],
            "top_logprobs": [
                {o.text: max(o.logprob, _IMPOSSIBLE) for o in (*report.top, report)} for report in reports
            ],
            "text_offset": offsets,
        }
