"""From a GGUF file and settings to a ready backend."""

import ctypes
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from unspool._utils.system import machine
from unspool.backends.base import Info
from unspool.backends.llamacpp import kernels, native, trials
from unspool.backends.llamacpp.backend import LlamaBackend
from unspool.backends.llamacpp.decoding import backups, candidates, heads
from unspool.backends.llamacpp.header import Header, read_header
from unspool.backends.llamacpp.loading import bench_results, gpus, preflight, rope
from unspool.backends.llamacpp.loading.huge_pages import read_into_huge_pages
from unspool.backends.llamacpp.loading.placement import placement_of
from unspool.backends.llamacpp.loading.plan import Machine, Parts, Plan, plan_model
from unspool.backends.llamacpp.native import lib
from unspool.backends.watched import WatchedFiles
from unspool.config.settings import Settings
from unspool.errors import ModelError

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


def examine(path: Path, settings: Settings, own_projector: Path | None = None) -> Parts:
    """Check a model's files, without loading them in this process."""
    header = read_header(path)
    _refuse_other_kinds(header)
    projector = _projector(settings, own_projector)
    if settings.lora:
        read_header(settings.lora)
    size = preflight.ensure_loadable(header, settings.lora, projector)
    wants_heads = settings.mtp and not (settings.draft_model or settings.contrast_model) and heads.are_in(header)
    can_draft = not size.state or backups.count(header.architecture, 0)
    head = preflight.head_cell_bytes(header) if wants_heads and can_draft else 0
    return Parts(header, size._replace(cell=size.cell + head), settings.lora, projector, has_heads=head > 0)


def open_gguf(
    path: Path, settings: Settings, own_projector: Path | None = None, companions: Sequence[Parts] = ()
) -> LlamaBackend:
    """Room is left for the `companions`: a draft and a contrast model, which the caller loads next."""
    devices, files = gpus.usable(settings), WatchedFiles(read_header(path).paths)
    parts = examine(path, settings, own_projector)
    header, size, projector = parts.header, parts.cache, parts.projector
    settings = bench_results.applied(settings, header)
    plan = plan_model(parts, settings, Machine(machine.free_memory(), devices), companions)
    on_gpu = plan.gpu_layers > header.number("block_count") and not plan.cpu_experts  # the output layer is one more
    chosen = kernels.choose(settings.wanted_kernels, on_gpu=on_gpu)
    placement = _placement(parts, plan, settings, devices, repack=chosen.wants_repacking)
    if overrides := plan.cpu_experts and native.experts_on_cpu(plan.cpu_experts):
        placement["tensor_buft_overrides"] = ctypes.addressof(overrides)
    if short_factors := rope.short_factors(header, plan.context):
        placement["kv_overrides"] = short_factors
    with ExitStack() as undo:
        with files.loading():
            if not (on_gpu or chosen.wants_repacking):
                read_into_huge_pages(header, machine.free_memory())
            model = native.load_model(header.paths, **placement)
            undo.callback(lib.llama_model_free, model)
        if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
            raise _not_causal(header)
        stateful = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        template = header.metadata.get("tokenizer.chat_template")
        info = Info(
            path=header.paths[0],
            architecture=header.architecture,
            trained_context=header.number("context_length") or None,
            context=plan.context,
            cache_tokens=plan.cells,
            max_sequences=plan.sequences,
            batch_size=plan.batch_size,
            threads=settings.threads or machine.cores(),
            can_shift=not stateful and not plan.is_compact and rope.may_shift(model, header, plan.context),
            can_rewind=not stateful,
            needs_checkpoints=stateful or plan.is_compact or 0 < size.sliding_window < plan.context,
            cache_bytes=plan.cache_bytes,
            kernels=chosen.description,
            gpu_layers=plan.gpu_layers,
            identity=f"{trials.fingerprint(*header.paths, settings.lora, projector)} {settings.lora_scale} "
            f"{settings.flash_attention} {settings.cache_type} {settings.image_tokens}",
            template=template if isinstance(template, str) else None,
            recommended=_recommended(header),
            footprint=plan.footprint,
            swap_bytes=plan.swap_bytes,
            disk_bytes=int(settings.disk_cache * 2**30),
            placement=placement_of(header, plan, settings, devices),
            max_tentative=backups.count(header.architecture, plan.sequences) if stateful and size.state else 0,
            has_heads=parts.has_heads,
            picks_candidates=_picks_candidates(header, on_gpu, devices),
        )
        logging.getLogger("unspool").info("%s", info.placement)
        backend = LlamaBackend(
            model,
            info,
            settings,
            chosen.new_session(header.weights_by_type),
            is_compact=plan.is_compact,
            image_step=plan.image_step,
            files=files,
        )
        undo.pop_all()
        undo.callback(backend.close)
        # These two are copied into memory, so a later change to their files does no harm.
        with closing(WatchedFiles(filter(None, [settings.lora, projector]))) as copied, copied.loading():
            if settings.lora:
                backend.apply_adapter(settings.lora, settings.lora_scale)
            if projector:
                backend.add_vision(projector, plan.image_tokens, devices[0].handle if plan.gpu_layers else None)
        undo.pop_all()
    return backend


def _placement(
    parts: Parts, plan: Plan, settings: Settings, devices: Sequence[gpus.Device], *, repack: bool
) -> dict[str, Any]:
    """Fields of llama.cpp's model parameters."""
    fields = gpus.placement(settings, devices, plan.gpu_layers) | {"use_extra_bufts": repack}
    fields["load_mtp"] = parts.has_heads
    if parts.projector and len(devices) > 1:  # it goes on the first, whose share of the layers is that much smaller
        shares = [max(0, devices[0].free - parts.projector.stat().st_size), *(gpu.free for gpu in devices[1:])]
        fields["tensor_split"] = (ctypes.c_float * lib.llama_max_devices())(*shares)
    if repack and settings.memory_limit is not None and not plan.gpu_layers:  # or the file is resident beside its copy
        fields["load_mode"] = lib.LLAMA_LOAD_MODE_NONE
    return fields


def _picks_candidates(header: Header, on_gpu: bool, devices: Sequence[gpus.Device]) -> bool:
    """Memory that the CPU shares has no bus to cross."""
    return on_gpu and not any(gpu.shares_ram for gpu in devices) and header.vocabulary_size > 4 * candidates.MOST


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


def _recommended(header: Header) -> dict[str, Any]:
    found = {option: header.metadata.get(f"general.sampling.{key}") for key, option in _RECOMMENDED.items()}
    return {option: round(value, 6) for option, value in found.items() if isinstance(value, int | float)}
