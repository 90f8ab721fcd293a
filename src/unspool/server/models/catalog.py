"""Which models a server offers, and under which names. A request's name is only ever compared with these."""

import asyncio
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from unspool._utils.concurrency.futures import result_of
from unspool._utils.system.machine import free_memory
from unspool.api.loading import load_within, model_needs, split_options
from unspool.api.model import EmbedderOption, Model
from unspool.backends.sizing import Needs
from unspool.config.settings import Settings
from unspool.embedding.loading import DEFAULT_EMBEDDER, encoder_needs, open_encoder
from unspool.embedding.models import Embedder
from unspool.errors import UnspoolError, UnspoolWarning
from unspool.hub import choosing, names, ollama, resolve
from unspool.hub.names import ModelName
from unspool.hub.setups import key_of
from unspool.hub.store import UNTAGGED, ModelFolder, StoredModel
from unspool.server.http.errors import APIError
from unspool.server.models.inventory import Inventory, aliases_of, known_as, settings_for
from unspool.server.models.pool import Kind, Loaded, ModelPool, ServedModel

if TYPE_CHECKING:
    from unspool.backends.llamacpp.loading.plan import Machine

_SHARE = 0.8
_REMEDIES = {
    "model": "",
    "embedder": " Start the server with --embedder default, or use `unspool embed`.",
    "reranker": " Start the server with --reranker default.",
}


@dataclass(frozen=True)
class Sources:
    """What a server is started with."""

    models: Sequence[str] = ()
    embedders: Sequence[str] = ()
    rerankers: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Checked options for every request."""
    budget: float | None = None
    """Bytes, in RAM and on GPUs together. By default, most of the RAM that is free at the start, and the GPUs'."""
    may_use_kept_embedder: bool = True
    """For recall, if none is named."""


