"""The routes behind the web page. Unlike OpenAI's, they keep conversations: in the store that the terminal uses."""

import dataclasses
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from unspool.chat.storage.store import Store
from unspool.server import fields
from unspool.server.accounts import account_of
from unspool.server.body import read_body
from unspool.server.errors import Json
from unspool.server.response import GenerationResponse
from unspool.server.service import Service
from unspool.server.web.controls import controls
from unspool.server.web.conversations import OpenConversations, TurnBody, describe
from unspool.server.web.turns import PageTurn

_ALTERNATIVES = 8


def router(service: Service, stores: Mapping[str, Store]) -> APIRouter:
    routes = APIRouter(prefix="/page", include_in_schema=False)
    by_account = {account: OpenConversations(service, store, account) for account, store in stores.items()}

    def conversations(request: Request) -> OpenConversations:
        return by_account[account_of(request)]

    @routes.get("/setup")
    async def setup(request: Request) -> Response:
        presets = {
            name: {k: v for k, v in s.options().items() if isinstance(v, int | float)}
            for name, s in service.presets.items()
        }
        async with service.using(request.scope, None, count=0) as (model, _):
            sizes = {"model": model.name, "context": model.context}
            return Json(sizes | {"controls": controls(model), "presets": presets})

    @routes.get("/chats")
    def chats(request: Request) -> Response:
        return Json([dataclasses.asdict(summary) for summary in conversations(request).store.summaries()])

    @routes.get("/chats/{id}")
    async def chat(request: Request, id: int) -> Response:
        async with service.using(request.scope, None, count=0) as (model, _):
            conversation = await run_in_threadpool(conversations(request).get, model, id)
            await run_in_threadpool(conversation.fit)
            return Json(await run_in_threadpool(describe, conversation))

    @routes.delete("/chats/{id}")
    def remove(request: Request, id: int) -> Response:
        conversations(request).remove(id)
        return Json({})

    @routes.post("/prepare")
    async def prepare(request: Request) -> Response:
        turn = await read_body(request, TurnBody)
        async with service.using(request.scope, None, count=0) as (model, _):
            await run_in_threadpool(lambda: conversations(request).for_turn(model, turn).prepare(turn.text))
        return Json({})

    @routes.post("/turn")
    async def take_turn(request: Request) -> Response:
        turn = await read_body(request, TurnBody)
        options, ignored = fields.options_of(turn.options, service.presets, turn.preset, account_of(request))
        options["logprobs"] = _ALTERNATIVES if turn.odds else None

        page_turn = PageTurn(conversations(request), turn, options)
        return GenerationResponse(service, None, page_turn, page_turn, stream=True, ignored=ignored)

    return routes
