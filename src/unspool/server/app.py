"""The application: routes, guards and errors put together."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import unspool
from unspool._utils import threads
from unspool._utils.discovery import submodules
from unspool.api.model import EmbedderOption, Model
from unspool.chat.storage.store import Store
from unspool.errors import UnspoolError
from unspool.sampling import Sampler
from unspool.server.access import AccessControl
from unspool.server.accounts import account_name, open_stores
from unspool.server.errors import APIError, api_error
from unspool.server.service import Service
from unspool.server.web import routes

_LAST_COMMITS = 5.0  # seconds that each cancelled turn gets to be stored, at shutdown
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, UnspoolError):
        error = api_error(error)
    elif isinstance(error, HTTPException):
        hint = (
            "For embeddings, use `unspool embed`."
            if "embeddings" in request.url.path
            else "/openapi.json lists the routes."
        )
        response = APIError(f"{error.detail}. {hint}", status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, APIError) else APIError("The address holds an invalid value.")).response()


def create_app(
    model: Model,
    *,
    store: Store | None = None,
    presets: Mapping[str, Sampler] | None = None,
    api_key: str | Sequence[str] | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    queue: int = 128,
    embedder: EmbedderOption = "default",
) -> FastAPI:
    """An ASGI application. Without a `store`, the page's chats last as long as it does."""
    keys = {key: account_name(key) for key in ([api_key] if isinstance(api_key, str) else api_key or ()) if key}
    stores = open_stores(store or Store(":memory:"), list(keys.values()))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(threads.join, model.client, _LAST_COMMITS)
        for own in set(stores.values()) - {store}:
            own.close()

    version = unspool.__version__
    app = FastAPI(
        title="Unspool", version=version, docs_url=None, redoc_url=None, redirect_slashes=False, lifespan=lifespan
    )
    service = Service(model, presets or {}, queue, embedder)
    for protocol in submodules("unspool.server.protocols"):
        app.include_router(protocol.router(service))
    app.include_router(routes.router(service, stores))
    for kind in (APIError, UnspoolError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    # Read now, so that no request ever opens a file.
    static = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in (Path(__file__).parent / "web/static").iterdir()
        if path.suffix in _MEDIA_TYPES
    }

    @app.get("/static/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in static:
            raise HTTPException(404)
        return Response(static[name][0], media_type=static[name][1], headers=_PAGE_HEADERS)

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return await asset("index.html")

    app.add_middleware(AccessControl, keys=keys, hosts=hosts, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app
