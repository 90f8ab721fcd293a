"""One whole server inside a Ray actor, which takes requests as calls."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from starlette.types import Message

from unspool.errors import RelaxedSchemaWarning, UnspoolError
from unspool.server.app import create_app
from unspool.server.generation.history import Key, ResponseHistory, StoredResponse
from unspool.server.http.request_log import record_of
from unspool.server.models.catalog import Catalog, Sources

_BACKLOG = 256  # messages


class SharedHistory(ResponseHistory):
    """Forwards to one in an actor, so that any replica can go on from any response."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def get(self, key: Key) -> StoredResponse | None:
        found: StoredResponse | None = await self._actor.get.remote(key)
        return found

    async def put(self, key: Key, response: StoredResponse) -> None:
        await self._actor.put.remote(key, response)

    async def remove(self, key: Key) -> None:
        await self._actor.remove.remote(key)


class Replica:
    """A whole server as a Ray Serve deployment."""

    def __init__(self, sources: Sources, plugins: Sequence[Any], arguments: Mapping[str, Any]) -> None:
        """`plugins` are modules, whose stages are known here once they have been unpickled."""
        warnings.simplefilter("ignore", RelaxedSchemaWarning)
        self._plugins, self._failure = plugins, None
        self._catalog = catalog = Catalog(sources)
        try:
            catalog.start()
        except UnspoolError as error:  # kept, so that Ray does not try again and wrap it in a traceback
            self._failure = error
        self._app = create_app(catalog, hosts=["*"], **arguments)

    async def failure(self) -> UnspoolError | None:
        return self._failure

    async def check_health(self) -> None:
        """Serve calls this, and replaces a replica for which it raises."""
        for model in self._catalog.pool.loaded_models():
            model.client.engine.check_alive()

    async def answer(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[list[Message]]:
        """ASGI messages, as many as are ready at once. The first list is empty, and the last has the log's line."""
        yield []
        unsent: asyncio.Queue[Message] = asyncio.Queue(_BACKLOG)
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            try:
                await self._app(scope, unread.get, unsent.put)
            finally:
                await unsent.put({"type": "log", "line": record_of(scope).line(scope)})

        task = asyncio.ensure_future(run())
        try:
            while not (task.done() and unsent.empty()):
                ready = [await unsent.get(), *(unsent.get_nowait() for _ in range(unsent.qsize()))]
                yield ready
                if ready[-1]["type"] == "log":
                    break
        finally:
            unread.put_nowait({"type": "http.disconnect"})
            while not unsent.empty():
                unsent.get_nowait()
