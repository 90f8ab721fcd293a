"""`unspool.load`: from a name and options to a model."""

import asyncio
import os
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast
from weakref import WeakKeyDictionary

from unspool._utils import extras
from unspool._utils.concurrency import threads
from unspool._utils.concurrency.futures import result_of
from unspool.api import setups
from unspool.api.model import Model
from unspool.api.setups import Profile
from unspool.api.sharing import SharedClient
from unspool.backends.base import Backend
from unspool.backends.contrastive import ContrastiveBackend
from unspool.backends.llamacpp.trials import fingerprint
from unspool.backends.sizing import Needs
from unspool.config.settings import Settings
from unspool.errors import OptionError, UnspoolWarning
from unspool.frontend.request import options as request_options
from unspool.frontend.request.keywords import LoadOptions
from unspool.hub import kinds, names, ollama, resolve
from unspool.hub.store import StoredModel

if TYPE_CHECKING:
    from unspool.backends.llamacpp.loading.plan import Machine, Parts

_open_setups = WeakKeyDictionary[SharedClient, tuple[object, Model]]()
"""For each set-up that is open, the files and settings of its engine, and the model that holds that."""
_sharing = threading.RLock()


def load(source: Any = None, *, tokenizer: Any = None, **options: Unpack[LoadOptions]) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub name such as "owner/name:Q4_K_M", or a set-up by its name.

    Without a `source`, load `UNSPOOL_MODEL` or the default model. A transformers model that is already loaded
    works too, with its `tokenizer`. `options` size the model (`context`, `batch_size`, `threads`, `gpu_layers`,
    ...); any option of `generate` among them becomes a default. They beat a set-up's own, and set-ups of one model
    share its engine if they size it alike.
    """
    if source is None or isinstance(source, str):
        name = names.parse(source)
        if setup := names.expand(name)[1]:
            return _load_setup(name, Profile.of(str(name), setup, options))
    return load_within(None, source, tokenizer, options)


async def load_async(source: Any = None, *, tokenizer: Any = None, **options: Unpack[LoadOptions]) -> Model:
    """`load`, for asyncio. If the wait is cancelled, the load goes on, and the model is closed at its end."""
    loading: Future[Model] = Future()
    work = partial(copy_context().run, load, source, tokenizer=tokenizer, **options)
    threads.start(loading, "unspool-load", partial(threads.fulfil, loading, work))
    try:
        return await result_of(loading)
    except asyncio.CancelledError:
        loading.add_done_callback(lambda done: None if done.exception() else done.result().close())
        raise


def _load_setup(name: names.ModelName, profile: Profile) -> Model:
    """On the engine of one that is open, if that has the same files and settings. The last to close closes it."""
    settings = Settings(**profile.settings)
    found = locate(name, settings)
    key = fingerprint(*filter(os.path.exists, filter(None, [found.path, settings.lora]))), settings

    with _sharing:
        owners = (owner for other, owner in _open_setups.values() if other == key and owner.client.engine.is_open)
        owner = next(owners, None) or load_within(None, found, None, profile.settings)
        model = owner.view(profile)
        client = cast(SharedClient, model.client)
        _open_setups[client], client.on_close = (key, owner), _release
    return model


def _release(client: SharedClient) -> None:
    with _sharing:
        _, owner = _open_setups.pop(client, (None, None))
        if owner and all(other is not owner for _, other in _open_setups.values()):
            owner.close()


def load_within(memory_limit: int | None, source: Any, tokenizer: Any, options: Mapping[str, Any]) -> Model:
    """`load`, for a server whose budget has so many bytes for the model."""
    if isinstance(source, tuple) and len(source) == 2:
        source, tokenizer = source
    loaded = hasattr(source, "config") and hasattr(source, "forward")
    settings, defaults = split_options(options, "transformers" if loaded else "llama.cpp", memory_limit)
    template = setups.read_template(settings.template)
    if loaded:
        name, backend = "", _wrap(source, tokenizer, settings)
    else:  # a server has found its files already, and must fetch nothing
        found = source if isinstance(source, StoredModel) else locate(names.parse(source), settings)
        name, backend = found.name, _open_stored(found, settings)
    try:
        backend = _with_contrast_model(settings, backend)
        small = _draft_model(settings, backend)
    except BaseException:
        backend.close()
        raise
    return Model(backend, defaults, template, name, small)


def split_options(
    options: Mapping[str, Any], backend: str = "llama.cpp", memory_limit: int | None = None
) -> tuple[Settings, dict[str, Any]]:
    """The settings among the options of `load`, and the checked defaults for requests."""
    settings, defaults = setups.split(options)
    checked = Settings(**{"backend": backend, **settings}, memory_limit=memory_limit)
    request_options.resolve({}, defaults)
    return checked, defaults


def model_needs(found: StoredModel, settings: Settings, room: "Machine") -> Needs:
    """What a GGUF model would take if it had the `room` to itself. Raises if it is unusable, or over its budget."""
    from unspool.backends.llamacpp.loading import bench_results, loader, plan

    with ollama.explaining_layout(found.name, found.path):
        parts = loader.examine(found.path, settings, found.projector)
    companions = _companions(settings)
    planned = plan.plan_model(parts, bench_results.applied(settings, parts.header), room, companions)
    return Needs([path for one in (parts, *companions) for path in one.paths], planned.footprint)


def _companions(settings: Settings) -> list["Parts"]:
    from unspool.backends.llamacpp.loading.loader import examine

    given, plain = filter(None, [settings.contrast_model, settings.draft_model]), _for_companion(settings)
    return [examine(locate(names.parse(name), plain).path, plain) for name in given]


def _for_companion(settings: Settings) -> Settings:
    """Its memory has been counted with the larger model's."""
    mmproj: Any = False if settings.backend == "llama.cpp" else None
    return replace(
        settings, lora=None, mmproj=mmproj, mtp=False, draft_model=None, contrast_model=None, memory_limit=None
    )


