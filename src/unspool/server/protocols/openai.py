"""OpenAI's API, but for the Responses API."""

import base64
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

from fastapi import Response
from pydantic import Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.engine.jobs.branch import Choice, FinishReason
from unspool.events import Event, Finish, ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart, Usage
from unspool.sampling.logprobs import TokenReport
from unspool.server.generation import fields, vectors
from unspool.server.generation.encoder import IMPOSSIBLE, Chunk, ResponseEncoder, is_cut_short, left_out, timings
from unspool.server.generation.requests import ChatRequest, TextRequest
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.generation.vectors import Side
from unspool.server.http import limits
from unspool.server.http.body import Body
from unspool.server.http.errors import APIError
from unspool.server.models.pool import ServedModel

# OpenAI's fields that ask for what is not here, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (), "modalities": (["text"],), "functions": ([],), "function_call": ("none", "auto"),
    "web_search_options": (), "moderation": (), "background": (False,), "conversation": (),
}  # fmt: skip
_HARMLESS = {
    "user", "metadata", "service_tier", "safety_identifier", "prediction", "prompt_cache_options",
    "prompt_cache_retention", "store",
}  # fmt: skip
_DEFAULT_COMPLETION_TOKENS = 16
_STRUCTURED = {"json": "json_schema", "choice": "choices", "regex": "regex", "grammar": "grammar"}

routes = Routes()


class StreamOptions(Body):
    """Whether a stream ends with the usage."""

    include_usage: StrictBool | None = None


class Generating(fields.Generating):
    """The fields that chat and text completions share."""

    stream_options: StreamOptions | None = None
    structured_outputs: dict[str, Any] | None = Field(
        None, description="As in vLLM: one of json, json_object, choice, regex and grammar."
    )
    response_format: fields.ResponseFormat | None = None


class Completion(Generating, fields.Completing):
    """One or more prompts to continue."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] | None = None
    logprobs: StrictInt | StrictBool | None = Field(None, description="How many alternatives to report.")
    echo: StrictBool | None = None


class ChatCompletion(Generating, fields.Chatting):
    """A history to reply to."""

    messages: fields.History
    logprobs: StrictBool | None = None
    top_logprobs: fields.Alternatives | None = None
    continue_final_message: StrictBool | None = Field(None, description="The last assistant message goes on.")
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, description='For the template; "none" turns thinking off.')


class Embeddings(fields.ForModel):
    """Texts to turn into vectors."""

    input: str | list[str] | list[StrictInt] | list[list[StrictInt]] = Field(examples=["Hello"])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = Field(None, ge=1)
    input_type: Side = Field(None, description="Adds the prefix that a model for search expects.")
    user: str | None = None

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else [one for one in self.input if isinstance(one, str)]
        if not texts:
            raise APIError(
                "input must be text, or a list of texts. Token ids would be another model's: "
                "in LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        return texts


def chat_request(exchange: Exchange, body: ChatCompletion) -> ChatRequest:
    options, continuing = _options(exchange, body, tool_choice=_tool_choice(body)), bool(body.continue_final_message)
    if (body.model_extra or {}).get("add_generation_prompt") is (not continuing):  # vLLM's: it asks for what happens
        exchange.ignored.remove("add_generation_prompt")
    options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    tools = _tools(exchange, body)
    return exchange.chat(body, body.messages, options, tools, body.reasoning_effort, continuing=continuing)


def _options(exchange: Exchange, body: Generating, **own: Any) -> dict[str, Any]:
    return options_of(exchange, body, _output_fields(body) | own, several=True)


def options_of(exchange: Exchange, body: fields.Generating, own: dict[str, Any], *, several: bool) -> dict[str, Any]:
    """From the body's other fields, and `own`. An unsupported field is refused only if it asks for something."""
    extra = body.model_extra or {}
    for field, value in extra.items():
        if field in _UNSUPPORTED and value not in (None, *_UNSUPPORTED[field]):
            raise APIError(f"{field} is not supported here. Leave it out.", field, code="unsupported_parameter")
    given = {field: value for field, value in extra.items() if field not in _UNSUPPORTED and field not in _HARMLESS}
    options, defaults = exchange.options(body, given | own, several=several), exchange.catalog.defaults_for(body.model)
    # OpenAI's penalties count the reply alone. A preset or the server's flags may have chosen otherwise.
    is_chosen = "preset" in options or "preset" in defaults
    is_ours = not is_chosen or options.keys() & {"presence_penalty", "frequency_penalty"}
    return {"penalize_prompt": False} | options if is_ours and "penalize_prompt" not in defaults else options


