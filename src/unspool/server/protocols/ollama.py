"""Ollama's API, but for the routes in `ollama_models.py`."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import Response
from pydantic import Field, StrictBool, StrictFloat, StrictInt
from starlette.concurrency import run_in_threadpool

import unspool
from unspool.frontend.reply.events import Event, ReasoningDelta, TextDelta
from unspool.sampling.logprobs import TokenReport
from unspool.server.generation import fields, vectors
from unspool.server.generation.encoder import Chunk, ResponseEncoder, compact, is_cut_short, left_out, timings
from unspool.server.generation.requests import ChatRequest, GenerationRequest, TextRequest
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http import limits
from unspool.server.http.body import parse_json
from unspool.server.http.errors import APIError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = rf"({_NUMBER})({'|'.join(_UNITS)})"
_FILL_CONTEXT = -2
_API_VERSION = "0.12.11"  # of Ollama, whose API these routes follow. Clients turn features on by it.
PATHS = r"/api/.*"

routes = Routes()


class Leasing(fields.ForModel):
    """A request that may say how long its model stays loaded."""

    keep_alive: StrictFloat | str | None = Field(
        None, description='How long the model then stays loaded: seconds, or text such as "5m". Negative is for ever.'
    )

    def seconds(self) -> float | None:
        given = self.keep_alive
        if isinstance(given, str):
            if len(given) < 64 and re.fullmatch(rf"[+-]?({_NUMBER}|(?:{_TERM})+)", given := given.strip()):
                terms = re.findall(_TERM, given) or [(given.lstrip("+-"), "s")]
                given = sum(float(n) * _UNITS[unit] for n, unit in terms) * (-1 if given[0] == "-" else 1)
            elif given:
                raise APIError('keep_alive must be seconds, or a duration such as "10m" or "1h30m".', "keep_alive")
            else:
                return None
        return given if given is None or given >= 0 else math.inf


class Generating(Leasing, fields.Chatting):
    """The fields that /api/chat and /api/generate share."""

    stream: StrictBool | None = Field(None, description="Default: true.")
    options: dict[str, Any] | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: StrictBool | str | None = None
    logprobs: StrictBool | None = None
    top_logprobs: fields.Alternatives | None = None
    truncate: StrictBool | None = Field(None, description="If false, a prompt that does not fit is an error.")

    @property
    def is_streamed(self) -> bool:
        return self.stream is not False


class Chat(Generating):
    """A history to reply to. Without one, the model is only loaded or unloaded."""

    messages: list[Any] | None = Field(
        None, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    tools: list[dict[str, Any]] | None = None


class Generate(Generating):
    """A prompt to reply to, or to continue."""

    prompt: str | None = Field(None, examples=["Hello"])
    suffix: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: StrictBool | None = None
    context: list[StrictInt] | None = Field(None, description="As an earlier reply gave it.")

    @property
    def is_raw(self) -> bool:
        return bool(self.raw or self.suffix or (self.model_extra or {}).get("template") == "{{ .Prompt }}")


class Embed(Leasing):
    """Texts to turn into vectors."""

    input: str | list[str] | None = Field(None, examples=["Hello"])
    dimensions: StrictInt | None = Field(None, ge=0)


class Embeddings(Leasing):
    """One text to turn into a vector."""

    prompt: str | None = Field(None, examples=["Hello"])


def _chat_request(exchange: Exchange, body: Chat) -> ChatRequest:
    options, messages = _options(exchange, body), list(map(_with_image_urls, body.messages or ()))
    return exchange.chat(body, messages, options, body.tools, body.think, continuing=None)


def _with_image_urls(message: Any) -> Any:
    """Ollama's images are bare base64, and a message may have no content."""
    if not isinstance(message, dict):
        return message
    images = message["images"] if isinstance(message.get("images"), list) else ()
    urls = [one if str(one).startswith("data:") else f"data:;base64,{one}" for one in images]
    return message | {"content": message.get("content") or "", "images": urls}


