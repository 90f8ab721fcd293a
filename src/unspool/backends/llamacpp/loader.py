"""From a GGUF file and settings to a ready backend: what the model is, and where it fits."""

import ctypes
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from unspool._utils import machine
from unspool.backends.base import Info
from unspool.backends.llamacpp import bench_results, kernels, native, preflight
from unspool.backends.llamacpp.backend import CACHE_TYPES, LlamaBackend
from unspool.backends.llamacpp.header import Header, read_header
from unspool.backends.llamacpp.native import lib
from unspool.backends.sizing import expert_layers_to_move, layers_that_fit, size_pool
from unspool.config.settings import Settings
from unspool.errors import ModelError, OptionError

_PLAIN_ROTARY = (lib.LLAMA_ROPE_TYPE_NORM, lib.LLAMA_ROPE_TYPE_NEOX)
_SEQUENCES, _FEW_SEQUENCES = 32, 4  # the latter where each has a recurrent state or a sliding window of its own
_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def open_gguf(path: Path, settings: Settings, own_projector: Path | None = None) -> LlamaBackend:
    header = read_header(path)
    _refuse_other_kinds(header)
    gpus = _usable_gpus(settings)
    projector = _projector(settings, own_projector)
    if settings.lora:
        read_header(settings.lora)
    size = preflight.ensure_loadable(header, settings.lora, projector)
    settings = bench_results.applied(settings, header)
    trained, memory = header.number("context_length") or None, _memory_for_cache(header, settings, sum(gpus))
    few, many = (settings.max_sequences or count for count in (_FEW_SEQUENCES, _SEQUENCES))
    micro_batch = min(settings.batch_size, settings.micro_batch or 512)
    cost = partial(size.total, micro_batch=micro_batch, scale=CACHE_TYPES[settings.cache_type][1])
    pool = size_pool(
        settings,
        trained=trained,
        fixed_positions="position_embd.weight" in header.tensors,
        cache_bytes=partial(cost, sequences=few + 1, compact=True),
        memory=memory,
    )
    # With room to spare, sliding layers keep every cell, so that sequences can share them and be cut back anywhere.
    whole, least = (cost(pool.cells, few + 1, compact=compact) for compact in (False, True))
    is_compact = whole > max(least, memory // 4)
    sequences = few if is_compact or size.state else many
    cache_bytes = cost(pool.cells, sequences + 1, compact=is_compact)
    layers, cpu_experts = _placement(header, settings, cache_bytes, sum(gpus))
    chosen = kernels.choose(settings.wanted_kernels, on_gpu=layers > 0)
    placement = {"n_gpu_layers": layers, "use_extra_bufts": chosen.wants_repacking(header.weights_by_type)}
    if overrides := cpu_experts and native.experts_on_cpu(cpu_experts):
        placement["tensor_buft_overrides"] = ctypes.addressof(overrides)
    if gpus and settings.main_gpu is not None:  # llama.cpp heeds main_gpu only when it does not split
        placement |= {"main_gpu": settings.main_gpu, "split_mode": lib.LLAMA_SPLIT_MODE_NONE}
    with ExitStack() as undo:
        model = native.load_model(header.paths, **placement)
        undo.callback(lib.llama_model_free, model)
        if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
            raise _not_causal(header)
        stateful = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        template = header.metadata.get("tokenizer.chat_template")
        info = Info(
            path=header.paths[0],
            architecture=header.architecture,
            trained_context=trained,
            context=pool.context,
            cache_tokens=pool.cells,
            max_sequences=sequences,
            batch_size=min(settings.batch_size, pool.cells),
            threads=settings.threads or machine.cores(),
            can_shift=not stateful and not is_compact and _rotates_plainly(model, header, pool.context),
            can_rewind=not stateful,
            needs_checkpoints=stateful or is_compact or 0 < size.sliding_window < pool.context,
            cache_bytes=cache_bytes,
            kernels=chosen.description,
            gpu_layers=layers,
            identity=f"{preflight.fingerprint(*header.paths, settings.lora, projector)} {settings.lora_scale} "
            f"{settings.flash_attention} {settings.cache_type} {settings.image_tokens}",
            template=template if isinstance(template, str) else None,
            recommended=_recommended(header),
        )
        backend = LlamaBackend(model, info, settings, chosen.new_session(), is_compact=is_compact)
        undo.pop_all()
        undo.callback(backend.close)
        if settings.lora:
            backend.apply_adapter(settings.lora, settings.lora_scale)
        if projector:
            backend.add_vision(projector, settings.image_tokens or min(pool.context // 2, 1024))
        undo.pop_all()
    return backend


def _projector(settings: Settings, own: Path | None) -> Path | None:
    """One that merely lay beside the model is skipped where it could not work, so that text still does."""
    if settings.mmproj is not None:
        return read_header(settings.mmproj).paths[0] if settings.mmproj else None
    if own is None:
        return None
    metadata = read_header(own).metadata
    return own if metadata.get("clip.has_vision_encoder") else None


def _not_causal(header: Header) -> ModelError:
    return ModelError(
        f"{header.paths[0]} is a {header.architecture} model, which does not write text token by token. "
        "Choose a causal language model, or open an encoder with load_embedder or load_reranker."
    )


def _refuse_other_kinds(header: Header) -> None:
    path = header.paths[0]
    if header.metadata.get("general.type") == "adapter":
        raise ModelError(f"{path} is a LoRA adapter, not a model. Load its base model and pass this file as lora.")
    if header.architecture == "clip":
        raise ModelError(f"{path} is an image projector, not a model. Load its model and pass this file as mmproj.")
    if header.metadata.get(f"{header.architecture}.attention.causal") is False:
        raise _not_causal(header)
    if not header.tensors:
        raise ModelError(f"{path} holds no weights. Choose a whole model's GGUF file.")


def _usable_gpus(settings: Settings) -> list[int]:
    gpus = native.gpu_memory()
    if settings.main_gpu is not None:
        if settings.main_gpu >= max(1, len(gpus)):
            raise OptionError(
                f"main_gpu is {settings.main_gpu}, but llama.cpp sees {len(gpus)} GPUs, numbered from 0. "
                "Choose one of them, or install a GPU build of llama-cpp-python."
            )
        gpus = gpus[settings.main_gpu : settings.main_gpu + 1]
    return [] if settings.gpu_layers == 0 else gpus


def _memory_for_cache(header: Header, settings: Settings, gpu_memory: int) -> int:
    dense = header.size - _expert_bytes(header) * (settings.cpu_experts != 0 and gpu_memory < header.size * 1.25)
    if settings.context is None and gpu_memory > dense * 1.25:
        return gpu_memory - dense  # a default context should leave every layer on the GPU
    free = machine.free_memory() + gpu_memory
    return max(free - header.size, free // 4)  # weights are mapped, so they can give way


def _expert_bytes(header: Header) -> int:
    return header.size * header.num_expert_weights // max(1, header.weights_by_type.total())


def _placement(header: Header, settings: Settings, cache_bytes: int, gpu_memory: int) -> tuple[int, int]:
    """How many layers go to the GPU, and of how many the experts stay on the CPU."""
    layers, experts, moved = header.number("block_count"), _expert_bytes(header), settings.cpu_experts
    sizes = {"layers": layers, "cache_bytes": cache_bytes, "gpu_memory": gpu_memory}
    if moved is None:
        is_chosen = gpu_memory and settings.gpu_layers is None
        moved = expert_layers_to_move(weight_bytes=header.size, expert_bytes=experts, **sizes) if is_chosen else 0
    moved = layers if moved < 0 else min(moved, layers)
    if not gpu_memory:
        return 0, moved
    if settings.gpu_layers is not None:
        return layers + 1 if settings.gpu_layers < 0 else min(settings.gpu_layers, layers + 1), moved
    return layers_that_fit(weight_bytes=header.size - experts * moved // max(1, layers), **sizes), moved


def _rotates_plainly(model: Any, header: Header, context: int) -> bool:
    """Whether a context shift is valid, which takes plain RoPE. llama.cpp says yes for learned positions too."""
    return (
        lib.llama_model_rope_type(model) in _PLAIN_ROTARY
        and "position_embd.weight" not in header.tensors
        # Cells that a sliding window has passed may be gone, and a shift could bring them back into view.
        and not 0 < lib.llama_model_n_swa(model) < context
    )


def _recommended(header: Header) -> dict[str, Any]:
    found = {option: header.metadata.get(f"general.sampling.{key}") for key, option in _RECOMMENDED.items()}
    return {option: round(value, 6) for option, value in found.items() if isinstance(value, int | float)}
