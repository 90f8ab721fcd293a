"""The routes behind the web page. Unlike OpenAI's, they keep conversations: in the store that the terminal uses."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.conversation import summary_so_far, transcript_of
from unspool.chat.room.room import Room
from unspool.chat.storage import browsing
from unspool.chat.turn import replay
from unspool.errors import InputError
from unspool.server.generation.service import Service
from unspool.server.http.body import read_body
from unspool.server.http.errors import APIError, Json
from unspool.server.web import actions, settings, transfer
from unspool.server.web.bodies import NEW, AnswerBody, ChangeBody, ImportBody, TitleBody, TurnBody, Upload
from unspool.server.web.conversations import OpenConversations
from unspool.server.web.offer import Offer
from unspool.server.web.owners import ChatStores
from unspool.server.web.rendering import views
from unspool.server.web.turns import RunningTurn, TurnResponse

T = TypeVar("T")

_ALTERNATIVES = 8
_REACH = 20_000  # characters of a document on each side of a passage
_USUAL_PART, _LARGEST_PART = 50, 1000  # messages, or chats
_OWNERS_AT_ONCE = 256


def router(service: Service, stores: ChatStores, offer: Offer) -> APIRouter:
    """Guests get nothing of the `offer`, since anyone who reaches the server is one."""
    owners: OrderedDict[str, OpenConversations] = OrderedDict()
    turns: set[RunningTurn] = set()

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        yield
        for turn in turns:  # those that no client follows
            turn.stop()
        await asyncio.gather(*(turn.task for turn in turns), return_exceptions=True)

    async def owner_of(request: Request) -> OpenConversations:
        if (name := stores.owner_of(request)) not in owners:
            store, own = await run_in_threadpool(stores.of, name), Offer() if stores.is_guest(name) else offer
            owners.setdefault(name, OpenConversations(service, store, name, own))
        owners.move_to_end(name)
        for old in [old for old in [*owners][:-_OWNERS_AT_ONCE] if owners[old].is_idle]:
            del owners[old]
        return owners[name]

    routes = APIRouter(prefix="/page", include_in_schema=False, lifespan=lifespan)
    Owner = Annotated[OpenConversations, Depends(owner_of)]
    Id = Annotated[int, Query(ge=0, lt=2**52)]
    Count = Annotated[int, Query(ge=1, le=_LARGEST_PART)]

    async def at_rest(
        request: Request,
        id: int,
        work: Callable[[Chat | Room, Model], T],
        revision: int | None,
        named: str | None = None,
    ) -> T:
        owner = await owner_of(request)
        async with owner.holding(id, revision), owner.using(request.scope, id, named) as (model, _):
            return await run_in_threadpool(lambda: work(owner.get(model, id), model))

    def part(owner: OpenConversations, id: int, start: int | None = None, count: int = _USUAL_PART) -> dict[str, Any]:
        turn = owner.turn_of(id)  # read first: the reply is in the store before its turn ends
        position = turn and turn.position
        with owner.reading(id) as (store, id):
            view = views.part(browsing.read_part(store, id, start, count), owner.presets(), owner.offer.collections)
        return view | {
            "running": bool(turn),
            "runningAt": position,
            "isStored": store is owner.store,
            "model": owner.served_name(view["model"]),
            "storedModel": view["model"],
        }

    @routes.get("/requests/{key}")
    async def receipt(owner: Owner, key: str) -> Response:
        """The chat that a request went to, or null if it was never done."""
        if (turn := owner.turns.get(key)) and (id := await turn.running_in()):
            return Json({"id": id, "isRunning": True})
        return Json({"id": await run_in_threadpool(owner.chat_of_request, key)})

    @routes.get("/chats")
    def chats(
        owner: Owner, q: str = "", start: Annotated[int, Query(ge=0, lt=2**31)] = 0, count: Count = _USUAL_PART
    ) -> Response:
        return Json(views.listing(owner.store, q, start, count, owner.unstored()))

    @routes.delete("/chats/{id}")
    async def remove(owner: Owner, id: int) -> Response:
        await run_in_threadpool(owner.remove, id)
        return await stop(owner, id)

    @routes.get("/chats/{id}/messages")
    def messages(owner: Owner, id: int, start: int | None = None, count: Count = _USUAL_PART) -> Response:
        return Json(part(owner, id, start, count))

    @routes.get("/chats/{id}/window")
    async def window(request: Request, id: int, revision: int) -> Response:
        return Json(await at_rest(request, id, lambda chat, model: views.window(chat, model.context), revision))

    @routes.get("/chats/{id}/summary")
    async def summary(request: Request, owner: Owner, id: int) -> Response:
        """While a reply is written, as it is stored."""
        if owner.turn_of(id):
            return Json(views.stored_summary(await run_in_threadpool(owner.part, id)))

        def work(chat: Chat | Room, _: Model) -> dict[str, Any]:
            text, is_behind = summary_so_far(chat)
            return views.stored_summary(owner.part(id)) | {"text": text, "isBehind": is_behind}

        return Json(await at_rest(request, id, work, None))

    @routes.get("/chats/{id}/tokens")
    async def tokens(request: Request, owner: Owner, id: int, message: int, revision: int) -> Response:
        def explain(chat: Chat | Room, model: Model) -> dict[str, Any]:
            index, transcript = actions.index_of(chat, message), transcript_of(chat)
            notes = transcript.branch[index].notes
            if notes and notes.model and owner.served_name(notes.model) != owner.served_name(model.name):
                raise InputError(f"This reply was written by {notes.model:.200}. Choose that model to see its odds.")
            reports = chat.explain(index, alternatives=_ALTERNATIVES)
            holds = replay.holds(transcript, index, isinstance(chat, Chat) and bool(chat.tools))
            is_as_drawn = holds and all(one.probability for one in reports)  # a grammar or a branch has forced some
            return {"tokens": views.tokens(reports, model.client.tokenizer), "isAsDrawn": is_as_drawn}

        return Json(await at_rest(request, id, explain, revision))

    @routes.get("/chats/{id}/source")
    def source(owner: Owner, id: int, message: Id, at: int, reach: Id = _REACH) -> Response:
        with owner.reading(id) as (store, id):
            return Json(views.source(store, id, message, at, owner.offer.collections, reach))

    @routes.get("/chats/{id}/document")
    def document(owner: Owner, id: int, name: str, document: int, reach: Id = _REACH) -> Response:
        with owner.reading(id) as (store, id):
            if (found := browsing.read_documents(store, id, name).get(document)) is None:
                raise InputError(f"{name:.200} is no longer attached to this chat.")
        return Json(views.passage(found.text, [], reach))

    @routes.get("/chats/{id}/image")
    def image(owner: Owner, id: int, message: Id, digest: str) -> Response:
        with owner.reading(id) as (store, id):
            found = browsing.read_message(store, id, message)
        for one in (one for one in (found.images if found else ()) if one.digest.hex().startswith(digest)):
            return Response(one.data, media_type=one.media_type, headers={"x-content-type-options": "nosniff"})
        raise APIError("That picture is no longer in this chat.", status=404)

    @routes.get("/chats/{id}/export")
    def export(owner: Owner, id: int, markdown: bool = False) -> Response:
        with owner.reading(id) as (store, id):
            return Json({"text": transfer.exported(store, id, as_markdown=markdown)})

    @routes.post("/chats/{id}/title")
    async def rename(request: Request, owner: Owner, id: int) -> Response:
        await run_in_threadpool(owner.store.rename, owner.real_id(id), (await read_body(request, TitleBody)).title)
        return Json({})

    @routes.post("/chats/{id}/change")
    async def change(request: Request, owner: Owner, id: int) -> Response:
        body = await read_body(request, ChangeBody)
        await at_rest(request, id, lambda chat, _: actions.change(chat, id, body, owner), body.revision, body.model)
        return Json({})

    @routes.get("/chats/{id}/stream")
    async def follow(owner: Owner, id: int) -> Response:
        """Nothing, if its reply has ended."""
        return TurnResponse(turn) if (turn := owner.turn_of(id)) else Response()

    @routes.post("/chats/{id}/stop")
    async def stop(owner: Owner, id: int) -> Response:
        if turn := owner.turn_of(id):
            turn.stop()
        return Json({})

    @routes.post("/chats/{id}/answer")
    async def answer(request: Request, owner: Owner, id: int) -> Response:
        body = await read_body(request, AnswerBody)
        if turn := owner.turn_of(id):
            turn.answer(body.question, body.is_allowed)
        return Json({})

    @routes.post("/import")
    async def import_chat(request: Request, owner: Owner) -> Response:
        upload = await read_body(request, ImportBody)
        if done := await run_in_threadpool(owner.chat_of_request, upload.key):
            return Json({"id": done})
        async with owner.using(request.scope, NEW) as (model, _):
            id = await run_in_threadpool(transfer.imported, owner.store, upload, model.name)
            try:
                await run_in_threadpool(owner.get, model, id)
            except InputError:
                await run_in_threadpool(owner.remove, id)
                raise
        return Json({"id": id})

    @routes.post("/cards")
    async def card(request: Request) -> Response:
        return Json(await run_in_threadpool(transfer.card_form, await read_body(request, Upload)))

    @routes.post("/prepare")
    async def prepare(request: Request, owner: Owner) -> Response:
        """It may make room in the window, so it answers with that."""
        turn = await read_body(request, TurnBody)

        def work(model: Model) -> dict[str, Any] | None:
            (chat := owner.for_turn(model, turn, stored=False)).prepare(turn.text)
            return None if turn.id == NEW or owner.turn_of(turn.id) else views.window(chat, model.context)

        async with owner.using(request.scope, turn.id, turn.model) as (model, _):
            return Json(await run_in_threadpool(work, model))

    @routes.post("/turn")
    async def take_turn(request: Request, owner: Owner) -> Response:
        body = await read_body(request, TurnBody)
        if (turn := owner.turns.get(body.key or "")) is None:
            turns.add(turn := RunningTurn(owner, request.scope, body, service.num_sequences({})))
            turn.task.add_done_callback(lambda _: turns.discard(turn))
        return TurnResponse(turn)

    routes.include_router(settings.router(service, owner_of))
    return routes