def locate(name: names.ModelName, settings: Settings) -> StoredModel:
    """Its files for the chosen backend, fetched and converted if need be."""
    if settings.backend == "llama.cpp":
        return replace(resolve.gguf_for(name), name=str(name))
    extras.require("transformers", "The transformers backend")
    return StoredModel(str(name), "", resolve.folder_for(name, code=settings.trust_remote_code))


def _draft_model(settings: Settings, target: Backend) -> Backend | None:
    if settings.draft_model is None:
        return None
    with warnings.catch_warnings(action="ignore", category=UnspoolWarning):  # its drafts are verified anyway
        sizes = {"cache_tokens": target.info.context, "max_sequences": 1, "batch_size": target.info.batch_size}
        return _smaller("draft_model", settings, target, **sizes)


def _with_contrast_model(settings: Settings, target: Backend) -> Backend:
    if settings.contrast_model is None:
        return target
    sizes = {name: getattr(target.info, name) for name in ("cache_tokens", "max_sequences", "batch_size")}
    small = _smaller("contrast_model", settings, target, **sizes)
    if short := [name for name, size in sizes.items() if getattr(small.info, name) < size]:
        small.close()
        raise OptionError(f"contrast_model can have a {short[0]} of only {getattr(small.info, short[0])}. Pass that.")
    return ContrastiveBackend(target, small)


def _smaller(option: str, settings: Settings, target: Backend, **sizes: Any) -> Backend:
    name = names.parse(getattr(settings, option))
    plain = replace(_for_companion(settings), context=target.info.context, **sizes)
    small = _open_stored(locate(name, plain), plain)
    ours, theirs = target.tokenizer, small.tokenizer
    # Models of one family often differ in how far their vocabulary is padded.
    if theirs.size > ours.size or any(ours.piece(t) != theirs.piece(t) for t in range(0, theirs.size * 9 // 10, 97)):
        small.close()
        raise OptionError(f"{option} {name.place} has another vocabulary. Choose a smaller model of the same family.")
    return small


def _open_stored(found: StoredModel, settings: Settings) -> Backend:
    if settings.backend != "llama.cpp":
        return _open_folder(found.name, found.path, settings)
    from unspool.backends.llamacpp.loading.loader import open_gguf

    companions = _companions(settings)
    with ollama.explaining_layout(found.name, found.path):
        return open_gguf(found.path, settings, found.projector, companions)


def _open_folder(name: str, folder: Path, settings: Settings) -> Backend:
    config = kinds.read_settings(folder / "config.json")
    kinds.require_causal(name, config)
    from unspool.backends.transformers import loader

    if not settings.trust_remote_code and not loader.knows(config.get("model_type")):
        kinds.require_no_code(name, config)
    return loader.open_folder(folder, settings)


def _wrap(model: Any, tokenizer: Any, settings: Settings) -> Backend:
    if settings.backend != "transformers":
        raise OptionError("A model that is already loaded runs only on the transformers backend. Leave backend out.")
    from unspool.backends.transformers.loader import open_loaded

    kinds.require_causal(type(model).__name__, model.config.to_dict())
    return open_loaded(model, tokenizer, settings)
