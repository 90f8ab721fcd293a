"""`Sampler`: a list of stages that can be saved, loaded, exported and lent to transformers."""

from typing import Any

from unspool._utils import extras, files
from unspool._utils.files import StrPath
from unspool.sampling.presets import formats, toml
from unspool.sampling.stage_list import StageList


class Sampler(StageList):
    """Stages that run in the order given, before a token is drawn from what they leave.

    A function `(input_ids, logits) -> logits` over the whole vocabulary is a stage too.
    """

    def as_logits_processor(self, tokenizer: Any, *, transform: Any = (), seed: int | None = None) -> Any:
        """This sampler and any transforms, for the `logits_processor` list of transformers' `generate`."""
        extras.require("transformers", "A LogitsProcessor")
        from unspool.sampling.logits_processor import SamplerProcessor

        return SamplerProcessor(self, tokenizer, transform, seed)

    def save(self, path: StrPath) -> None:
        """Write a preset, as versioned TOML."""
        files.write_text(path, toml.dumps(self))

    @staticmethod
    def load(path: StrPath) -> "Sampler":
        """Read a preset: Unspool's own, or another tool's settings."""
        return Sampler(*formats.load(path))

    def export(self, target: str) -> str:
        """These settings for "transformers", "llama.cpp", "ollama" or "sillytavern". Warns of what is lost."""
        return formats.export(self, target)
