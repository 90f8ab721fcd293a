"""What a config.json says about whether a model can write text at all."""

from collections.abc import Mapping
from typing import Any

from unspool.errors import ModelError

_OTHER_HEADS = ("MaskedLM", "Classification", "QuestionAnswering", "ForCTC")
_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "albert", "electra", "mpnet", "deberta-v2", "modernbert")


def require_causal(name: str, config: Mapping[str, Any]) -> None:
    heads = [str(head) for head in config.get("architectures") or ()]
    if config.get("is_encoder_decoder"):
        kind = "an encoder-decoder model"
    elif any(head.endswith(_OTHER_HEADS) for head in heads) or (
        config.get("model_type") in _ENCODERS and not config.get("is_decoder")
    ):
        kind = "an encoder or a classifier"
    else:
        return
    raise ModelError(
        f"{name} is {kind} ({config.get('model_type')}), which does not continue text token by token. "
        "Choose a causal language model."
    )


def require_no_code(name: str, config: Mapping[str, Any]) -> None:
    """For an architecture that is not built in."""
    if config.get("auto_map"):
        raise ModelError(
            f"{name} needs remote code from its repository, which Unspool never runs unasked. Load a GGUF "
            'repository of it, or, if you trust that code, pass backend="transformers", trust_remote_code=True.'
        )
