"""A Hugging Face folder: its settings, and its tensors one at a time."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from unspool.errors import ModelError
from unspool.hub.kinds import is_encoder, read_settings

_DTYPES: dict[str, Any] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Place(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """A model as Hugging Face keeps it: config.json, safetensors files and a tokenizer, in one folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = self.settings("config.json")

    def settings(self, file: str) -> dict[str, Any]:
        return read_settings(self.folder / file)

    def refuse(self, reason: str) -> ModelError:
        """The error for one that llama.cpp would not run as transformers does."""
        other = "" if is_encoder(self.config) else ', or pass backend="transformers" (--backend transformers)'
        return ModelError(
            f"{self.name} cannot be converted faithfully: {reason}. "
            f"Load a GGUF repository of this model instead{other}."
        )

    @cached_property
    def tensors(self) -> dict[str, Place]:
        shards = sorted(set(self.settings("model.safetensors.index.json").get("weight_map", {}).values()))
        return {name: place for shard in shards or ["model.safetensors"] for name, place in self._index(shard).items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: place.shape for name, place in self.tensors.items()}

    def read(self, name: str) -> NDArray[Any]:
        """Read, not mapped, so that only one tensor is ever in memory."""
        file, offset, dtype, shape = self.tensors[name]
        if dtype not in _DTYPES:
            raise self.refuse(f"{name} is stored as {dtype}")
        return np.fromfile(file, _DTYPES[dtype], int(np.prod(shape)), offset=offset).reshape(shape)

    def _index(self, shard: str) -> dict[str, Place]:
        path = self.folder / Path(shard).name
        if not path.exists():
            raise ModelError(f"{self.name} is incomplete: the shard {shard} is missing. Fetch the model again.")
        try:
            with safetensors.safe_open(path, "np"):  # checks the header against the file's size
                pass
        except (safetensors.SafetensorError, OSError) as error:
            raise ModelError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        return {
            name: Place(path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
            for name, entry in header.items()
        }
