"""Lending a server's model to a command, if that gives what a load would."""

import argparse
import asyncio
import contextvars
import secrets
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from unspool.api.info import ModelInfo
from unspool.api.model import Model
from unspool.api.setups import Profile
from unspool.config.params import params_of
from unspool.config.settings import Settings
from unspool.errors import ModelError, UnspoolError
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.options import Options
from unspool.hub import names, resolve
from unspool.server.generation.service import Service
from unspool.server.http.errors import APIError
from unspool.server.http.request_log import LOG, RequestRecord
from unspool.server.models.inventory import known_as
from unspool.server.models.pool import ServedModel

T = TypeVar("T")

_SIZES = {
    "context", "batch_size", "threads", "gpu_layers", "cpu_experts", "main_gpu", "cache_tokens", "max_sequences",
    "micro_batch", "draft_model", "mtp", "disk_cache",
}  # fmt: skip
"""The settings that the server may choose where the user did not. All others change a model's answers."""
_DEFAULT_CONTEXT = 32768
_MARKUP = 64  # tokens that a template puts around one message, at most
_SALT = "terminal"  # which no HTTP client can give, since theirs are hashed


class Unlike(UnspoolError):
    """The server has the model, but not as it was asked for. The message says how they differ."""


class Lender:
    """The models that one visitor has from a server. They stay loaded until it is closed."""

    def __init__(self, service: Service) -> None:
        self.has_lent = False
        self._service = service
        self._runner, self._leases = asyncio.Runner(), AsyncExitStack()
        self._uncounted: list[RequestRecord] = []

    def find(self, name: str | None) -> ServedModel | None:
        """By any name that it is served or could be loaded under. Without one, the server's first."""
        catalog = self._service.catalog
        if name is None:
            return self._await(catalog.find(None))
        found = known_as(name, self._await(catalog.listing()))
        with suppress(UnspoolError):
            if found is None and names.expand(parsed := names.parse(name))[1] is None:  # a set-up is not its weights
                found = next(iter(self._engines(parsed)), None)
        return found

    def described(self, name: str | None, options: Mapping[str, Any]) -> tuple[str, ModelInfo, bool] | None:
        """For a client of the HTTP API: a model's name there, its facts, and whether it sees images."""
        served = self.find(name)
        if served is None or served.kind != "model" or _difference(options, served, options):
            return None
        info = self._leased(served).info
        _ = info.tool_format  # which needs the model
        self._await(self._leases.aclose())
        self.has_lent = options.get("context", info.context) == info.context
        return (served.name, info, served.has_projector) if self.has_lent else None

    def model(self, source: str | Path | None, options: Mapping[str, Any], command: argparse.Namespace) -> Model:
        """What `load` would give, but on the server's engine. Closing it ends only its own replies."""
        name = names.parse(source)
        profile = Profile.named(name, options)
        if not self._service.catalog.started.done() or not (engines := self._engines(name)):  # it may be downloading
            raise ModelError(f"This server does not have {name}.")
        asked, deciding = profile.settings, {*profile.settings, *params_of(Settings).keys() - _SIZES}
        served = next((one for one in engines if not _difference(asked, one, deciding)), engines[0])
        if setting := _difference(asked, served, deciding):
            raise Unlike(f"the server has another --{setting.replace('_', '-')}")
        if command.no_save and served.settings.get("disk_cache"):
            raise Unlike("the server keeps prompts on disk, and --no-save stores nothing")
        model = self._leased(served).view(replace(profile, defaults={"cache_salt": _SALT, **profile.defaults}))
        if not _has_room(model, asked.get("context"), served.settings, command):
            raise Unlike(f"the server has --context {model.context}. To use the server's, give that too")
        self.has_lent = True
        return self._watched(model, served)

    def cancel(self) -> None:
        """From any thread."""
        for record in self._uncounted.copy():
            record.replies[0].cancel()

    def count(self, *, only_ended: bool = True) -> None:
        """Put replies into the server's log and metrics."""
        for record in [one for one in self._uncounted if one.replies[0].done or not only_ended]:
            self._uncounted.remove(record)
            self._service.metrics.count(record.replies[0], record.arrived)
            LOG.info(record.line({"method": "TERMINAL", "path": "/"}))

    def close(self) -> None:
        self.count(only_ended=False)
        self._await(self._leases.aclose())
        self._runner.close()

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        """Not on the caller's behalf, since the server's own paths are relative to its own directory."""
        try:
            return self._runner.run(work, context=contextvars.Context())
        except APIError as error:
            raise ModelError(str(error)) from None

    def _leased(self, served: ServedModel) -> Model:
        model: Model = self._await(self._leases.enter_async_context(self._service.catalog.pool.leased(served)))
        return model

    def _engines(self, name: names.ModelName) -> list[ServedModel]:
        """Those with the very file that `load` would open, the loaded ones first."""
        found = resolve.at_hand(name)
        every = {one.shared: None for one in self._await(self._service.catalog.listing()) if one.kind == "model"}
        same = (one for one in every if found and one.path and _is_same(one.path, found.path))
        return sorted(same, key=lambda one: not one.loaded)

    def _watched(self, model: Model, served: ServedModel) -> Model:
        client, new_reply = model.client, model.client.new_reply

        def noted(options: Options, *, held: bool = False) -> Reply:
            reply = new_reply(options, held=held)
            if held:  # it is a chat's turn, and no summary
                self._uncounted.append(RequestRecord(secrets.token_hex(12), served.name, [reply], status=200))
            return reply

        vars(client)["new_reply"] = noted
        return model


def _difference(asked: Mapping[str, Any], served: ServedModel, among: Iterable[str]) -> str | None:
    """The first setting that it does not have as asked. A context that it chose itself is known only once it loads."""
    wanted, has = Settings(**asked), contextvars.Context().run(Settings, **served.settings)
    known = sorted(name for name in among if name != "context" or has.context)
    return next((name for name in known if getattr(wanted, name) != getattr(has, name)), None)


def _is_same(path: Path, other: Path) -> bool:
    with suppress(OSError):
        return path.samefile(other)
    return False


def _has_room(model: Model, asked: int | None, has: Mapping[str, Any], command: argparse.Namespace) -> bool:
    """A server that was given a smaller context than the default serves only a single prompt that is well within it."""
    if asked is not None:
        return asked == model.context
    usual = min(model.info.trained_context or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
    if model.context >= usual or not (has.get("context") or has.get("cache_tokens")):
        return True
    brings = ("latest", "resume", "load", "document", "image", "collection")
    if not getattr(command, "prompt", None) or any(getattr(command, one) for one in brings):
        return False
    text = " ".join(str(one["content"]) for one in model.chat(command.system).messages) + command.prompt
    reply = int(command.max_tokens[-1]) if command.max_tokens else -1
    return len(model.tokenize(text)) + _MARKUP + (reply if reply >= 0 else model.context // 2) <= model.context
