"""How each architecture's settings and tensors become llama.cpp's. To add one, add a class to `ARCHITECTURES`."""

import math
import re
from functools import partial
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

from unspool.hub.convert.checkpoint import Checkpoint
from unspool.hub.convert.writer import Tensor

_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # saved, but not weights
_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")


class Architecture:
    arch: ClassVar[gguf.MODEL_ARCH]
    tied_by_default: ClassVar[bool] = False
    sees: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config

    @property
    def layers(self) -> int:
        raise NotImplementedError

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Write the model's sizes, or refuse a setting that llama.cpp would not follow."""
        raise NotImplementedError

    def rename(self, name: str) -> str | None:
        """The name to look up for a tensor; None for one that is not the text model's."""
        return name

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def read(self, name: str) -> NDArray[Any]:
        return self.checkpoint.read(name)

    def tensors(self) -> list[Tensor]:
        if not 0 < self.layers <= len(self.checkpoint.tensors):
            raise self.checkpoint.refuse(f"its config.json gives {self.layers} layers, which its weights do not have")
        names = gguf.get_tensor_name_map(self.arch, self.layers)
        found = []
        for name, place in self.checkpoint.tensors.items():
            if (renamed := self.rename(name)) is None or _BUFFERS.search(name):
                continue
            target = names.get_name(renamed, try_suffixes=(".weight", ".bias"))
            if target is None:
                raise self.checkpoint.refuse(f"llama.cpp has no place for its tensor {name}")
            found.append(Tensor(target, self.shape(name, place.shape), partial(self.read, name)))
        tied = self.config.get("tie_word_embeddings", self.tied_by_default)
        if not tied and not any(tensor.name == "output.weight" for tensor in found):
            raise self.checkpoint.refuse("it has no output layer, so it is not a language model's whole checkpoint")
        return found

    def require(self, key: str, *allowed: Any) -> None:
        if self.config.get(key, allowed[0]) not in allowed:
            raise self.checkpoint.refuse(f"its {key} is {self.config[key]!r}")


class Rotary(Architecture):
    """Llama's shape, without its reordering of queries and keys."""

    activations: ClassVar[tuple[str, ...]] = ("silu",)

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"])

    @property
    def rope(self) -> dict[str, Any]:
        given = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return {
            "rope_theta": self.config.get("rope_theta", 10000.0),
            "rope_type": given.get("type", "default"),
            **given,
        }

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        self.require("hidden_act", *self.activations)
        if self.rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise self.checkpoint.refuse("it rotates only part of each head")
        # llama.cpp has no sliding window for these, and agrees with the original only within one window.
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        writer.add_context_length(min(config["max_position_embeddings"], window or 2**31))
        writer.add_block_count(self.layers)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        self._describe_rope(writer)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self.rope
        kind = rope["rope_type"]
        writer.add_rope_freq_base(rope["rope_theta"])
        usual_yarn = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale": None, "truncate": True}
        if kind == "linear" or (
            kind == "yarn" and all(rope.get(key, usual) == usual for key, usual in usual_yarn.items())
        ):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            original = rope.get("original_max_position_embeddings") or self.config["max_position_embeddings"]
            writer.add_rope_scaling_orig_ctx_len(original)
        # Dynamic scaling starts only beyond the trained length.
        elif kind not in ("default", "dynamic") and not (kind == "llama3" and isinstance(self, Llama)):
            raise self.checkpoint.refuse(f"its rope scaling is {rope}")


class Llama(Rotary):
    arch = gguf.MODEL_ARCH.LLAMA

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


class Qwen2(Rotary):
    arch = gguf.MODEL_ARCH.QWEN2


class Qwen3(Rotary):
    arch = gguf.MODEL_ARCH.QWEN3


class StarCoder2(Rotary):
    arch = gguf.MODEL_ARCH.STARCODER2
    activations = _GELU
    tied_by_default = True

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        self.require("use_bias", True)
        writer.add_layer_norm_eps(self.config.get("norm_epsilon", 1e-5))


class Learned(Architecture):
    """A table of positions, as in GPT-2."""

    tied_by_default = True

    @property
    def layers(self) -> int:
        return int(self.config["n_layer"])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        self.require("activation_function", *_GELU)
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


ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
    "gpt_bigcode": StarCoder,
    "starcoder2": StarCoder2,
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
}
"""By the `model_type` in config.json."""
