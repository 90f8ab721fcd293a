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
from unspool.sampling.logprobs import TokenLogprob, TokenReport
from unspool.server import fields, limits
from unspool.server.limits import Json
from unspool.server.service import Events, Exchange, Service
from unspool.server.web.controls import controls

_OPEN_AT_ONCE = 32
_ALTERNATIVES = 8
_NEW = 0  # stands for the id of a conversation that is not stored yet


class CharacterBody(fields.Body):
    name: str
    description: str = Field("", max_length=limits.SCHEMA_CHARACTERS)


class TurnBody(fields.Body):
    id: StrictInt = _NEW
    action: Literal["send", "regenerate", "edit"] = "send"
    text: str = Field("", max_length=limits.TEXT_CHARACTERS)
    index: StrictInt = -1
    options: dict[str, Any] = Field(default_factory=dict)
    preset: str | None = None
    odds: StrictBool = False
    system: str = Field("", max_length=limits.TEXT_CHARACTERS)
    cast: list[CharacterBody] | None = Field(None, max_length=limits.CHOICES)
    order: str = "random"


class OpenConversations:
    """The conversations that are open, which keep their cells."""

    def __init__(self, service: Service, store: Store) -> None:
        self._model, self._store = service.model, store
        self._lock = threading.Lock()
        self._open: OrderedDict[int, Chat | Room] = OrderedDict()

    def get(self, id: int) -> Chat | Room:
        with self._lock:
            conversation = self._open.get(id)
            if conversation is None or not conversation.is_current:  # a terminal may have written to it
                conversation = self._model.resume(self._store, id)
        return self.keep(conversation)

    def keep(self, conversation: Chat | Room) -> Chat | Room:
        with self._lock:
            if conversation.id is not None:
                self._open[conversation.id] = conversation
                self._open.move_to_end(conversation.id)
            if len(self._open) > _OPEN_AT_ONCE:
                self._open.popitem(last=False)
        return conversation

    def for_turn(self, turn: TurnBody) -> Chat | Room:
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


def _described(conversation: Chat | Room) -> dict[str, Any]:
    visible, recalled = set(conversation.visible), set(conversation.recalled)
    messages = [
        {
            **{key: message[key] for key in ("role", "content", "name", "reasoning", "pinned") if key in message},
            "state": "seen" if at in visible else "recalled" if at in recalled else "outside",
        }
        for at, message in enumerate(conversation.messages)
    ]
    return {
        "id": conversation.id,
        "messages": messages,
        "used": conversation.used,
        "cast": conversation.names if isinstance(conversation, Room) else None,
    }


def _start(conversation: Chat | Room, turn: TurnBody, options: dict[str, Any]) -> Reply | None:
    """Editing one of the user's own messages answers it again; editing any other only changes it."""
    if turn.action == "regenerate":
        return conversation.regenerate(**options)
    if turn.action == "edit":
        conversation.edit(turn.index, turn.text)
        if conversation.messages[turn.index]["role"] != "user" or turn.index < len(conversation.messages) - 2:
            return None
        if isinstance(conversation, Chat):
            return conversation.regenerate(**options)
        return (
            conversation.regenerate(**options)
            if conversation.messages[-1]["role"] == "assistant"
            else conversation.next(**options)
        )
    if isinstance(conversation, Chat):
        if not turn.text.strip():
            raise InputError("Type a message first.")
        return conversation.send(turn.text, **options)
    if turn.text.strip():
        conversation.say(conversation.user, turn.text)
    return conversation.next(**options)


def _odds(report: TokenReport) -> dict[str, Any]:
    def plain(odds: TokenLogprob) -> dict[str, Any]:
        return {
            "text": odds.text,
            "logprob": max(odds.logprob, -99),
            "final": odds.probability,
            "removedBy": odds.removed_by,
        }

    return {**plain(report), "top": list(map(plain, report.top)), "stages": report.stages}


def router(service: Service, store: Store) -> APIRouter:
    routes, conversations = APIRouter(prefix="/page", include_in_schema=False), OpenConversations(service, store)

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
        conversation = conversations.get(id)
        conversation.fit()
        return Json(_described(conversation))

    @routes.delete("/chats/{id}")
    def remove(id: int) -> Response:
        conversations.remove(id)
        return Json({})

    @routes.post("/prepare")
    async def prepare(request: Request) -> Response:
        turn = fields.validated(TurnBody, await service.read(request))
        await run_in_threadpool(lambda: conversations.for_turn(turn).prepare(turn.text))
        return Json({})

    @routes.post("/turn")
    async def take_turn(request: Request) -> Response:
        turn = fields.validated(TurnBody, await service.read(request))
        options, ignored = fields.options_of(turn.options, service.presets, turn.preset)
        options["logprobs"] = _ALTERNATIVES if turn.odds else None

        async def events(conversation: Chat | Room, reply: Reply | None) -> Events:
            if reply is not None:
                yield {"id": conversation.id, "speaker": reply.speaker}
                async with aclosing(reply.deltas()) as deltas:
                    async for delta in deltas:
                        yield {
                            "text": delta.text,
                            "reasoning": delta.reasoning,
                            "odds": list(map(_odds, delta.logprobs)),
                        }
            yield {"chat": await run_in_threadpool(_described, conversations.keep(conversation))}

        async def begin(replies: list[Reply]) -> Events:
            conversation = await run_in_threadpool(conversations.for_turn, turn)
            reply = await run_in_threadpool(_start, conversation, turn, options)
            replies.extend([reply] if reply else [])
            return events(conversations.keep(conversation), reply)

        return Exchange(service, options.get("n", 1) * options.get("beams", 1), begin, subject="text", ignored=ignored)

    return routes