class Catalog:
    """The models that a server offers: which one a name means, how each is loaded, and the pool that holds them."""

    def __init__(self, sources: Sources) -> None:
        """Requests wait until `start` has ended."""
        self.defaults = sources.defaults
        self._ram = free_memory()
        budgets = (sources.budget, math.inf) if sources.budget else (math.inf, _SHARE * self._ram)
        self.pool = ModelPool((), *budgets, self._free_gpu_memory)
        self.started: Future[None] = Future()
        self._embedder: EmbedderOption | ServedModel = None
        self._sources = sources
        self._is_gguf = sources.settings.get("backend", "llama.cpp") == "llama.cpp"
        offers_all = self._is_gguf and len(sources.models) != 1  # with exactly one named, every name means that one
        self._inventory = Inventory(self.pool, self._served, sources.settings, self.defaults, offers_all=offers_all)

    @classmethod
    def of(cls, model: Model, embedder: EmbedderOption) -> "Catalog":
        """For models that the caller has loaded, and will close."""
        catalog = cls(Sources([model.name], defaults=model.client.defaults))
        catalog._embedder = embedder
        given: dict[Kind, object] = {"model": model, "embedder": embedder}
        for kind, one in given.items():
            if isinstance(one, Model | Embedder):
                aliases = aliases_of(one.name, StoredModel(one.name, "", one.path))
                catalog.pool.models.append(ServedModel(one.name, kind, one.path, None, aliases=aliases, loaded=one))
        catalog.started.set_result(None)
        return catalog

    @property
    def embedder(self) -> EmbedderOption:
        """For recall."""
        if not isinstance(self._embedder, ServedModel):
            return self._embedder
        return loaded if isinstance(loaded := self.pool.current(self._embedder), Embedder) else None

    def start(self) -> None:
        """Fetch all that was named, and load the first model that can be. Raises if none can."""
        try:
            self._start()
        finally:
            self.started.set_result(None)

    def close(self) -> None:
        self.pool.close()

    async def find(self, name: str | None, kind: Kind | None = "model", *, or_only_model: bool = False) -> ServedModel:
        """Without a name, the first. Where only one model that writes text was named, any name stands for that one.

        That is not so for an encoder, whose vectors get stored, or for `kind` None, unless with `or_only_model`.
        """
        await self._wait()
        if self._inventory.is_stale or key_of(name or "") in self._inventory.refusals:
            await asyncio.to_thread(self._inventory.scan)
        return self._find(name, kind, or_only_model=or_only_model)

    def defaults_for(self, name: str | None) -> Mapping[str, Any]:
        """The server's options for every request, over those of the set-up that has this name."""
        with suppress(APIError):
            if self.started.done() and self._inventory.is_stale:
                self._inventory.scan()
            if profile := self._find(name, "model").profile:
                return profile.defaults
        return self.defaults

    def _find(self, name: str | None, kind: Kind | None, *, or_only_model: bool = False) -> ServedModel:
        models = [one for one in self.pool.models if kind in (None, one.kind) and one.is_listed]
        found = known_as(name or "", models)
        named = [one for one in models if one.is_named and one.kind == (kind or "model")]
        is_refused = key_of(name or "") in self._inventory.refusals  # no other model answers in a set-up's place
        takes_any_name = len(named) == 1 and (kind == "model" or or_only_model)
        if named and not (found or is_refused) and (not name or takes_any_name):
            found = next((one for one in named if not one.has_failed), named[0])
        if refusal := self._inventory.refusals.get(key_of(found.name if found else name or "")):
            raise APIError(refusal, "model", 404, "model_not_found")
        if found:
            return found
        listed = f" It has: {', '.join(one.name for one in models)}." if models else _REMEDIES[kind or "model"]
        message = f"This server has no {kind or 'model'} {name or '':.200}".rstrip()
        raise APIError(f"{message}.{listed}", "model", 404, "model_not_found")

    async def listing(self) -> list[ServedModel]:
        """With any that have come to this machine since the start."""
        await self._wait()
        await asyncio.to_thread(self._inventory.scan)
        return [one for one in self.pool.models if one.is_listed]

    async def fetch(self, name: str, watch: resolve.Watch) -> ServedModel:
        """Download a model from the hub, and offer it."""

        def fetch() -> ServedModel:
            wanted = _hub_name(name)
            return self._inventory.add_fetched(str(wanted), resolve.gguf_for(wanted, "any", watch))

        await self._wait()
        return await asyncio.to_thread(fetch)

    async def _wait(self) -> None:
        if not self.started.done():
            await result_of(self.started)

    def _start(self) -> None:
        sources = self._sources
        named: list[tuple[Kind, str | None]] = [("model", one) for one in dict.fromkeys(sources.models) or [None]]
        named += [("embedder", one) for one in sources.embedders]
        named += [("reranker", one) for one in sources.rerankers]
        self._inventory.add_named(named)
        self._load_embedder()
        *others, last = (one for one in self.pool.models if one.kind == "model" and one.is_named)
        if not any(map(self._try, others)):
            self.pool.preload(last)
        for served in self.pool.models:
            if served.path is None and not served.has_failed:  # this only says why it was not found
                self._try(served)
        self._inventory.scan()

    def _try(self, served: ServedModel) -> bool:
        try:
            self.pool.preload(served)
        except UnspoolError as error:
            warnings.warn(f"Requests for {served.name} will fail. {error}", UnspoolWarning, stacklevel=2)
        return served.shared.loaded is not None

    def _load_embedder(self) -> None:
        """Recall's, which stays loaded: the first that was named, or else the default if it needs no download."""
        served = next((one for one in self.pool.models if one.kind == "embedder"), None)
        if served is not None:
            if self._try(served):
                self._embedder, served.is_pinned = served, True
        elif self._sources.may_use_kept_embedder and (kept := ModelFolder(DEFAULT_EMBEDDER).find(UNTAGGED)):
            self._embedder = kept.path

    def _served(self, kind: Kind, name: str, found: StoredModel, settings: Mapping[str, Any]) -> ServedModel:
        is_gguf = settings.get("backend", "llama.cpp") == "llama.cpp"
        return ServedModel(
            name,
            kind,
            found.path,
            partial(self._open, kind, found, settings),
            settings=settings,
            has_projector=bool(settings.get("mmproj", found.projector)),
            measure=partial(self._needs, kind, found, settings) if is_gguf else None,
        )

    def _open(self, kind: Kind, found: StoredModel, settings: Mapping[str, Any]) -> Loaded:
        if kind == "model":
            return load_within(self._limit(), found, None, {**settings, **self.defaults})
        with ollama.explaining_layout(found.name, found.path):
            return open_encoder(found.path, Settings(**settings), reranker=kind == "reranker")

    def _needs(self, kind: Kind, found: StoredModel, given: Mapping[str, Any]) -> Needs:
        settings, _ = split_options(given, memory_limit=self._limit())
        if kind == "model":
            return model_needs(found, settings, self._machine)
        return encoder_needs(found.path, settings, self._machine)

    def _limit(self) -> int | None:
        """What a given budget leaves for one model, beside recall's embedder."""
        pinned = (one for one in self.pool.models if one.is_pinned and one.has_room)
        budget = self._sources.budget
        return int(min(budget, 2**62) - sum(one.footprint.total for one in pinned)) if budget else None

    @cached_property
    def _machine(self) -> "Machine":
        """As it was before any model was loaded."""
        from unspool.backends.llamacpp.loading import gpus, plan

        return plan.Machine(self._ram, gpus.usable(Settings(**settings_for("embedder", self._sources.settings))))

    def _free_gpu_memory(self) -> float:
        if not self._is_gguf:
            return math.inf
        from unspool.backends.llamacpp.loading import gpus

        return gpus.free_memory(gpus.usable(Settings(**settings_for("embedder", self._sources.settings))))


def _hub_name(given: str) -> ModelName:
    """A short name or a hub's, which is never read as a path."""
    if repo := choosing.repo_of(given.strip()):
        return ModelName(repo, None)
    if found := names.on_hub(given):
        return found
    advice = choosing.on_the_hub(given) if re.fullmatch(r"[\w.:-]{1,100}", given) else "Give one as OWNER/NAME."
    raise APIError(f"{given!r:.100} is neither a short name nor a hub repository. {advice}", "model", 404)