def _output_fields(body: Generating) -> dict[str, Any]:
    """`structured_outputs` and `response_format`, as options to check."""
    asked = {key: value for key, value in (body.structured_outputs or {}).items() if value not in (None, False)}
    given = {"json_schema": fields.ANY_OBJECT} if asked.pop("json_object", False) else {}
    given |= {_STRUCTURED.get(key, f"structured_outputs.{key}"): value for key, value in asked.items()}
    return given | (body.response_format.options(body.model_extra or {}) if body.response_format else {})


def _name_of(tool: Any) -> Any:
    function = tool.get("function") or tool.get("custom") or tool if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def _tools(exchange: Exchange, body: ChatCompletion) -> list[dict[str, Any]]:
    """Those that the client runs, and that `tool_choice` allows."""
    hosted = [
        one for one in body.tools or () if one.get("type") not in (None, "function", "custom") and not _name_of(one)
    ]
    exchange.ignored += [f"tools.{one['type']}" for one in hosted]
    tools = [one for one in body.tools or () if one not in hosted]
    allowed = body.tool_choice.get("allowed_tools") if isinstance(body.tool_choice, dict) else None
    if not isinstance(allowed, dict):
        return tools
    names = list(map(_name_of, allowed["tools"])) if isinstance(allowed.get("tools"), list) else []
    tools = [tool for tool in tools if _name_of(tool) in names]
    if not tools:
        raise APIError("tool_choice allows none of the tools. List some in allowed_tools.tools.", "tool_choice")
    return tools


def _tool_choice(body: ChatCompletion) -> Any:
    choice = body.tool_choice
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict):
        choice = _name_of(choice)
        if not choice:
            raise APIError('tool_choice must be auto, none, required, or {"function": {"name": ...}}.', "tool_choice")
    return choice


def _finish_reason(reason: FinishReason, *, called: bool) -> str:
    return "length" if is_cut_short(reason) else "tool_calls" if called else "stop"