def _generate_request(exchange: Exchange, body: Generate) -> GenerationRequest:
    options = _options(exchange, body)
    if body.is_raw:
        exchange.ignored += [field for field in ("system", "images", "context") if getattr(body, field)]
        return TextRequest([body.prompt or ""], options | ({"suffix": body.suffix} if body.suffix else {}))
    system = [{"role": "system", "content": body.system}] if body.system else []
    asked = _with_image_urls({"role": "user", "content": body.prompt, "images": body.images})
    earlier = [one for one in _from_context(body.context) if not system or one.get("role") != "system"]
    return exchange.chat(body, [*system, *earlier, asked], options, None, body.think, continuing=False)


def _as_context(messages: list[dict[str, Any]]) -> list[int]:
    """The bytes of the messages, and not token ids as in Ollama, so that a long one is fitted by whole turns."""
    texts = [{"role": one["role"], "content": one["content"]} for one in messages]
    return list(json.dumps({"m": texts}, ensure_ascii=False).encode(errors="replace"))


def _from_context(context: list[int] | None) -> list[dict[str, Any]]:
    if not context:
        return []
    with suppress(ValueError, APIError, KeyError, TypeError):
        return [{"role": one["role"], "content": one["content"]} for one in parse_json(bytes(context))["m"]]
    raise APIError("context did not come from this server. Leave it out, or use /api/chat.", "context")


def _options(exchange: Exchange, body: Generating) -> dict[str, Any]:
    given = (body.model_extra or {}) | (body.options or {})
    if given.get("num_predict") == _FILL_CONTEXT:
        given |= {"num_predict": -1, "overflow": "stop"}
    if body.truncate is False:
        given["overflow"] = "error"
    if body.format:
        given["json_schema"] = fields.ANY_OBJECT if body.format == "json" else body.format
    return exchange.options(body, given) | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _durations(arrived: float, loaded: float) -> dict[str, int]:
    """In nanoseconds."""
    moments = {"total_duration": time.perf_counter(), "load_duration": loaded}
    return {name: int((moment - arrived) * 1e9) for name, moment in moments.items()}


class ChatEncoder(ResponseEncoder):
    """Writes a reply as one message, or as a line of JSON for each piece."""

    media_type = "application/x-ndjson"

    def whole(self) -> dict[str, Any]:
        choice = self.replies[0].choices[0]
        return self.line(choice.text, choice.reasoning, choice.logprobs or (), self._calls()) | self._ending()

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        if isinstance(event, TextDelta):
            yield self.line(event.text, reports=event.logprobs)
        elif isinstance(event, ReasoningDelta):
            yield self.line(thinking=event.text)

    async def last_chunks(self) -> Iterable[Chunk]:
        """Calls come whole, since their arguments are objects."""
        calls = [self.line(calls=calls)] if (calls := self._calls()) else []
        return [*calls, self.line() | await run_in_threadpool(self._ending)]

    def keep_alive(self) -> str:
        return self.frame(self.line())

    def empty_chunks(self, reply: int = 0) -> list[dict[str, Any]]:
        return [self.line()]

    def frame(self, chunk: Chunk) -> str:
        return compact(chunk) + "\n"

    def line(
        self,
        text: str = "",
        thinking: str | None = None,
        reports: Sequence[TokenReport] = (),
        calls: Sequence[Any] = (),
    ) -> dict[str, Any]:
        optional = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        line = {"model": self.name, "created_at": timestamp(time.time()), **self._said(text, optional), "done": False}
        return line | {"logprobs": self.logprobs(reports)} if reports else line

    def _said(self, text: str, optional: dict[str, Any]) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, **optional}}

    def _calls(self) -> list[dict[str, Any]]:
        found = [(call["id"], call["function"]) for call in self.replies[0].tool_calls]
        return [
            {"id": id, "function": {"index": at, "name": one["name"], "arguments": json.loads(one["arguments"])}}
            for at, (id, one) in enumerate(found)
        ]

    def _ending(self) -> dict[str, Any]:
        reply = self.replies[0]
        taken = timings(reply)
        return {
            "done": True,
            "done_reason": "length" if is_cut_short(reply.finish_reason) else "stop",
            **_durations(self.record.arrived, reply.output.created),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": max(1, int(taken["prompt_ms"] * 1e6)),  # clients divide by these
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(1, int(taken["predicted_ms"] * 1e6)),
            "cached_tokens": reply.usage.cached_tokens,
            **left_out(self.replies),
        }


