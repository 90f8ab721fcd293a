"""Architectures with a learned table of positions."""

from typing import Any

import gguf
from numpy.typing import NDArray

from unspool.hub.convert.architectures.base import GELU, Architecture


class Learned(Architecture):
    """A table of positions, as in GPT-2."""

    tied_by_default = True

    @property
    def layers(self) -> int:
        return int(self.config["n_layer"])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        self.require("activation_function", *GELU)
        self.require("scale_attn_weights", True)
        self.require("scale_attn_by_inverse_layer_idx", False)
        writer.add_context_length(config["n_positions"])
        writer.add_block_count(self.layers)
        writer.add_embedding_length(config["n_embd"])
        writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config.get("layer_norm_epsilon", 1e-5))

    def rename(self, name: str) -> str | None:
        return name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}"


class GPT2(Learned):
    arch = gguf.MODEL_ARCH.GPT2
    _TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # its Conv1D layers

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if name.endswith(self._TRANSPOSED) else shape

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.checkpoint.read(name)
        return tensor.T if name.endswith(self._TRANSPOSED) else tensor


class StarCoder(Learned):
    arch = gguf.MODEL_ARCH.STARCODER

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_head_count_kv(1 if self.config.get("multi_query", True) else self.config["n_head"])

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.checkpoint.read(name)
        if ".c_attn." in name and not self.config.get("multi_query", True):  # stored head by head
            return tensor.reshape(self.config["n_head"], 3, -1).swapaxes(0, 1).reshape(tensor.shape)
        return tensor
