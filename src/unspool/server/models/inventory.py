"""Finds what a server has to offer: the models that it was started with, those on its machine, and their set-ups."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from unspool.api.loading import locate
from unspool.api.setups import Profile
from unspool.backends.llamacpp.header import read_header
from unspool.config.settings import OF_ONE_MODEL, Settings
from unspool.embedding.loading import DEFAULT_EMBEDDER, DEFAULT_RERANKER, embedder_name
from unspool.errors import InputError, ModelError, UnspoolError
from unspool.hub import choosing, names, ollama, resolve, setups
from unspool.hub.setups import Setup, key_of
from unspool.hub.store import StoredModel
from unspool.server.models.pool import Kind, ModelPool, ServedModel

_ENCODER_SETTINGS = ("threads", "gpu_layers", "main_gpu", "kernels")
_DEFAULTS = {"embedder": DEFAULT_EMBEDDER, "reranker": DEFAULT_RERANKER}


class Inventory:
    """Keeps a pool's list of models in step with the machine. It loads none, and is safe from any thread."""

    def __init__(
        self,
        pool: ModelPool,
        new_engine: Callable[[Kind, str, StoredModel, Mapping[str, Any]], ServedModel],
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
        *,
        offers_all: bool,
    ) -> None:
        """`new_engine` knows how weights are loaded. Without `offers_all`, only what is named is, with its set-ups."""
        self.refusals: dict[str, str] = {}
        """Why a set-up is not served, by the key of its name."""
        self._pool, self._new_engine = pool, new_engine
        self._settings, self._defaults, self._offers_all = settings, defaults, offers_all
        self._lock = threading.RLock()
        self._setups_seen: object = None

    @property
    def is_stale(self) -> bool:
        """Whether a set-up has changed since the last scan."""
        return setups.state() != self._setups_seen

    def add_named(self, named: Sequence[tuple[Kind, str | None]]) -> None:
        """They are fetched if need be. One that cannot be found is listed all the same, and says why when it loads."""
        with self._lock:
            for at, (kind, given) in enumerate(named):
                self._offer_named(kind, given, is_first=not at)

    def add_fetched(self, name: str, found: StoredModel) -> ServedModel:
        with self._lock:
            served = self._offer_weights(name, found)
            self.scan()
        return served

    def scan(self) -> None:
        """Add what has come to the machine, and drop what has left it and is not in use."""
        with self._lock:
            state, kept = setups.state(), resolve.kept_models() if self._offers_all else []
            for found in kept:
                with suppress(UnspoolError):
                    if not ollama.keeps(found.path):
                        self._offer_weights(found.name, found)
            theirs = [one.name for one in kept if ollama.keeps(one.path)]
            wanted = {key_of(name): name for name in [*theirs, *setups.paths()]}
            refusals = {key: said for key, name in wanted.items() if (said := self._offer_setup(name))}
            paths, names_left = {one.path for one in kept}, wanted.keys() - refusals

            def is_offered(one: ServedModel) -> bool:
                is_there = key_of(one.name) in names_left if one.base else one.path in paths or not self._offers_all
                return one.is_listed and (one.is_named or is_there)

            staying = {each for one in self._pool.models if is_offered(one) for each in (one, one.shared)}
            self._pool.models = [one for one in self._pool.models if one in staying or one.loaded or one.num_users]
            self._setups_seen, self.refusals = state, refusals

    def _offer_named(self, kind: Kind, given: str | None, *, is_first: bool) -> None:
        settings, source = settings_for(kind, self._settings, is_first=is_first), given
        if kind != "model" and given == "default":
            source = _DEFAULTS[kind]
        elif kind == "embedder":
            source = str(embedder_name(given))
        try:
            name = names.parse(source)
            setup = names.expand(name)[1] if kind == "model" else None
            found = (
                locate(name, Settings(**Profile.of(str(name), setup, settings).settings))
                if kind == "model"
                else resolve.gguf_for(name, "encode")
            )
            if setup:
                served = self._of_setup(str(name), setup, found, settings)
        except (ModelError, InputError) as error:
            self._pool.models.append(ServedModel(source or names.DEFAULT_MODEL, kind, None, partial(_raise, error)))
            return
        if setup:
            self._pool.models.append(served)
        elif (served := self._engine_for(kind, str(name), found, settings)).is_listed:  # it has two names
            served.aliases |= aliases_of(str(name), found, given or "") | {key_of(str(name))}
            return
        served.name, served.aliases = str(name), aliases_of(str(name), found, given or "")
        served.is_named = served.is_listed = True

    def _offer_weights(self, name: str, found: StoredModel) -> ServedModel:
        same = (one for one in self._pool.models if one.path == found.path and one.is_listed and not one.base)
        if (served := next(same, None)) is None:
            kind = _kind_of(found)
            served = self._engine_for(kind, name, found, settings_for(kind, self._settings))
            served.name, served.aliases, served.is_listed = name, aliases_of(name, found), True
        return served

    def _offer_setup(self, name: str) -> str | None:
        """Add one of ours or Ollama's, or replace it if it has changed. Returns why that cannot be done."""
        same = [one for one in self._pool.models if one.is_listed and key_of(one.name) == key_of(name)]
        if any(one.is_named and not one.base for one in same):
            return None
        old = next((one for one in same if one.base), None)
        first = next(one for one in self._pool.models if one.is_named)
        try:
            served = self._read_setup(old.name if old else name, is_first=old is first)
        except UnspoolError as error:
            return str(error)
        if old is None:
            served.is_named = False
            self._pool.models = [*self._pool.models, served]
        elif (old.profile, old.base) != (served.profile, served.base):
            served.is_named, served.aliases = old.is_named, old.aliases
            self._pool.models = [served if one is old else one for one in self._pool.models]
        return None

    def _read_setup(self, name: str, *, is_first: bool) -> ServedModel:
        own = setups.find(name)
        if own and (given := known_as(own.model, self._pool.models)) and not given.shared.open:
            if {"lora", "mmproj"} & own.options.keys():  # the caller has loaded it, and it cannot be loaded again
                raise ModelError(f"{name} needs its model loaded with other files. Serve it with `unspool serve`.")
            return _sharing(given.shared, Profile.of(name, own, self._defaults))
        setup = names.expand(parsed := names.parse(name))[1] or Setup(str(parsed))
        same = (one for one in self._pool.models if one.name in (name, setup.model))
        folder = next((StoredModel(name, "", one.path) for one in same if one.path and one.path.is_dir()), None)
        if (found := folder or resolve.at_hand(parsed)) is None:
            raise ModelError(f"The model of {name} is not on this machine. Run `unspool models fetch {name}` there.")
        if not (self._offers_all or any(one.path == found.path for one in self._pool.models)):
            raise ModelError(f"{name} is a set-up of {setup.model}, which is not served. Add --model {name}.")
        return self._of_setup(name, setup, found, settings_for("model", self._settings, is_first=is_first))

    def _of_setup(self, name: str, setup: Setup, found: StoredModel, flags: Mapping[str, Any]) -> ServedModel:
        """The server's flags beat the set-up, but for those that were meant for its model, such as --lora."""
        if (kind := "model" if found.path.is_dir() else _kind_of(found)) != "model":
            base = self._engine_for(kind, name, found, settings_for(kind, self._settings))
            return _sharing(base, Profile(name, setup))
        profile = Profile.of(name, setup, {**flags, **self._defaults})
        plain = (one.settings for one in self._pool.models if one.path == found.path and one.is_named and not one.base)
        return _sharing(self._engine_for(kind, name, found, {**next(plain, {}), **profile.settings}), profile)

    def _engine_for(self, kind: Kind, name: str, found: StoredModel, settings: Mapping[str, Any]) -> ServedModel:
        """The one that has these weights and settings, or else a new one that is not listed."""
        for served in self._pool.models:
            if not served.base and (served.path, served.settings) == (found.path, settings):
                return served
        served = self._new_engine(kind, name, found, settings)
        served.is_named = served.is_listed = False
        self._pool.models = [*self._pool.models, served]
        return served


