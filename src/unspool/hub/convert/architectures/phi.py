"""Phi-1 and Phi-2, and Phi-3 with Phi-4."""

import math
from functools import partial

import gguf
import numpy as np

from unspool.hub.convert.architectures.base import GELU, Rotary
from unspool.hub.convert.writer import Tensor


class Phi2(Rotary):
    arch = gguf.MODEL_ARCH.PHI2
    activations = GELU
    rotates_part = True

    def describe(self, writer: gguf.GGUFWriter) -> None:
        self.config = {"partial_rotary_factor": 0.5} | self.config
        super().describe(writer)
        self.require("qk_layernorm", False)
        writer.add_layer_norm_eps(self.config.get("layer_norm_eps", 1e-5))


class Phi3(Rotary):
    arch = gguf.MODEL_ARCH.PHI3
    own_scalings = ("longrope", "su")
    rotates_part = True

    def describe(self, writer: gguf.GGUFWriter) -> None:
        self.config = {"rms_norm_eps": 1e-5} | self.config
        super().describe(writer)
        if (rope := self.rope)["rope_type"] in self.own_scalings:
            original = self.config.get("original_max_position_embeddings") or rope["original_max_position_embeddings"]
            factor = rope.get("factor") or self.config["max_position_embeddings"] / original
            writer.add_rope_scaling_orig_ctx_len(original)
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)

    def tensors(self) -> list[Tensor]:
        factors = [
            Tensor(
                f"rope_factors_{kind}.weight", (self.rotated_size // 2,), partial(np.array, self.rope[f"{kind}_factor"])
            )
            for kind in ("long", "short")
            if self.rope["rope_type"] in self.own_scalings
        ]
        return [*super().tensors(), *factors]
