"""The conversations that the page has open."""

import asyncio
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Scope

from unspool._utils import files
from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.conversation import journal_of
from unspool.chat.room.room import Room
from unspool.chat.storage import browsing
from unspool.chat.storage.journal import Journal
from unspool.chat.storage.store import Store, Summary
from unspool.errors import InputError, StorageError
from unspool.sampling import Sampler
from unspool.sampling.presets import toml
from unspool.server.generation.service import Admission, Service
from unspool.server.http.accounts import cache_scope
from unspool.server.models.inventory import known_as
from unspool.server.web.bodies import NEW, TurnBody, cast_of, stale
from unspool.server.web.offer import Offer

_OPEN_AT_ONCE = 32
_PROVISIONAL = 2**52  # the least id of a chat that the store could not take yet. JavaScript counts exactly to 2**53.


class OpenConversations:
    """One owner's open conversations, which keep their KV caches.

    One that the store could not take is read from memory until it has. If it has no id yet, it gets a provisional one.
    """

    def __init__(self, service: Service, store: Store, account: str, offer: Offer) -> None:
        self.store, self.account, self.offer = store, account, offer
        self.turns: dict[str, Any] = {}
        """By their keys, the turns that have been asked for and have not ended."""
        self.running: dict[int, Any] = {}
        """By conversation, the turn that it is taking."""
        self._service = service
        self._holds: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()
        self._opening: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._models: weakref.WeakKeyDictionary[Chat | Room, tuple[Model, object]] = weakref.WeakKeyDictionary()
        self._open: OrderedDict[int, Chat | Room] = OrderedDict()
        self._provisional: dict[int, Journal] = {}

    @property
    def is_idle(self) -> bool:
        """Whether nothing would be lost with it."""
        return not self.turns and not self.running and not self._holds and not self._behind()

    def real_id(self, id: int) -> int:
        """The store's, for a chat that has been stored since it got a provisional one."""
        journal = self._provisional.get(id)
        return journal.id if journal and journal.id else id

    def turn_of(self, id: int) -> Any:
        """The turn that a conversation is taking, if any."""
        return next((turn for own, turn in self.running.copy().items() if self.real_id(own) == self.real_id(id)), None)

    @contextmanager
    def reading(self, id: int) -> Iterator[tuple[Store, int]]:
        """A store that has the conversation as it stands, and its id there."""
        journal = self._behind().get(self.real_id(id))
        with journal.readable(self.real_id(id)) if journal else nullcontext(self.store) as store:
            yield store, self.real_id(id)

    def summary(self, id: int) -> Summary:
        with self.reading(id) as (store, id):
            return store.summary(id)

    def part(self, id: int, start: int | None = 0, count: int = 0) -> browsing.Part:
        with self.reading(id) as (store, id):
            return browsing.read_part(store, id, start, count)

    def chat_of_request(self, key: str | None) -> int | None:
        """The conversation in which that request has been done, if it has."""
        unstored = next((id for id, journal in self._behind().items() if key and journal.has_unstored(key)), None)
        return unstored or (browsing.chat_of_request(self.store, key) if key else None)

    def unstored(self) -> list[Summary]:
        found = []
        for id in self._behind():
            with suppress(InputError):  # it has been deleted elsewhere
                found.append(self.summary(id))
        return found

    def _behind(self) -> dict[int, Journal]:
        with self._lock:
            journals = {self.real_id(id): journal_of(conversation) for id, conversation in self._open.items()}
        return {id: journal for id, journal in journals.items() if journal and journal.behind}

    def _options(self, stored: Mapping[str, Any] | None, *, is_room: bool, uses_tools: bool) -> dict[str, Any]:
        """A conversation's `stored` settings may come from any file, so they only choose among what is offered."""
        named = None if stored is None else stored.get("collections", ())
        collections = [one for one in self.offer.collections if named is None or one.reference in named]
        options = {"embedder": self._service.catalog.embedder, "reranker": None, "collections": collections}
        tools = {"tools": self.offer.tools if uses_tools else ()} if self.offer.tools and not is_room else {}
        return cache_scope(self.account) | options | tools

    def presets(self) -> dict[str, Sampler]:
        return {**self._service.presets, **_presets_of(self.store)}

    def served_name(self, stored: str) -> str | None:
        """This server's name for the model that a conversation was stored with, if it has that."""
        catalog = self._service.catalog
        found = known_as(stored, [one for one in catalog.pool.models if one.kind == "model"])
        return found.name if found and not found.has_failed else None

    @asynccontextmanager
    async def using(
        self, scope: Scope, id: int, model: str | None = None, *, count: int = 0
    ) -> AsyncIterator[tuple[Model, Admission]]:
        """The model that is named, or else the conversation's own if it is served."""
        if model is None and id != NEW:
            model = self.served_name((await run_in_threadpool(self.summary, id)).model)
        async with self._service.using(scope, model, count=count) as found:
            yield found

    @asynccontextmanager
    async def holding(self, id: int, revision: int | None) -> AsyncIterator[None]:
        """Keep other requests from changing a conversation. Given a `revision`, it must be at rest, and have that."""
        if revision is not None and self.turn_of(id):
            raise stale("A reply is being written in this chat. Wait for it, or stop it.")
        async with asyncio.Lock() if id == NEW else self._holds.setdefault(self.real_id(id), asyncio.Lock()):
            if revision is not None and id != NEW:
                current = await run_in_threadpool(self.summary, id)
                if current.revision != revision:
                    raise stale("This chat has changed elsewhere, so nothing was done. It is now shown as it stands.")
            yield

    def get(self, model: Model, id: int, uses_tools: bool | None = None) -> Chat | Room:
        """A chat's tools are fixed when it is opened, so it is opened again when they are turned on or off."""
        with self._lock:
            opening = self._opening.setdefault(self.real_id(id), threading.Lock())
        with opening:  # one for each, since a conversation may be waiting for the store
            conversation = self._open.get(self.real_id(id)) or self._open.get(id)
            # Its model or its embedder may have been unloaded since, or a terminal may have written to it.
            wanted = model, self._service.catalog.embedder
            if uses_tools is None and conversation and (journal := journal_of(conversation)):
                uses_tools = journal.labels.get("uses_tools")
            if (
                self.offer.tools
                and isinstance(conversation, Chat)
                and uses_tools not in (None, bool(conversation.tools))
            ):
                conversation = None
            if conversation is None or self._models.get(conversation) != wanted or not _is_current(conversation):
                if self.real_id(id) in self._behind() and not self.store.flush():
                    raise StorageError("This chat must be stored before it can be opened again. Free some disk space.")
                stored = self.part(id).settings
                uses_tools = stored.get("uses_tools", True) if uses_tools is None else uses_tools
                options = self._options(stored, is_room="room" in stored, uses_tools=bool(uses_tools))
                conversation = model.resume(self.store, self.real_id(id), **options)
                if journal := journal_of(conversation):  # what this server does not offer stays for the terminal
                    journal.labels |= {key: stored[key] for key in ("collections", "reranker") if key in stored}
            self.keep(model, conversation)
            return conversation

    def keep(self, model: Model, conversation: Chat | Room) -> int | None:
        """Returns its id, if it has a message."""
        id, journal = conversation.id, journal_of(conversation)  # may wait for the store
        with self._lock:
            self._models[conversation] = model, self._service.catalog.embedder
            known = [own for own, one in self._open.items() if one is conversation]
            if id is None and journal and (journal.behind or journal.id):
                id = known[0] if known else _PROVISIONAL + secrets.randbelow(_PROVISIONAL)
                self._provisional[id] = journal
            for own in known:
                del self._open[own]
            if id is not None:
                self._open[id] = conversation
                self._open.move_to_end(id)
            closable = [own for own, one in self._open.items() if not is_behind(one)]
            for own in [own for own in closable[:-_OPEN_AT_ONCE] if own not in self.running]:
                del self._open[own]
        return id

    def for_turn(self, model: Model, turn: TurnBody, *, stored: bool = True) -> Chat | Room:
        """A new one has stored nothing yet: its greetings come with its first turn."""
        turn.check_size(turn.text)
        uses_tools = turn.settings.tools if turn.settings else None
        if turn.id != NEW:
            return self.get(model, turn.id, uses_tools)
        offered = self._options(None, is_room=turn.cast is not None, uses_tools=uses_tools is not False)
        own = {"recall": True, "store": self.store if stored else None, **offered}
        if turn.cast is None:
            return model.chat(turn.system or None, **own)
        cast = [replace(one, greeting="") for one in cast_of(turn.cast)]
        return model.room(cast, order=turn.order or "random", scenario=turn.system or "", **own)

    def remove(self, id: int) -> None:
        if (journal := self._provisional.get(id)) and journal.id is None:
            journal.discard()
        if not journal or journal.id:
            self.store.remove(self.real_id(id))
        with self._lock:
            gone = [self._open.pop(own) for own in [*self._open] if self.real_id(own) == self.real_id(id)]
        for conversation in gone:
            if journal := journal_of(conversation):
                journal.discard()


def _presets_of(store: Store) -> dict[str, Sampler]:
    found = {}
    for name, text in store.presets().items():
        with suppress(InputError):  # its stage may come from a plugin that is not loaded now
            found[name] = Sampler(*toml.from_document(files.parse_toml(text)))
    return found


def is_behind(conversation: Chat | Room) -> bool:
    """Whether the store lacks some of it."""
    return (journal := journal_of(conversation)) is not None and journal.behind


def _is_current(conversation: Chat | Room) -> bool:
    return (journal := journal_of(conversation)) is None or journal.is_current()
