"""Tiny random GGUF models of kinds that Unspool loads but does not convert."""

import gguf
import numpy as np

from tests.support import tiny
from unspool.hub.convert import writer
from unspool.hub.convert.checkpoint import Checkpoint
from unspool.hub.convert.vocabulary import read_vocabulary

_ATTENTION = {
    "attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64), "attn_q_norm": (16,),
    "attn_k_norm": (16,),
}  # fmt: skip
_FEED = {"attn_norm": (64,), "ffn_norm": (64,), "ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
_GEMMA = _ATTENTION | _FEED | {"post_attention_norm": (64,), "post_ffw_norm": (64,)}
_CONVOLUTION = {"shortconv.conv": (64, 3), "shortconv.in_proj": (192, 64), "shortconv.out_proj": (64, 64)}
_MAMBA = {
    "attn_norm": (64,), "ssm_in": (256, 64), "ssm_conv1d": (128, 4), "ssm_conv1d.bias": (128,), "ssm_x": (36, 128),
    "ssm_dt": (128, 4), "ssm_dt.bias": (128,), "ssm_a": (128, 16), "ssm_d": (128,), "ssm_out": (64, 128),
}  # fmt: skip
_HEADS = {"attention.head_count": 4, "attention.key_length": 16, "attention.value_length": 16}
KINDS = {
    # Five layers with a sliding window, then one without.
    "gemma3": ([_GEMMA] * 6, _HEADS | {"attention.head_count_kv": 2, "attention.sliding_window": 8}),
    # Hybrid: one recurrent layer and one of attention.
    "lfm2": ([_CONVOLUTION | _FEED, _ATTENTION | _FEED], _HEADS | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}),
    "mamba": ([_MAMBA] * 2, {"attention.head_count": 0, "ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 4}),
}  # fmt: skip
_EXPERTS = {
    "attn_norm": (64,), "ffn_norm": (64,), "ffn_gate_inp": (4, 64), "ffn_gate_exps": (4, 96, 64), "ffn_up_exps": (4, 96, 64),
    "ffn_down_exps": (4, 64, 96),
}  # fmt: skip
_PLAIN_ATTENTION = {name: shape for name, shape in _ATTENTION.items() if "norm" not in name}
ALL_KINDS = KINDS | {
    # Soft caps, and a sliding window in every other layer.
    "gemma2": ([{name: shape for name, shape in _GEMMA.items() if name not in ("attn_q_norm", "attn_k_norm")}] * 2, KINDS["gemma3"][1]),
    "llama": ([_PLAIN_ATTENTION | _EXPERTS] * 2, _HEADS | {"attention.head_count_kv": 2, "expert_count": 4, "expert_used_count": 2}),
}  # fmt: skip
"""With two more, whose caches are nothing new but whose graphs are."""


def build(folder, kind):
    layers, sizes = ALL_KINDS[kind]
    header, chance = gguf.GGUFWriter(None, kind), np.random.default_rng(0)
    sizes = sizes | {
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "block_count": len(layers),
    }
    for key, value in sizes.items():
        (header.add_array if isinstance(value, list) else header.add_uint32)(f"{kind}.{key}", value)
    header.add_layer_norm_rms_eps(1e-6)
    tiny.byte_level(folder)
    read_vocabulary(Checkpoint(folder, kind)).write(header, tiny.SIZE, "gpt-2")
    shapes = {"token_embd": (tiny.SIZE, 64), "token_embd_norm" if kind == "lfm2" else "output_norm": (64,)}
    shapes |= {f"blk.{number}.{name}": shape for number, layer in enumerate(layers) for name, shape in layer.items()}
    tensors = []
    for name, shape in shapes.items():
        values = chance.normal(size=shape) * 0.15 + name.endswith("norm")
        values = -np.abs(values) if name.endswith("ssm_a") else values
        suffix = "" if name.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        tensors.append(writer.Tensor(name + suffix, shape, values.copy))
    writer.write(header, tensors, gguf.GGMLQuantizationType.F32, folder / "model.gguf")
    return folder / "model.gguf"
