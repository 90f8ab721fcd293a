"""LFM2: short convolutions, with attention in some layers."""

from typing import Any

import gguf

from unspool.hub.convert.architectures.base import Rotary
from unspool.hub.convert.checkpoint import Checkpoint


class LFM2(Rotary):
    arch = gguf.MODEL_ARCH.LFM2
    tied_by_default = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        given: dict[str, Any] = {"rope_theta": checkpoint.config.get("theta", 1e6), **checkpoint.config}
        width = given.get("block_ff_dim") or given["intermediate_size"]
        if given.get("block_auto_adjust_ff_dim", True):
            width = 2 * width // 3
            if (multiplier := given.get("block_ffn_dim_multiplier", 1.0)) is not None:
                width = int(multiplier * width)
                width += -width % given.get("block_multiple_of", 256)
        self.config = given | {"intermediate_size": width, "rms_norm_eps": given.get("norm_eps", 1e-5)}

    @property
    def kv_heads(self) -> list[int]:
        kinds, listed = self.config.get("layer_types"), self.config.get("full_attn_idxs")
        attends = [
            kinds[at] == "full_attention" if kinds else listed is None or at in listed for at in range(self.layers)
        ]
        return [self.config["num_key_value_heads"] * one for one in attends]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        self.require("conv_bias", False)
        writer.add_shortconv_l_cache(self.config.get("conv_L_cache", 3))

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], shape[2]) if name.endswith("conv.conv.weight") else shape
