"""The routes behind the web page. Unlike OpenAI's, they keep conversations: in the store that the terminal uses."""

import dataclasses
import threading
from collections import OrderedDict
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

from unspool.chat.chat import Chat
from unspool.chat.room.cast import Character
from unspool.chat.room.room import Room
from unspool.chat.storage.store import Store
from unspool.errors import InputError
from unspool.frontend.reply import Reply
from unspool.sampling.logprobs import Odds, TokenReport
from unspool.server import fields, limits
from unspool.server.limits import Json
from unspool.server.service import Events, Exchange, Service
from unspool.server.web.controls import controls

_OPEN_AT_ONCE = 32
_ALTERNATIVES = 8
_NEW = 0  # stands for the id of a conversation that is not stored yet


class Person(fields.Body):
    name: str
    description: str = Field("", max_length=limits.SCHEMA_CHARACTERS)


class Turn(fields.Body):
    id: StrictInt = _NEW
    action: Literal["send", "regenerate", "edit"] = "send"
    text: str = Field("", max_length=limits.TEXT_CHARACTERS)
    index: StrictInt = -1
    options: dict[str, Any] = Field(default_factory=dict)
    preset: str | None = None
    odds: StrictBool = False
    system: str = Field("", max_length=limits.TEXT_CHARACTERS)
    cast: list[Person] | None = Field(None, max_length=limits.CHOICES)
    order: str = "random"


class Shelf:
    """The conversations that are open, which keep their cells."""

    def __init__(self, service: Service, store: Store) -> None:
        self._model, self._store = service.model, store
        self._lock = threading.Lock()
        self._open: OrderedDict[int, Chat | Room] = OrderedDict()

    def get(self, id: int) -> Chat | Room:
        with self._lock:
            talk = self._open.get(id)
            if talk is None or not talk.is_current:  # a terminal may have written to it
                talk = self._model.resume(self._store, id)
        return self.keep(talk)

    def keep(self, talk: Chat | Room) -> Chat | Room:
        with self._lock:
            if talk.id is not None:
                self._open[talk.id] = talk
                self._open.move_to_end(talk.id)
            if len(self._open) > _OPEN_AT_ONCE:
                self._open.popitem(last=False)
        return talk

    def for_turn(self, turn: Turn) -> Chat | Room:
        if turn.id != _NEW:
            return self.get(turn.id)
        if turn.cast is None:
            return self._model.chat(turn.system or None, recall=True, store=self._store)
        cast = [Character(person.name, person.description) for person in turn.cast]
        return self._model.room(cast, order=turn.order, scenario=turn.system, recall=True, store=self._store)

    def remove(self, id: int) -> None:
        self._store.remove(id)
        with self._lock:
            self._open.pop(id, None)


def _described(talk: Chat | Room) -> dict[str, Any]:
    visible, recalled = set(talk.visible), set(talk.recalled)
    messages = [
        {
            **{key: message[key] for key in ("role", "content", "name", "reasoning", "pinned") if key in message},
            "state": "seen" if at in visible else "recalled" if at in recalled else "outside",
        }
        for at, message in enumerate(talk.messages)
    ]
    return {
        "id": talk.id,
        "messages": messages,
        "used": talk.used,
        "cast": talk.names if isinstance(talk, Room) else None,
    }


def _start(talk: Chat | Room, turn: Turn, options: dict[str, Any]) -> Reply | None:
    """Editing one of the user's own messages answers it again; editing any other only changes it."""
    if turn.action == "regenerate":
        return talk.regenerate(**options)
    if turn.action == "edit":
        talk.edit(turn.index, turn.text)
        if talk.messages[turn.index]["role"] != "user" or turn.index < len(talk.messages) - 2:
            return None
        if isinstance(talk, Chat):
            return talk.regenerate(**options)
        return talk.regenerate(**options) if talk.messages[-1]["role"] == "assistant" else talk.next(**options)
    if isinstance(talk, Chat):
        if not turn.text.strip():
            raise InputError("Type a message first.")
        return talk.send(turn.text, **options)
    if turn.text.strip():
        talk.say(talk.user, turn.text)
    return talk.next(**options)


def _odds(report: TokenReport) -> dict[str, Any]:
    def plain(odds: Odds) -> dict[str, Any]:
        return {
            "text": odds.text,
            "logprob": max(odds.logprob, -99),
            "final": odds.probability,
            "removedBy": odds.removed_by,
        }

    return {**plain(report), "top": list(map(plain, report.top)), "stages": report.stages}


def router(service: Service, store: Store) -> APIRouter:
    routes, shelf = APIRouter(prefix="/page", include_in_schema=False), Shelf(service, store)

    @routes.get("/setup")
    def setup() -> Response:
        presets = {
            name: {k: v for k, v in s.options().items() if isinstance(v, int | float)}
            for name, s in service.presets.items()
        }
        model = service.model
        return Json({"model": model.name, "context": model.context, "controls": controls(model), "presets": presets})

    @routes.get("/chats")
    def chats() -> Response:
        return Json([dataclasses.asdict(summary) for summary in store.summaries()])

    @routes.get("/chats/{id}")
    def chat(id: int) -> Response:
        talk = shelf.get(id)
        talk.fit()
        return Json(_described(talk))

    @routes.delete("/chats/{id}")
    def remove(id: int) -> Response:
        shelf.remove(id)
        return Json({})

    @routes.post("/prepare")
    async def prepare(request: Request) -> Response:
        turn = fields.validated(Turn, await service.read(request))
        await run_in_threadpool(lambda: shelf.for_turn(turn).prepare(turn.text))
        return Json({})

    @routes.post("/turn")
    async def take_turn(request: Request) -> Response:
        turn = fields.validated(Turn, await service.read(request))
        options, ignored = fields.options_of(turn.options, service.presets, turn.preset)
        options["logprobs"] = _ALTERNATIVES if turn.odds else None

        async def events(talk: Chat | Room, reply: Reply | None) -> Events:
            if reply is not None:
                yield {"id": talk.id, "speaker": reply.speaker}
                async with aclosing(reply.deltas()) as deltas:
                    async for delta in deltas:
                        yield {
                            "text": delta.text,
                            "reasoning": delta.reasoning,
                            "odds": list(map(_odds, delta.logprobs)),
                        }
            yield {"chat": await run_in_threadpool(_described, shelf.keep(talk))}

        async def begin(replies: list[Reply]) -> Events:
            talk = await run_in_threadpool(shelf.for_turn, turn)
            reply = await run_in_threadpool(_start, talk, turn, options)
            replies.extend([reply] if reply else [])
            return events(shelf.keep(talk), reply)

        return Exchange(service, options.get("n", 1) * options.get("beams", 1), begin, subject="text", ignored=ignored)

    return routes
