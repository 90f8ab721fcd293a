"""The application: routes and guards put together."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool

import unspool
from unspool._utils.discovery import submodules
from unspool.api.model import EmbedderOption, Model
from unspool.chat.storage.store import Store
from unspool.sampling import Sampler
from unspool.server import operations
from unspool.server.generation.history import ResponseHistory
from unspool.server.generation.service import Service
from unspool.server.http.accounts import accounts_by_key
from unspool.server.http.guards import add_guards
from unspool.server.models.catalog import Catalog
from unspool.server.web import assets, routes
from unspool.server.web.offer import Offer
from unspool.server.web.owners import ChatStores
from unspool.tools.source import ToolSource

_LAST_COMMITS = 5.0  # seconds that each cancelled turn gets to be stored, at shutdown


def create_app(
    model: Model | Catalog,
    *,
    store: Store | None = None,
    presets: Mapping[str, Sampler] | None = None,
    api_key: str | Sequence[str] | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    queue: int = 128,
    embedder: EmbedderOption = None,
    history: ResponseHistory | None = None,
    is_shared: bool | None = None,
    tools: Sequence[ToolSource] = (),
    allowed_tools: Collection[str] = (),
    collections: Sequence["unspool.Collection"] = (),
    may_fetch: bool = False,
) -> FastAPI:
    """An ASGI application. Without a `store`, the page's chats last as long as it does.

    The `store` itself is shown only to this machine's user, and to no one if others may reach the server: if it has
    keys, or `is_shared`, which by default it is with any `hosts`. Keys and guests get stores beside it.

    `embedder` goes with a loaded `model`, for recall; if it is loaded too, it also serves the embedding routes.

    The last four are for the page alone: `tools`, the names of those that run without a question, the `collections`
    that it may ask, and whether it may download models. Guests get none of them.
    """
    catalog = model if isinstance(model, Catalog) else Catalog.of(model, embedder)
    keys = accounts_by_key(api_key)
    main = store or Store(":memory:")
    stores = ChatStores(main, list(keys.values()), is_shared=bool(hosts) if is_shared is None else is_shared)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        for loaded in catalog.pool.loaded_models():
            await run_in_threadpool(loaded.finish_turns, _LAST_COMMITS)
        await run_in_threadpool(stores.close)
        if store is None:
            main.close()

    version = unspool.__version__
    app = FastAPI(
        title="Unspool", version=version, docs_url=None, redoc_url=None, redirect_slashes=False, lifespan=lifespan
    )
    service = app.state.service = Service(catalog, presets or {}, queue, history)
    for module in (*submodules("unspool.server.protocols"), operations):
        app.include_router(module.routes.router(service))
    offer = Offer(tools, frozenset(allowed_tools), collections, may_fetch)
    app.include_router(routes.router(service, stores, offer))
    app.include_router(assets.router())
    add_guards(app, keys, hosts, origins)
    return app
