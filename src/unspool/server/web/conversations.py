"""The conversations that the page has open, and their form as JSON."""

import threading
import weakref
from collections import OrderedDict
from typing import Any, Literal

from pydantic import Field, StrictBool, StrictInt

from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.room.cast import Character
from unspool.chat.room.room import Room
from unspool.chat.storage.store import Store
from unspool.server import limits
from unspool.server.accounts import cache_scope
from unspool.server.body import Body
from unspool.server.service import Service

_OPEN_AT_ONCE = 32
_NEW = 0  # stands for the id of a conversation that is not stored yet


class CharacterBody(Body):
    name: str
    description: str = Field("", max_length=limits.SCHEMA_CHARACTERS)


class TurnBody(Body):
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

    def check_size(self) -> None:
        size = len(self.text) + len(self.system) + sum(len(person.description) for person in self.cast or ())
        limits.at_most(size, limits.TEXT_CHARACTERS, "text", "characters together with the system prompt and the cast")


class OpenConversations:
    """One account's open conversations, which keep their KV caches."""

    def __init__(self, service: Service, store: Store, account: str) -> None:
        self.store = store
        self._catalog, self._scope = service.catalog, cache_scope(account)
        self._opening: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._models: weakref.WeakKeyDictionary[Chat | Room, Model] = weakref.WeakKeyDictionary()
        self._open: OrderedDict[int, Chat | Room] = OrderedDict()

    @property
    def _options(self) -> dict[str, Any]:
        return self._scope | {"embedder": self._catalog.embedder}

    def get(self, model: Model, id: int) -> Chat | Room:
        with self._lock:
            opening = self._opening.setdefault(id, threading.Lock())
        with opening:  # one for each, since a conversation may be waiting for the store
            conversation = self._open.get(id)
            # Its model may have been unloaded since, or a terminal may have written to it.
            if conversation is None or self._models.get(conversation) is not model or not conversation.is_current:
                conversation = model.resume(self.store, id, **self._options)
            return self.keep(model, conversation)

    def keep(self, model: Model, conversation: Chat | Room) -> Chat | Room:
        id = conversation.id  # may wait for the store
        with self._lock:
            self._models[conversation] = model
            if id is not None:
                self._open[id] = conversation
                self._open.move_to_end(id)
            if len(self._open) > _OPEN_AT_ONCE:
                self._open.popitem(last=False)
        return conversation

    def for_turn(self, model: Model, turn: TurnBody) -> Chat | Room:
        turn.check_size()
        if turn.id != _NEW:
            return self.get(model, turn.id)
        if turn.cast is None:
            return model.chat(turn.system or None, recall=True, store=self.store, **self._options)
        cast = [Character(person.name, person.description) for person in turn.cast]
        own = {"order": turn.order, "scenario": turn.system, **self._options}
        return model.room(cast, recall=True, store=self.store, **own)

    def remove(self, id: int) -> None:
        self.store.remove(id)
        with self._lock:
            self._open.pop(id, None)


def describe(conversation: Chat | Room) -> dict[str, Any]:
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
