"""SmolVLM's vision tower and connector, as an mmproj file."""

from functools import partial
from pathlib import Path

import gguf

from unspool.hub.convert import writer
from unspool.hub.convert.checkpoint import Checkpoint

# What transformers assumes where config.json is silent.
_USUAL = {
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
    "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6,
}  # fmt: skip


def write_projector(checkpoint: Checkpoint, path: Path) -> None:
    vision = _USUAL | checkpoint.config["vision_config"]
    preprocessing = checkpoint.settings("preprocessor_config.json")
    header = gguf.GGUFWriter(None, "clip")
    header.add_type(gguf.GGUFType.MMPROJ)
    header.add_clip_has_vision_encoder(True)
    header.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    header.add_vision_projection_dim(checkpoint.config["text_config"]["hidden_size"])
    header.add_vision_projector_scale_factor(checkpoint.config.get("scale_factor", 2))
    header.add_vision_image_size(vision["image_size"])
    header.add_vision_preproc_image_size(preprocessing["size"]["longest_edge"])
    header.add_vision_patch_size(vision["patch_size"])
    header.add_vision_embedding_length(vision["hidden_size"])
    header.add_vision_feed_forward_length(vision["intermediate_size"])
    header.add_vision_block_count(vision["num_hidden_layers"])
    header.add_vision_head_count(vision["num_attention_heads"])
    header.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    header.add_vision_use_gelu(True)
    header.add_vision_image_mean(preprocessing["image_mean"])
    header.add_vision_image_std(preprocessing["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    tensors = []
    for name, place in checkpoint.tensors.items():
        if name.startswith(("model.vision_model.", "model.connector.")):
            target = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if target is None:
                raise checkpoint.refuse(f"llama.cpp has no place for its tensor {name}")
            tensors.append(writer.Tensor(target, place.shape, partial(checkpoint.read, name)))
    writer.write(header, tensors, gguf.GGMLQuantizationType.F16, path, "Converting the projector")
