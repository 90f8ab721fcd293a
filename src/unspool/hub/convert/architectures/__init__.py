"""How each architecture's settings and tensors become llama.cpp's. To add one, add a class to `ARCHITECTURES`."""

from unspool.hub.convert.architectures import gemma, granite, learned, lfm, llama, phi
from unspool.hub.convert.architectures.base import Architecture

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": llama.Llama,
    "mistral": llama.Llama,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "smollm3": llama.SmolLM3,
    "gemma3": gemma.Gemma3,
    "gemma3_text": gemma.Gemma3,
    "phi": phi.Phi2,
    "phi3": phi.Phi3,
    "granite": granite.Granite,
    "granitemoe": granite.Granite,
    "granitemoehybrid": granite.Granite,
    "lfm2": lfm.LFM2,
    "gpt2": learned.GPT2,
    "gpt_bigcode": learned.StarCoder,
    "starcoder2": llama.StarCoder2,
    "idefics3": llama.SmolVLM,
    "smolvlm": llama.SmolVLM,
}
"""By the `model_type` in config.json."""
