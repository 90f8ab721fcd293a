"""What a request may change of the models on the server's machine: it can name no file, and remove no weights."""

import asyncio
from dataclasses import replace

from unspool.api import setups as making
from unspool.config.aliases import keyword
from unspool.frontend.request.options import request_options
from unspool.hub import go_template, names, resolve, setups
from unspool.hub.setups import Setup
from unspool.sampling import Sampler
from unspool.server.http import limits
from unspool.server.http.errors import APIError
from unspool.server.models.catalog import Catalog
from unspool.server.models.inventory import known_as
from unspool.server.models.pool import ServedModel

_SIZES = ("context", "batch_size", "threads", "gpu_layers", "main_gpu")
_MOST_SETUPS = 1000


async def create(catalog: Catalog, name: str, setup: Setup) -> None:
    """Keep a set-up of a served model."""
    base, taken = await catalog.find(setup.model or "none", None), known_as(name, await catalog.listing())
    await asyncio.to_thread(_create, name, setup, base, taken)


async def remove(catalog: Catalog, name: str) -> None:
    """Remove a set-up."""
    await asyncio.to_thread(_remove, name, known_as(name, await catalog.listing()))


def _create(name: str, setup: Setup, base: ServedModel, taken: ServedModel | None) -> None:
    """`base` is the model that it names, and `taken` the one that goes by its own name, if any."""
    name, known = setups.checked_name(name), request_options()
    if not setups.known_as(name):
        if taken or _is_on_this_machine(name):
            raise APIError(f"{name} is a model's name, which a set-up would hide. Choose another.", "model", 409)
        limits.at_most(len(setups.paths()) + 1, _MOST_SETUPS, "This machine", "set-ups")
    if base.path is None:
        raise APIError(f"{base.name} was not found when the server started. Name another model.", "from", 404)
    for given, value in setup.options.items():
        option = keyword(given)
        is_plain = option in _SIZES or (option in known and known[option].kind is not object and option != "preset")
        is_text = option == "template" and isinstance(value, str) and go_template.is_go(value)
        if not (is_plain or is_text or isinstance(value, Sampler)):
            raise APIError(f"A request cannot set {given:.60} so. Use `unspool create` on the server's machine.")
    making.create(name, replace(setup, model=base.name), is_known=True)


def _is_on_this_machine(name: str) -> bool:
    """Served or not. A hub repository's name counts without its tag too."""
    key = setups.key_of(name)
    kept = (setups.key_of(one.name) for one in resolve.kept_models())
    return key == names.DEFAULT_MODEL.lower() or any(
        key in (one, one.rpartition(":")[0] * ("/" in one)) for one in kept
    )


def _remove(name: str, served: ServedModel | None) -> None:
    if not setups.known_as(name):
        if served is None:
            raise APIError(f"There is no set-up {name:.200}.", "model", 404, "model_not_found")
        message = f"{served.name} is a model, and a request can remove only a set-up. Use `unspool models remove`."
        raise APIError(message, "model", 403)
    if served and served.is_named and served.base:
        raise APIError(f"The server was started with {name}. Stop it before you remove that.", "model", 409)
    setups.remove(name)
