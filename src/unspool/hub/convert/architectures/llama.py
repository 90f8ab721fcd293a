"""Llama, and the architectures that differ from it only in small ways."""

import math
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

from unspool.hub.convert.architectures.base import GELU, Rotary
from unspool.hub.convert.checkpoint import Checkpoint
from unspool.hub.convert.writer import Tensor


class Llama(Rotary):
    arch = gguf.MODEL_ARCH.LLAMA
    own_scalings: ClassVar[tuple[str, ...]] = ("llama3",)

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.checkpoint.read(name)
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbours; transformers, the two halves
            return tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        return tensor

    def tensors(self) -> list[Tensor]:
        scaled = self.rope["rope_type"] == "llama3"
        extra = [Tensor("rope_freqs.weight", (self.head_size // 2,), self._rope_factors)] if scaled else []
        return [*super().tensors(), *extra]

    def _rope_factors(self) -> NDArray[Any]:
        """Llama 3's RoPE scaling: low frequencies are divided by `factor`, high ones stay, and the rest blend."""
        rope = self.rope
        waves = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, self.head_size, 2) / self.head_size)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((rope["original_max_position_embeddings"] / waves - low) / (high - low), 0, 1)
        return np.asarray(1 / ((1 - kept) / rope["factor"] + kept))


class SmolVLM(Llama):
    """A Llama beside a vision tower, which goes into a file of its own."""

    sees = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        usual = {"num_attention_heads": 32, "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11008}
        self.config = usual | checkpoint.config["text_config"]
        self.require("model_type", "llama")

    def rename(self, name: str) -> str | None:
        return None if name.startswith(("model.vision_model.", "model.connector.")) else name.replace("text_model.", "")


class SmolLM3(Llama):
    arch = gguf.MODEL_ARCH.SMOLLM3
    tied_by_default = True
    own_scalings = ()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        self.require("no_rope_layers", [int((layer + 1) % 4 != 0) for layer in range(self.layers)], None)
        self.require("no_rope_layer_interval", 4)


class Qwen2(Rotary):
    arch = gguf.MODEL_ARCH.QWEN2


class Qwen3(Rotary):
    arch = gguf.MODEL_ARCH.QWEN3


class StarCoder2(Rotary):
    arch = gguf.MODEL_ARCH.STARCODER2
    activations = GELU
    tied_by_default = True

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        self.require("use_bias", True)
        writer.add_layer_norm_eps(self.config.get("norm_epsilon", 1e-5))