def settings_for(kind: Kind, given: Mapping[str, Any], *, is_first: bool = False) -> dict[str, Any]:
    """Those of a server's settings that apply to one of its models."""
    if kind != "model":
        return {name: given[name] for name in _ENCODER_SETTINGS if name in given}
    return {name: value for name, value in given.items() if is_first or name not in OF_ONE_MODEL}


def known_as(name: str, models: Sequence[ServedModel]) -> ServedModel | None:
    """The listed one of that name, a set-up before a model, or else one with that alias."""
    key, models = key_of(name), [one for one in models if one.is_listed]
    exact = (one for one in sorted(models, key=lambda one: not one.base) if key_of(one.name) == key)
    return next(exact, None) or next((one for one in models if key in one.aliases), None)


def _sharing(base: ServedModel, profile: Profile) -> ServedModel:
    served = ServedModel(profile.name, base.kind, base.path, None, base=base, profile=profile)
    served.settings, served.has_projector = base.settings, base.has_projector
    return served


def aliases_of(name: str, found: StoredModel, given: str = "") -> frozenset[str]:
    """Our tags name quantisations of one model. Ollama's name different models, so they cannot be left out."""
    untagged, last = "" if ollama.keeps(found.path) else name.rpartition(":")[0], os.path.basename(name)
    spellings = (given, untagged, last, os.path.basename(untagged), last.removesuffix(".gguf"))
    short = (one.name for one in choosing.KNOWN if one.repo in (name, untagged))
    return frozenset(filter(None, map(key_of, (*spellings, *short, found.tag and f"{name}:{found.tag}"))))


def _kind_of(found: StoredModel) -> Kind:
    header = read_header(found.path)
    return "reranker" if header.is_reranker else "embedder" if header.is_encoder else "model"


def _raise(error: UnspoolError) -> NoReturn:
    raise type(error)(str(error))
