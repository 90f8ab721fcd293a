"""What a model's name means, and which of a repository's files it asks for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unspool._utils.files import StrPath
from unspool.backends.llamacpp.header import SPLIT_NAME
from unspool.errors import ModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HUB_NAME = re.compile(r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_TAG = re.compile(r"\w[\w.-]*", re.ASCII)
_PREFERRED = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_0", "F16", "BF16")


class ModelName(NamedTuple):
    place: Path | str
    """A file or folder on this machine, or a hub repository."""
    tag: str | None


def parse(source: StrPath | None) -> ModelName:
    if source is None:
        source = os.environ.get("UNSPOOL_MODEL") or DEFAULT_MODEL
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ModelError(f"{source!r:.60} is not a model. Pass a GGUF file, a model's folder, or 'owner/name'.")
    text = os.path.expanduser(source)
    if os.path.exists(text):
        return ModelName(Path(text).absolute(), None)
    stem, colon, tag = text.rpartition(":")
    stem, chosen = (stem, tag.upper()) if colon and _TAG.fullmatch(tag) else (text, None)
    if os.path.isdir(stem):
        return ModelName(Path(stem).absolute(), chosen)
    hub = _HUB_NAME.fullmatch(stem)
    if hub is None or not isinstance(source, str) or stem.endswith(".gguf") or "--" in stem or ".." in stem:
        raise ModelError(
            f"There is no file or folder {text}. Check the path, or give a hub name such as {DEFAULT_MODEL}."
        )
    return ModelName(hub[1], chosen)


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def _has_tag(name: str, tag: str) -> bool:
    return re.search(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)", name, re.IGNORECASE) is not None


def gguf_models(names: Iterable[str]) -> list[str]:
    """The GGUF models among some file names; of a split one, its first part."""
    found = (name for name in names if name.endswith(".gguf") and not _is_projector(name))
    return sorted(name for name in found if not (split := SPLIT_NAME.fullmatch(name)) or int(split["index"]) == 1)


def choose_gguf(names: Iterable[str], tag: str | None) -> str | None:
    models = gguf_models(names)
    for wanted in [tag] if tag else _PREFERRED:
        if matches := [name for name in models if _has_tag(name, wanted)]:
            return min(matches, key=len)
    return models[0] if models and not tag else None


def choose_projector(names: Iterable[str]) -> str | None:
    projectors = sorted(name for name in names if name.endswith(".gguf") and _is_projector(name))
    return next((name for name in projectors if _has_tag(name, "F16")), projectors[0] if projectors else None)


def parts_of(name: str) -> list[str]:
    split = SPLIT_NAME.fullmatch(name)
    if split is None:
        return [name]
    return [f"{split['stem']}-{index:05}-of-{split['count']}.gguf" for index in range(1, int(split["count"]) + 1)]
