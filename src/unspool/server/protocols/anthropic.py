"""Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

from unspool.chat.history.parts import PartReader
from unspool.frontend.reply.events import Event
from unspool.server.generation import fields
from unspool.server.generation.blocks import Block, Blocks
from unspool.server.generation.encoder import Chunk, ResponseEncoder, ending, is_cut_short, left_out, timings
from unspool.server.generation.requests import ChatRequest
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http.body import Body
from unspool.server.http.errors import APIError
from unspool.tools.definitions import function_of

_HARMLESS = {"metadata", "service_tier", "cache_control"}
_CHANGING_HEADER = "x-anthropic-billing-header"  # one client's first system block, which would spoil the prefix cache
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
PATHS = r"/v1/messages(/.*)?"

_ERROR_KINDS = {404: "not_found_error", 413: "request_too_large"}

routes = Routes()


class Tool(Body):
    """A tool that the model may call."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: StrictBool | None = None

    @property
    def is_clients_own(self) -> bool:
        """The others are defined by Anthropic, and come without a schema."""
        return self.type in (None, "custom", "function")


class ToolChoice(Body):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: StrictBool | None = None


class Thinking(Body):
    """Whether the model reasons first, and for how long."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: StrictInt | None = None


class OutputFormat(Body):
    """The JSON schema that the reply must fit."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """The reasoning effort, and the shape of the reply."""

    effort: str | None = None
    format: OutputFormat | None = None


class Messages(fields.Chatting):
    """A request for the next message of a history."""

    messages: fields.History
    system: str | list[Any] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = Field(None, description="Default: disabled.")
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None


def _chat_request(exchange: Exchange, body: Messages) -> ChatRequest:
    extra = {field: value for field, value in (body.model_extra or {}).items() if field not in _HARMLESS}
    options = exchange.options(body, extra | _own_options(body))
    tools = [function_of(dict(one), at) for at, one in enumerate(body.tools or ()) if one.is_clients_own]
    exchange.ignored += [f"tools.{one.type}" for one in body.tools or () if not one.is_clients_own]
    thinks = body.thinking is not None and body.thinking.type != "disabled"
    effort = thinks and ((body.output_config and body.output_config.effort) or True)
    messages = [*_system(body.system), *body.messages]  # the library reads its blocks
    return exchange.chat(body, messages, options, tools, effort, continuing=None)


def _own_options(body: Messages) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if choice := body.tool_choice:
        if choice.type == "tool" and not choice.name:
            raise APIError("tool_choice of type tool needs the tool's name.", "tool_choice")
        own["tool_choice"] = {"any": "required", "tool": choice.name}.get(choice.type, choice.type)
        own["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if form := (body.output_config and body.output_config.format) or body.output_format:
        own["json_schema"] = form.json_schema or fields.ANY_OBJECT
    if body.thinking and body.thinking.budget_tokens is not None:
        own["reasoning_budget"] = body.thinking.budget_tokens
    return own


def _system(given: str | list[Any] | None) -> list[dict[str, Any]]:
    texts = [part for part in PartReader("system").parts(given) if isinstance(part, str)]
    text = "\n\n".join(one for one in texts if one and not one.startswith(_CHANGING_HEADER))
    return [{"role": "system", "content": text}] if text else []


class MessageEncoder(ResponseEncoder):
    """Writes a reply as a message of content blocks, or as the events that build one."""

    has_event_names = True

    def __init__(self) -> None:
        self._blocks, self._has_started = Blocks(), False

    def whole(self) -> dict[str, Any]:
        content = [_content(block, block.text) for block in Blocks.of(self.replies[0].choices[0])]
        return self._head() | {"content": content, **self._stop(), **self._figures()}

    def first_chunks(self) -> Iterable[Chunk]:
        output, self._has_started = self.replies[0].output, True
        usage = {"input_tokens": output.prompt_tokens, "output_tokens": 0, "dropped_tokens": output.dropped_at_start}
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head() | empty}]

    def chunks(self, reply: int, choice: int, event: Event) -> Iterator[Chunk]:
        for step, block in self._blocks.push(event):
            head = {"type": f"content_block_{step}", "index": block.index}
            if step == "delta":
                kind, key = _DELTAS[block.kind]
                yield head | {"delta": {"type": kind, key: block.last_piece}}
            else:
                yield head | {"content_block": _content(block, "")} if step == "start" else head

    async def last_chunks(self) -> Iterable[Chunk]:
        return [{"type": "message_delta", "delta": self._stop(), **self._figures()}, {"type": "message_stop"}]

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def empty_chunks(self, reply: int = 0) -> list[dict[str, Any]]:
        """Anthropic's clients drop pings. A message may have any number of deltas, of which the last holds."""
        nothing = {"delta": {"stop_reason": None, "stop_sequence": None}, "usage": {"output_tokens": 0}}
        return [{"type": "message_delta", **nothing}] if self._has_started else []

    def _head(self) -> dict[str, Any]:
        return {"id": f"msg_{self.record.id}", "type": "message", "role": "assistant", "model": self.name}

    def _stop(self) -> dict[str, Any]:
        choice = ending(self.replies[0])
        if is_cut_short(choice.finish_reason):
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if choice.stop_string and not choice.tool_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
        return {"stop_reason": "tool_use" if choice.tool_calls else "end_turn", "stop_sequence": None}

    def _figures(self) -> dict[str, Any]:
        usage = self.replies[0].usage
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
        return {"usage": counts | left_out(self.replies), "timings": timings(self.replies[0])}


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": json.loads(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def error_body(error: APIError) -> dict[str, Any]:
    kind = _ERROR_KINDS.get(error.status, error.kind if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


@routes("POST", "/v1/messages", takes_options=True)
def messages(exchange: Exchange, body: Messages) -> Response:
    """Reply to a history of any length. A last message of the assistant's goes on."""
    return exchange.reply(body, _chat_request(exchange, body), MessageEncoder())


@routes("POST", "/v1/messages/count_tokens")
async def count_tokens(exchange: Exchange, body: Messages) -> Any:
    """Of the whole history, whether it fits the window or not."""
    request = await run_in_threadpool(_chat_request, exchange, body)
    return {"input_tokens": len(await exchange.ask(body.model, request.render))}