class _Encoder(ResponseEncoder, ABC):
    """What chat and text completions share: the envelope around each choice, and the usage."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Generating) -> None:
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._called: set[int] = set()

    @cached_property
    def _head(self) -> dict[str, Any]:
        return {"id": self.id_prefix + self.record.id, "created": int(time.time())}

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _opening(self, index: int) -> dict[str, Any] | None: ...

    @abstractmethod
    def _delta(self, index: int, event: Event) -> dict[str, Any]: ...

    def whole(self) -> dict[str, Any]:
        choices = [
            {
                "index": at,
                **self._choice(at, one),
                "finish_reason": _finish_reason(one.finish_reason, called=bool(one.tool_calls)),
            }
            for number, reply in enumerate(self.replies)
            for at, one in enumerate(reply.choices, number * self.choices_each)
        ]
        figures = {"usage": self._usage(), "timings": timings(self.replies[0])}
        return {**self._head, "model": self.name, "object": self.whole_object, "choices": choices, **figures}

    def first_chunks(self) -> Iterator[Chunk]:
        for index in range(len(self.replies) * self.choices_each):
            if opening := self._opening(index):
                yield self._chunk({"index": index, **opening, "finish_reason": None})

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        index = reply * self.choices_each + choice
        if isinstance(event, ToolCallStart):
            self._called.add(index)
        if not isinstance(event, Usage):
            reason = _finish_reason(event.reason, called=index in self._called) if isinstance(event, Finish) else None
            chunk = self._chunk({"index": index, **self._delta(index, event), "finish_reason": reason})
            own = self.replies[reply]
            yield chunk | {"timings": timings(own), **left_out([own])} if reason else chunk

    def empty_chunks(self, reply: int = 0) -> list[dict[str, Any]]:
        index = reply * self.choices_each
        return [self._chunk({"index": index, **self._delta(index, TextDelta("")), "finish_reason": None})]

    async def last_chunks(self) -> Iterable[Chunk]:
        return [self._chunk() | {"usage": self._usage()}, "[DONE]"] if self._with_usage else ["[DONE]"]

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": None} if self._with_usage else {}
        return {**self._head, "model": self.name, "object": self.chunk_object, **usage, "choices": choices}

    def _usage(self) -> dict[str, Any]:
        usages = [reply.usage for reply in self.replies]
        prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
            **left_out(self.replies),
        }


class ChatEncoder(_Encoder):
    """Writes each choice as a message, or as its deltas."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatCompletion) -> None:
        super().__init__(body)
        self._custom = {str(_name_of(tool)) for tool in body.tools or () if "custom" in tool}
        self._inputs: dict[tuple[int, int], str] = {}  # by choice and call, a custom tool's arguments so far

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if (name := call["function"]["name"]) not in self._custom:
            return call
        custom = {"name": name, "input": json.loads(call["function"]["arguments"]).get("input", "")}
        return {"id": call["id"], "type": "custom", "custom": custom}

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        message = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else ""), "refusal": None}
        optional = {"reasoning_content": choice.reasoning, "tool_calls": list(map(self._call, choice.tool_calls or ()))}
        logprobs = None if choice.logprobs is None else self._logprobs(choice.logprobs)
        return {"message": message | {key: value for key, value in optional.items() if value}, "logprobs": logprobs}

    def _opening(self, index: int) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _delta(self, index: int, event: Event) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        logprobs = None
        match event:
            case TextDelta(text, reports):
                delta, logprobs = {"content": text} if text else {}, self._logprobs(reports) if reports else None
            case ReasoningDelta(text):
                delta = {"reasoning_content": text}
            case ToolCallStart(call, id, name) if name in self._custom:
                self._inputs[index, call] = ""
                delta = {"tool_calls": [{"index": call, "id": id, "type": "custom", "custom": {"name": name}}]}
            case ToolCallArguments(call, text) if (index, call) in self._inputs:
                self._inputs[index, call] += text
                with suppress(ValueError):  # until they are whole
                    custom = {"input": json.loads(self._inputs[index, call]).get("input", "")}
                    delta = {"tool_calls": [{"index": call, "custom": custom}]}
            case ToolCallStart(call, id, name):
                function = {"name": name, "arguments": ""}
                delta = {"tool_calls": [{"index": call, "id": id, "type": "function", "function": function}]}
            case ToolCallArguments(call, text):
                delta = {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
        return {"delta": delta, "logprobs": logprobs}

    def _logprobs(self, reports: Sequence[TokenReport]) -> dict[str, Any]:
        return {"content": self.logprobs(reports), "refusal": None}


class TextEncoder(_Encoder):
    """Writes each choice as plain text, perhaps after its prompt."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Completion, request: TextRequest) -> None:
        super().__init__(body)
        self._request, self._scores, self._is_echoed = request, request.scores, bool(body.echo)

    @cached_property
    def _offsets(self) -> list[int]:
        return [len(self._request.text(at)) for at in range(len(self.replies)) for _ in range(self.choices_each)]

    def _echo(self, index: int) -> str:
        return self._request.text(index // self.choices_each) if self._is_echoed else ""

    def _choice(self, index: int, choice: Choice) -> dict[str, Any]:
        logprobs = None if choice.logprobs is None else self._logprobs(index, choice.logprobs)
        if logprobs and (echoed := self._prompt_logprobs(index)):
            logprobs = {key: echoed[key] + values for key, values in logprobs.items()}
        reply = self.replies[index // self.choices_each]
        return {"text": self._echo(index) + choice.text, "logprobs": logprobs, **left_out([reply])}

    def _opening(self, index: int) -> dict[str, Any] | None:
        logprobs = self._prompt_logprobs(index)
        return {"text": self._echo(index), "logprobs": logprobs} if self._echo(index) or logprobs else None

    def _prompt_logprobs(self, index: int) -> dict[str, Any] | None:
        if self._scores is None:
            return None
        tokens = self._scores[index // self.choices_each]
        logprobs = [None if one.logprob is None else max(one.logprob, IMPOSSIBLE) for one in tokens]
        return {
            "tokens": [one.text for one in tokens],
            "token_logprobs": logprobs,
            "top_logprobs": [
                None if logprob is None else one.top | {one.text: logprob}
                for one, logprob in zip(tokens, logprobs, strict=True)
            ],
            "text_offset": [one.offset for one in tokens],
        }

    def _delta(self, index: int, event: Event) -> dict[str, Any]:
        text, reports = (event.text, event.logprobs) if isinstance(event, TextDelta) else ("", ())
        return {"text": text, "logprobs": self._logprobs(index, reports) if reports else None}

    def _logprobs(self, index: int, reports: Sequence[TokenReport]) -> dict[str, Any]:
        offsets = []
        for report in reports:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(report.text)
        return {
            "tokens": [report.text for report in reports],
            "token_logprobs": [max(report.logprob, IMPOSSIBLE) for report in reports],
            "top_logprobs": [{o.text: max(o.logprob, IMPOSSIBLE) for o in (*report.top, report)} for report in reports],
            "text_offset": offsets,
        }


@routes("POST", "/v1/chat/completions", "/chat/completions", takes_options=True)
def chat_completions(exchange: Exchange, body: ChatCompletion) -> Response:
    """Reply to a history of any length."""
    return exchange.reply(body, chat_request(exchange, body), ChatEncoder(body))


@routes("POST", "/v1/chat/completions/input_tokens", "/chat/completions/input_tokens")
async def input_tokens(exchange: Exchange, body: ChatCompletion) -> Any:
    """Of the whole history, whether it fits the window or not."""
    request = await run_in_threadpool(chat_request, exchange, body)
    return {"object": "response.input_tokens", "input_tokens": len(await exchange.ask(body.model, request.render))}


@routes("POST", "/v1/completions", takes_options=True)
def completions(exchange: Exchange, body: Completion) -> Response:
    """Continue text or token ids."""
    options = _options(exchange, body)
    if body.prompt is None:
        raise APIError("prompt is missing. Give text, token ids, or a list of either.", "prompt")
    several = isinstance(body.prompt, list) and any(not isinstance(prompt, int) for prompt in body.prompt[:1])
    prompts: list[Any] = list(body.prompt) if several else [body.prompt]
    limits.at_most(body.logprobs or 0, limits.ALTERNATIVES, "logprobs", "alternatives")
    if "max_tokens" not in exchange.catalog.defaults_for(body.model):
        options.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    is_scored = body.echo and body.logprobs is not None and body.logprobs is not False
    request = TextRequest(prompts, options | {"logprobs": body.logprobs}, [] if is_scored else None, body.lines)
    return exchange.reply(body, request, TextEncoder(body, request))


@routes("POST", "/v1/embeddings")
async def embeddings(exchange: Exchange, body: Embeddings) -> Response:
    """A vector of unit length for each text, of any length."""
    rows, _ = await vectors.embed(exchange, body, body.texts(), body.dimensions, body.input_type)

    def answer() -> Response:
        packed = (base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows)
        written = packed if body.encoding_format == "base64" else vectors.as_lists(rows)
        data = [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(written)]
        return exchange.json(vectors.listing(exchange, data=data))

    return await run_in_threadpool(answer)


def _described(exchange: Exchange, served: ServedModel) -> dict[str, Any]:
    found = {"id": served.name, "object": "model", "created": exchange.service.created, "owned_by": "unspool"}
    if isinstance(model := served.shared.loaded, Model):
        found["context_length"] = model.context
    if "anthropic-version" in exchange.http.headers:  # its API has the same address
        created = datetime.fromtimestamp(exchange.service.created, UTC).isoformat()
        found |= {"type": "model", "display_name": served.name, "created_at": created, "lifecycle": "active"}
    return found


@routes("GET", "/v1/models", "/models")
async def models(exchange: Exchange) -> Any:
    data = [_described(exchange, served) for served in await exchange.catalog.listing()]
    return {"object": "list", "data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}


@routes("GET", "/v1/models/{name:path}")
async def one_model(exchange: Exchange, name: str) -> Any:
    return _described(exchange, await exchange.catalog.find(name, None, or_only_model=True))
