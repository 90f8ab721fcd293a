"""OpenAI's API, but for the Responses API."""

import base64
from datetime import UTC, datetime
from typing import Any

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.server.generation import vectors
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.models.pool import ServedModel
from unspool.server.protocols.openai.bodies import ChatCompletion, Completion, Embeddings
from unspool.server.protocols.openai.encoders import ChatEncoder, TextEncoder
from unspool.server.protocols.openai.requests import chat_request, text_request

routes = Routes()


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
    request = text_request(exchange, body)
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
