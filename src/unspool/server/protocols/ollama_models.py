"""Ollama's routes that describe the served models, and make set-ups of them. None of them loads one."""

import hashlib
import json
import math
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import Response
from gguf import LlamaFileType
from pydantic import Field, StrictBool
from starlette.concurrency import run_in_threadpool

from unspool.api import setups
from unspool.api.model import Model
from unspool.backends.llamacpp.header import Header, read_header
from unspool.errors import ModelError
from unspool.frontend.request.infill import prefix_tokens
from unspool.hub import ollama
from unspool.hub.setups import Setup
from unspool.server.generation import fields
from unspool.server.generation.encoder import compact
from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http import limits
from unspool.server.http.access import is_from_this_machine
from unspool.server.http.body import Body
from unspool.server.http.errors import APIError
from unspool.server.models import editing
from unspool.server.models.inventory import known_as
from unspool.server.models.pool import ServedModel, weight_bytes
from unspool.server.protocols.ollama import one_line, timestamp

_NEVER = 2**33  # seconds since 1970

routes = Routes()


class Named(Body):
    """A model's name."""

    model: str | None = None
    name: str | None = Field(None, description="Another name for model.")

    @property
    def given(self) -> str:
        return self.model or self.name or ""


class Create(Named):
    """A set-up: a served model with a system prompt, example messages and settings."""

    base: str | None = Field(None, alias="from", description="The name of a served model or set-up.")
    system: str | None = Field(None, max_length=limits.TEXT_CHARACTERS)
    messages: list[dict[str, Any]] | None = Field(None, max_length=limits.MESSAGES)
    parameters: dict[str, Any] | None = None
    template: str | None = Field(None, description="In Go's template language, for plain conversations.")
    files: dict[str, str] | None = Field(None, description="In place of from: the digest of a served GGUF file.")
    stream: StrictBool | None = Field(None, description="Default: true.")


class Copy(Body):
    """A second name for a model or a set-up."""

    source: str
    destination: str


def _tag(served: ServedModel) -> dict[str, Any]:
    """The digest tells files apart, and is not a hash of their content."""
    size, modified = weight_bytes(served.path), _modified(served.path)
    digest = hashlib.sha256(
        f"{served.name} {size} {modified} {served.setup or ''}".strip().encode(errors="replace")
    ).hexdigest()
    named = {"name": served.name, "model": served.name, "digest": digest}
    return named | {"modified_at": timestamp(modified), "size": size, "details": _details(_header(served))}


def _running(served: ServedModel) -> dict[str, Any]:
    info = model.info if isinstance(model := served.loaded, Model) else None
    return _tag(served) | {
        "size": served.size,
        "size_vram": int(min(served.size, served.footprint.gpu)),
        "context_length": info.context if info else getattr(model, "max_tokens", 0),
        "expires_at": timestamp(min(_NEVER, served.last_used + served.keep_alive)),
    }


