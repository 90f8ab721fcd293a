"""The page's settings panel: models and their downloads, sliders derived from the stages, presets and set-ups."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.chat.room.order import ORDERS
from unspool.chat.room.repeats import room_defaults
from unspool.chat.storage import snapshots
from unspool.chat.storage.browsing import write_preset
from unspool.chat.storage.store import Store
from unspool.config.params import Param
from unspool.errors import InputError
from unspool.hub import setups
from unspool.sampling import Sampler
from unspool.sampling.presets import toml
from unspool.sampling.stage import STAGES, keywords_of, stage_options
from unspool.server.generation import fields
from unspool.server.generation.service import Service
from unspool.server.http.access import is_from_this_machine
from unspool.server.http.body import read_body
from unspool.server.http.errors import APIError, Json
from unspool.server.models import editing
from unspool.server.web import offer
from unspool.server.web.bodies import NEW, NameBody, PresetBody
from unspool.server.web.conversations import OpenConversations
from unspool.server.web.owners import ChatStores
from unspool.tools.toolbox import Toolbox

_LONGEST_NAME = 64


def router(service: Service, owner_of: Callable[[Request], Awaitable[OpenConversations]]) -> APIRouter:
    download: offer.Download | None = None

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        yield
        if download:
            download.cancel()

    routes, catalog = APIRouter(lifespan=lifespan), service.catalog
    Owner = Annotated[OpenConversations, Depends(owner_of)]

    def may_fetch(owner: Owner) -> None:
        if not owner.offer.may_fetch:
            raise APIError("This server downloads nothing. Its owner can start it with --allow-fetch.", status=403)

    def may_create(request: Request, owner: OpenConversations) -> bool:
        """Set-ups are files of the server's, which all its clients see."""
        return is_from_this_machine(request) and not ChatStores.is_guest(owner.account)

    @routes.get("/setup")
    async def setup(request: Request, owner: Owner, model: str | None = None) -> Response:
        every = await run_in_threadpool(owner.presets)
        served = [one for one in await catalog.listing() if one.kind == "model"]
        found = await catalog.find(model and owner.served_name(model))
        async with owner.using(request.scope, NEW, found.name) as (loaded, _):
            return Json(
                {
                    "model": found.name,
                    "models": [one.name for one in served],
                    "setups": [one.name for one in served if one.setup],
                    "system": (found.setup and found.setup.system) or "",
                    "sees": found.has_projector,
                    "context": loaded.context,
                    "controls": controls(loaded),
                    "roomValues": room_defaults(loaded.client.defaults),
                    "presets": {name: numbers_of(one.options()) for name, one in every.items()},
                    "ownPresets": [name for name in every if name not in service.presets],
                    "orders": list(ORDERS),
                    "tools": list(Toolbox(owner.offer.tools).sources),
                    "collections": [one.name for one in owner.offer.collections],
                    "mayFetch": owner.offer.may_fetch,
                    "mayCreate": may_create(request, owner),
                    "store": snapshots.digest([str(owner.store.path), owner.account])[:12],
                }
            )

    @routes.post("/presets")
    async def keep_preset(request: Request, owner: Owner) -> Response:
        body, sampler = await read_body(request, PresetBody), None
        if body.values is not None:
            presets = await run_in_threadpool(owner.presets)
            options, _ = fields.options_of(body.values, presets, body.preset, owner.account)
            async with owner.using(request.scope, NEW, body.model) as (model, _):
                sampler = model.client.options(options).sampler
        await run_in_threadpool(save_preset, owner.store, body, sampler, service.presets)
        return Json({})

    @routes.get("/presets")
    def preset_file(owner: Owner, name: str) -> Response:
        options, _ = fields.options_of({}, owner.presets(), name or "?", owner.account)
        return Json({"text": toml.dumps(options["preset"])})

    @routes.post("/setups")
    async def keep_setup(request: Request, owner: Owner) -> Response:
        body = await read_body(request, PresetBody)
        if not may_create(request, owner):
            raise APIError("Set-ups can be made only on the server's own machine.", status=403)
        if setups.known_as(name := setups.checked_name(body.name)) and not body.replace:
            raise taken("set-up", name)
        options = {key: value for key, value in (body.values or {}).items() if key in controlled()}
        base = await catalog.find(body.model)
        await editing.create(catalog, name, setups.Setup(base.name, body.system, options=options))
        return Json({"name": setups.known_as(name)})

    @routes.get("/suggestions", dependencies=[Depends(may_fetch)])
    def suggestions() -> Response:
        return Json(offer.suggestions())

    @routes.get("/download", dependencies=[Depends(may_fetch)])
    async def progress() -> Response:
        return Json(download.view if download else {})

    @routes.post("/download", dependencies=[Depends(may_fetch)])
    async def fetch(request: Request) -> Response:
        nonlocal download
        name = (await read_body(request, NameBody)).name.strip()
        if download is None or download.task.done():
            download = offer.Download(catalog, name)
        elif download.name != name:
            raise APIError(f"{download.name:.200} is being fetched. Wait for it, or cancel it.", status=409)
        return Json(download.view)

    @routes.delete("/download", dependencies=[Depends(may_fetch)])
    async def cancel() -> Response:
        if download:
            download.cancel()
        return Json({})

    return routes


def taken(what: str, name: str) -> APIError:
    """The page then asks the user, and says so in its next request."""
    return APIError(f'You have a {what} named "{name}" already. Replace it?', "name", 409, "exists")


def save_preset(store: Store, body: PresetBody, sampler: Sampler | None, built_in: Mapping[str, Sampler]) -> None:
    """None removes it."""
    name = body.name.strip()
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"A preset's name must be one line of 1 to {_LONGEST_NAME} characters.")
    if name in built_in:
        raise InputError(f"The server has a preset named {name} already. Choose another name.")
    text = None if sampler is None else toml.dumps(sampler)
    if text is not None and store.presets().get(name, text) != text and not body.replace:
        raise taken("preset", name)
    write_preset(store, name, text)


def numbers_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the page's controls can show."""
    return {name: value for name, value in options.items() if type(value) in (int, float)}


def controls(model: Model) -> list[dict[str, Any]]:
    """Under each stage, those in use first, a slider for each keyword that declares a range worth trying."""
    unlisted, current = stage_options(), model.client.options().sampler.options()
    stages = sorted(STAGES.values(), key=lambda stage: (not keywords_of(stage).keys() & current.keys(), stage.rank))
    groups = []
    for stage in stages:
        own = {name: unlisted.pop(name) for name in keywords_of(stage) if name in unlisted}
        sliders = [_slider(name, declared, current.get(name, declared.unset)) for name, declared in own.items()]
        if any(sliders):
            groups.append({"stage": stage.__name__, "sliders": list(filter(None, sliders))})
    return groups


def controlled() -> list[str]:
    """The options that the settings panel owns."""
    numbers = [name for name, declared in stage_options().items() if declared.kind in (int, float)]
    return [*numbers, "max_tokens", "seed"]


def _slider(name: str, declared: Param, value: Any) -> dict[str, Any] | None:
    whole = declared.kind is int
    span = declared.search or ((declared.low or 0, declared.high) if whole and declared.high is not None else None)
    if span is None:
        return None
    ends = [*span, value, *[declared.off] * declared.is_switch, *[0] * (name == "temperature")]
    scale = {"low": min(ends), "high": max(ends), "whole": whole, "least": declared.low, "most": declared.high}
    return {"name": name, "help": declared.help, "value": value, "default": declared.unset, **scale}