class GenerateEncoder(ChatEncoder):
    """Writes a reply as plain text, with the `context` that a later request can go on from."""

    def __init__(self, messages: list[dict[str, Any]] | None = None) -> None:
        """`messages` are those that the prompt became, unless it was raw."""
        self._messages = messages

    def _said(self, text: str, optional: dict[str, Any]) -> dict[str, Any]:
        return {"response": text, **optional}

    def _ending(self) -> dict[str, Any]:
        if self._messages is None:
            return super()._ending()
        said = {"role": "assistant", "content": self.replies[0].text}
        return super()._ending() | {"context": _as_context([*self._messages, said])}


def error_body(error: APIError) -> dict[str, Any]:
    return {"error": str(error)}


def one_line(body: dict[str, Any]) -> Response:
    """Serves a client that reads a stream as well as one that does not."""
    return Response(compact(body) + "\n", media_type="application/json")


async def _load_or_unload(exchange: Exchange, body: Generating, encoder: ChatEncoder) -> Response:
    """What a request with nothing to answer does."""
    seconds, encoder.record = body.seconds(), exchange.record
    served = await exchange.catalog.find(body.model, None, or_only_model=seconds != 0)
    exchange.record.model = served.name
    if seconds == 0:
        exchange.catalog.pool.expire(served)
    else:
        async with exchange.catalog.pool.leased(served, seconds):
            pass
    return one_line(encoder.line() | {"done": True, "done_reason": "unload" if seconds == 0 else "load"})


@routes("POST", "/api/chat")
async def chat(exchange: Exchange, body: Chat) -> Response:
    """Reply to a history of any length. A last message of the assistant's goes on."""
    if not body.messages:
        return await _load_or_unload(exchange, body, ChatEncoder())
    return exchange.reply(body, await run_in_threadpool(_chat_request, exchange, body), ChatEncoder())


@routes("POST", "/api/generate")
async def generate(exchange: Exchange, body: Generate) -> Response:
    """Reply to a prompt. With `raw` or `suffix`, continue it."""
    if not (body.prompt or body.images or body.suffix):
        return await _load_or_unload(exchange, body, GenerateEncoder())
    request = await run_in_threadpool(_generate_request, exchange, body)
    encoder = GenerateEncoder(request.messages if isinstance(request, ChatRequest) else None)
    return exchange.reply(body, request, encoder)


@routes("POST", "/api/embed")
async def embed(exchange: Exchange, body: Embed) -> Response:
    """A vector of unit length for each text, of any length."""
    rows, loaded = await vectors.embed(exchange, body, body.input or [], body.dimensions or None)
    record = exchange.record
    figures = {"model": record.model, **_durations(record.arrived, loaded), "prompt_eval_count": record.num_encoded}
    return await run_in_threadpool(lambda: exchange.json(figures | {"embeddings": vectors.as_lists(rows)}))


@routes("POST", "/api/embeddings")
async def embeddings(exchange: Exchange, body: Embeddings) -> Any:
    rows, _ = await vectors.embed(exchange, body, body.prompt or [])
    return {"embedding": vectors.as_lists(rows)[0] if body.prompt else []}


@routes("GET", "/api/version")
async def version(exchange: Exchange) -> Any:
    return {"version": _API_VERSION, "unspool": unspool.__version__}