def _shown(served: ServedModel) -> dict[str, Any]:
    header = _header(served)
    metadata = {key: value for key, value in header.metadata.items() if _is_plain(value)}
    template = str(metadata.pop("tokenizer.chat_template", ""))
    can = {
        "tools": True,
        "vision": served.has_projector,
        "thinking": bool(re.search("think|reasoning", template)),
        "insert": any(map(header.has_string, prefix_tokens())),
    }
    generating = ["completion", *(name for name, is_there in can.items() if is_there)]
    setup = served.setup or Setup(served.name)
    lines = setups.to_instructions(setup)
    parameters = [
        (one.key, json.dumps(one.value) if one.key == "stop" else one.value) for one in lines if one.name == "PARAMETER"
    ]
    if isinstance(model := served.shared.loaded, Model):
        parameters = [("num_ctx", str(model.context)), *(one for one in parameters if one[0] != "num_ctx")]
    return {
        "modified_at": timestamp(_modified(served.path)),
        "template": next((one.value for one in lines if one.name == "TEMPLATE"), template),
        "modelfile": "".join(f"{one}\n" for one in lines),
        "parameters": "\n".join(f"{name} {value}" for name, value in parameters),
        **({"system": setup.system} if setup.system else {}),
        **({"messages": setup.messages} if setup.messages else {}),
        "license": str(metadata.get("general.license", "")),
        "details": _details(header),
        "model_info": metadata | {"general.parameter_count": header.weights_by_type.total()},
        "capabilities": {"model": generating, "embedder": ["embedding"], "reranker": ["reranking"]}[served.kind],
    }


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _details(header: Header) -> dict[str, Any]:
    count = header.weights_by_type.total()
    levels = {kind.value: re.sub("^(MOSTLY|ALL)_", "", kind.name) for kind in LlamaFileType}
    return {
        "parent_model": "",
        "format": "gguf" if header.paths else "",
        "family": header.architecture,
        "families": [header.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": levels.get(header.metadata.get("general.file_type", -1), "unknown"),
    }


def _modified(path: Path | None) -> float:
    return path.stat().st_mtime if path and path.exists() else 0


def _header(served: ServedModel) -> Header:
    return _cached_header(served.path, _modified(served.path))


@lru_cache(256)
def _cached_header(path: Path | None, modified: float) -> Header:
    """Empty for what is not a GGUF file."""
    with suppress(ModelError):
        if path is not None:
            return read_header(path)
    return Header((), {}, frozenset(), Counter())


@routes("GET", "/api/tags")
async def tags(exchange: Exchange) -> Any:
    listing = await exchange.catalog.listing()
    return {"models": await run_in_threadpool(lambda: list(map(_tag, listing)))}


@routes("GET", "/api/ps")
def loaded_models(exchange: Exchange) -> Any:
    return {"models": [_running(one) for one in exchange.catalog.pool.models if one.loaded]}


@routes("POST", "/api/show")
async def show(exchange: Exchange, body: Named) -> Any:
    """404 for a name that is not served. `ollama run` asks this first, and never prints who then answers."""
    return await run_in_threadpool(_shown, await exchange.catalog.find(body.given, None))


@routes("POST", "/api/pull")
async def pull(exchange: Exchange, body: Named) -> Response:
    """Succeeds only for a model that is served already, and downloads nothing."""
    served = known_as(body.given, await exchange.catalog.listing())
    if served is None or served.path is None or not (served.shared.loaded or served.path.exists()):
        message = (
            f"This server does not have {body.given or 'that model':.200}, and a request cannot make it download. On "
            "its machine, run `unspool models fetch NAME`, and start the server with --model NAME."
        )
        raise APIError(message, "model", 403, "model_not_found")
    return one_line({"status": "success"})


def _require_owner(exchange: Exchange) -> None:
    """Set-ups are the files of whoever runs the server, and change what all its clients get."""
    if not is_from_this_machine(exchange.http):
        raise APIError(
            "Set-ups can be changed only from the server's own machine, and not through a proxy.", status=403
        )


@lru_cache(256)
def _digest(path: str, modified: float) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    return ""


async def _with_digest(exchange: Exchange, digest: str) -> ServedModel | None:
    """Ollama's command sends the digest of a FROM that is a file. Only those that are served by their path count."""
    for one in await exchange.catalog.listing():
        if one.name == str(one.path) and await run_in_threadpool(_digest, one.name, _modified(one.path)) == digest:
            return one
    return None


def _not_uploaded() -> APIError:
    return APIError(
        "This server takes no files, so FROM must name a model that it serves, and there can be no ADAPTER. "
        "For others, run `unspool create NAME -f Modelfile` on its machine."
    )


@routes("HEAD", "/api/blobs/{digest}")
async def has_blob(exchange: Exchange, digest: str) -> Response:
    """Whether a served file has this digest."""
    _require_owner(exchange)
    return Response(status_code=200 if await _with_digest(exchange, digest) else 404)


@routes("POST", "/api/blobs/{digest}")
async def add_blob(exchange: Exchange, digest: str) -> Response:
    """Succeeds only for a file that is served already, and stores nothing."""
    _require_owner(exchange)
    async for _ in exchange.http.stream():  # a client that is cut off in mid-upload would not read the answer
        pass
    if not await _with_digest(exchange, digest):
        raise _not_uploaded()
    return Response()


@routes("POST", "/api/create")
async def create(exchange: Exchange, body: Create) -> Response:
    """Keep a set-up of a served model, in place of any set-up of that name. Only from the server's machine."""
    _require_owner(exchange)
    extra, digests = body.model_extra or {}, list((body.files or {}).values())
    of_file = await _with_digest(exchange, digests[0]) if len(digests) == 1 else None
    if (digests and not of_file) or extra.get("adapters") or extra.get("draft_files"):
        raise _not_uploaded()
    for field in ("modelfile", "path", "quantize", "quantization", "remote_host"):
        if extra.get(field):
            raise APIError(f"{field} is not supported here. Send from, with system, messages and parameters.", field)
    if not (base := of_file.name if of_file else body.base):
        raise APIError("from is missing. Name a model that this server has.", "from")
    options, others = ollama.options_of(body.parameters or {})
    left_out = [name for name in others if name in ollama.UNSUPPORTED]
    options |= {name: (body.parameters or {})[name] for name in others if name not in left_out}
    fields.options_of(options, {}, None, "")  # for the server's limits
    if (template := (body.template or "").strip()) and template != ollama.NO_TEMPLATE:
        options["template"] = body.template
    await editing.create(exchange.catalog, body.given, Setup(base, body.system or None, body.messages or (), options))
    profile = (await exchange.catalog.find(body.given, None)).profile
    notes = [f"warning: left out {one}" for one in (*left_out, *(profile.left_out if profile else ()))]
    exchange.ignored += left_out
    if body.stream is False:
        return exchange.json({"status": "success"})
    return Response(
        "".join(compact({"status": one}) + "\n" for one in [*notes, "success"]), media_type="application/x-ndjson"
    )


@routes("POST", "/api/copy")
async def copy(exchange: Exchange, body: Copy) -> Response:
    """Keep a model or a set-up under a second name, as a set-up. Only from the server's machine."""
    _require_owner(exchange)
    await editing.create(exchange.catalog, body.destination, Setup(body.source))
    return Response()


@routes("DELETE", "/api/delete")
async def delete(exchange: Exchange, body: Named) -> Response:
    """Remove a set-up, and never any weights. Only from the server's machine."""
    _require_owner(exchange)
    await editing.remove(exchange.catalog, body.given)
    return Response()
