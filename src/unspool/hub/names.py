"""What a model's name means: a path, a hub repository, one of Ollama's models, or a set-up."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from unspool._utils.concurrency import caller
from unspool._utils.files import StrPath
from unspool.errors import ModelError, suggest
from unspool.hub import choosing, ollama, setups
from unspool.hub.setups import Setup
from unspool.hub.store import UNTAGGED, ModelFolder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://(?:models/)?)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/(?P<page>tree|blob|resolve|raw)/)(?P<revision>\w[\w.-]*))?(?:/(?P<path>[^:?#]*))?",
    re.ASCII | re.IGNORECASE,
)
_OLLAMA_PAGE = re.compile(r"(?:(?:https?://)?(?:www\.)?ollama\.com/|ollama://)(?:library/)?")
_TAG = re.compile(r"\w[\w.-]*", re.ASCII)


class ModelName(NamedTuple):
    """What a user's name for a model asks for."""

    place: Path | str
    """A file or folder on this machine, a hub repository with perhaps "@revision", a name in Ollama, or a set-up's."""
    tag: str | None
    """A quantisation, or the path of a GGUF file in the repository."""

    def __str__(self) -> str:
        return ":".join(map(str, filter(None, self)))


def parse(source: StrPath | None) -> ModelName:
    if source is None:
        source = caller.environment().get("UNSPOOL_MODEL") or DEFAULT_MODEL
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ModelError(f"{source!r:.60} is not a model. Pass a GGUF file, a model's folder, or 'owner/name'.")
    if isinstance(source, str) and (own := setups.known_as(source)):
        return ModelName(own, None)
    return _parse(source)


def expand(name: ModelName) -> tuple[ModelName, Setup | None]:
    """The name of the weights, and the set-up that goes with them, ours or Ollama's, if there is one."""
    return _expand(name, frozenset())


def _expand(name: ModelName, seen: frozenset[str]) -> tuple[ModelName, Setup | None]:
    """A set-up that is named after its own model hides that name from all but itself."""
    if isinstance(name.place, Path):
        return name, None
    key = setups.key_of(str(name))
    if key in seen or (setup := setups.find(key)) is None:
        found = not ModelFolder(name.place).find(name.tag or UNTAGGED) and ollama.find(name.place, name.tag)
        return name, found.setup() if found else None
    inner = setups.key_of(setup.model) not in {*seen, key} and setups.known_as(setup.model)
    try:
        weights, parent = _expand(ModelName(inner, None) if inner else _parse(setup.model), seen | {key})
    except ModelError as error:
        raise ModelError(f"The set-up {name}, in {setups.path_of(key)}, has no model. {error}") from None
    return weights, setup.over(parent) if parent else setup


def _parse(source: StrPath) -> ModelName:
    text = os.path.expanduser(source)
    if os.path.exists(caller.absolute(text)):
        return ModelName(Path(caller.absolute(text)).absolute(), None)
    address, stem, chosen = _split(text)
    if stem and os.path.isdir(caller.absolute(stem)):
        return ModelName(Path(caller.absolute(stem)).absolute(), chosen)
    if isinstance(source, str) and (found := _on_hub(stem, chosen)):
        return found
    may_be_ollamas = isinstance(source, str) and ollama.NAME.fullmatch(stem) and not stem.lower().endswith(".gguf")
    if may_be_ollamas and ollama.find(stem, chosen):
        return ModelName(stem, chosen)
    if may_be_ollamas and (repo := choosing.repo_of(address)):
        return ModelName(repo, None)
    if may_be_ollamas:
        raise ModelError(
            f"There is no file or folder {text}, and neither Unspool nor Ollama keeps a model of that name here."
            f"{suggest(address, [*setups.paths(), *ollama.names()], 0.8)} {choosing.on_the_hub(address)} "
            f"Or, if it is a name in Ollama's library, run `ollama pull {address}`: Unspool reads its models in place."
        )
    raise ModelError(f"There is no file or folder {text}. Check the path, or give a hub name such as {DEFAULT_MODEL}.")


def _split(text: str) -> tuple[str, str, str | None]:
    """The name without what a browser adds, and that as a stem and a tag."""
    address = unquote(re.sub(r"[?#].*", "", text) if "//" in text or ".co/" in text else text).strip()
    address = (
        re.sub(r":(?!//)(?=[^:]*\.gguf$)", "/", _OLLAMA_PAGE.sub("", address)) if not os.path.isabs(text) else text
    )
    stem, colon, tag = address.rpartition(":")
    stem, chosen = (stem, tag.upper()) if colon and _TAG.fullmatch(tag) else (address, None)
    return address, stem, None if chosen == "LATEST" else chosen


def on_hub(text: str) -> ModelName | None:
    """Never a file or a folder on this machine."""
    return _on_hub(*_split(text)[1:])


def _on_hub(address: str, tag: str | None) -> ModelName | None:
    found = _HUB_NAME.fullmatch(address)
    if found is None or found["repo"].endswith(".gguf") or "--" in found["repo"] or ".." in address:
        return None
    place = found["repo"] + (f"@{found['revision']}" if found["revision"] not in (None, "main") else "")
    path = (found["path"] or "").strip("/")
    if path.lower().endswith(".gguf"):
        # A mistyped path on this machine is no question for the hub.
        return (
            None
            if not found.start("repo") and os.path.isdir(caller.absolute(found["repo"].partition("/")[0]))
            else ModelName(place, path)
        )
    if found["page"] == "tree" and _TAG.fullmatch(path):
        return ModelName(place, path.upper())
    return ModelName(place, tag) if not path or found["page"] or found.start("repo") else None
