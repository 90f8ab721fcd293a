"""OpenAI's Responses API."""

from dataclasses import replace
from typing import Any

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from unspool.server.generation.history import StoredResponse
from unspool.server.generation.requests import ChatRequest
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http import limits
from unspool.server.http.errors import APIError
from unspool.server.protocols.openai.requests import options_of
from unspool.server.protocols.openai_responses.bodies import Create
from unspool.server.protocols.openai_responses.events import Compaction, ResponseEvents
from unspool.server.protocols.openai_responses.items import SUMMARY_REQUEST, kind_of, messages_of, retained

_LOGPROBS = "message.output_text.logprobs"
_SUMMARY_TOKENS = range(32, 1025)
_SUMMARY_RATIO = 8  # characters that are left out, for each token of their summary

routes = Routes()


def _chat_request(exchange: Exchange, body: Create, items: list[Any]) -> ChatRequest:
    """`items` are the whole conversation."""
    options = options_of(exchange, body, body.own_options(), several=False)
    options["logprobs"] = body.top_logprobs or (0 if _LOGPROBS in (body.include or ()) else None)
    exchange.ignored += [f"tools.{one.type}" for one in body.all_tools() if one.type not in ("function", "custom")]
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages, tools = system + messages_of(items, exchange.ignored), [tool.function() for tool in body.callable_tools()]
    effort = body.reasoning.effort if body.reasoning else None
    return exchange.chat(body, messages, options, tools, effort, continuing=bool(body.continue_final_message))


def _create(exchange: Exchange, body: Create, items: list[Any]) -> Response:
    if items and kind_of(items[-1]) == "compaction_trigger":
        return _compact(exchange, body, items, "response")
    return exchange.reply(body, _chat_request(exchange, body, items), ResponseEvents(exchange, body, items))


def _compact(exchange: Exchange, body: Create, items: list[Any], object: str) -> Response:
    """The summary is asked for at the end of the same prompt, tools and all, which the KV cache holds."""
    asked = {"role": "user", "content": SUMMARY_REQUEST}
    request = _chat_request(exchange, body, [*items, asked])
    history = request.history[bool(body.instructions) :]
    if len(history) < 2:
        raise APIError("There is nothing to compact. Send the conversation as input.", "input")
    kept = retained(history[:-1])
    size = (limits.text_size(history) - limits.text_size(kept)) // _SUMMARY_RATIO
    length = min(max(size, _SUMMARY_TOKENS[0]), _SUMMARY_TOKENS[-1])
    own = {"max_tokens": length, "tool_choice": "none", "reasoning_budget": 0, "json_schema": None}
    request = replace(request, options={**request.options, **own}, continuing=False)
    return exchange.reply(body, request, Compaction(exchange, body, kept, object))


async def _stored(exchange: Exchange, id: str, param: str | None = None) -> StoredResponse:
    """`param` is the field that names it, unless the address does."""
    found = await exchange.service.history.get((exchange.account, id))
    if found is None:
        message = f"There is no response {id!r:.60}. Only recent ones are kept, in memory: send the whole input."
        raise APIError(message, param, 400 if param else 404, "previous_response_not_found" if param else "not_found")
    return found


async def _resolved(exchange: Exchange, item: Any) -> Any:
    """A reference to an item that is not kept stays one, and is skipped."""
    if kind_of(item) != "item_reference":
        return item
    response = "resp_" + str(item.get("id")).partition("_")[2].partition("_")[0]  # an item's id holds its response's
    stored = await exchange.service.history.get((exchange.account, response))
    return next((one for one in (stored.body["output"] if stored else ()) if one["id"] == item.get("id")), item)


async def _conversation(exchange: Exchange, body: Create) -> list[Any]:
    limits.at_most(len(given := body.items()), limits.MESSAGES, "input", "items")
    previous = body.previous_response_id
    earlier = (await _stored(exchange, previous, "previous_response_id")).items if previous else []
    return earlier + [await _resolved(exchange, item) for item in given]


@routes("POST", "/v1/responses", "/responses", takes_options=True)
async def create(exchange: Exchange, body: Create) -> Response:
    """Reply to a conversation of any length."""
    return await run_in_threadpool(_create, exchange, body, await _conversation(exchange, body))


@routes("POST", "/v1/responses/compact", "/responses/compact")
async def compact(exchange: Exchange, body: Create) -> Response:
    """Summarize a conversation. The `output` takes its place in the `input` of later requests."""
    body.stream = False
    return await run_in_threadpool(_compact, exchange, body, await _conversation(exchange, body), "response.compaction")


@routes("POST", "/v1/responses/input_tokens", "/responses/input_tokens")
async def input_tokens(exchange: Exchange, body: Create) -> Any:
    """Of the whole conversation, whether it fits the window or not."""
    request = await run_in_threadpool(_chat_request, exchange, body, await _conversation(exchange, body))
    return {"object": "response.input_tokens", "input_tokens": len(await exchange.ask(body.model, request.render))}


@routes("GET", "/v1/responses/{id}")
async def retrieve(exchange: Exchange, id: str) -> Any:
    return (await _stored(exchange, id)).body


@routes("DELETE", "/v1/responses/{id}")
async def delete(exchange: Exchange, id: str) -> Any:
    await _stored(exchange, id)
    await exchange.service.history.remove((exchange.account, id))
    return {"id": id, "object": "response", "deleted": True}
