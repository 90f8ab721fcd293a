"""Text from local language models, at any length. Start with `unspool.load`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unspool.errors import (
    BackendError,
    ContextOverflow,
    InputError,
    ModelClosed,
    ModelError,
    OptionError,
    SamplingError,
    StorageError,
    TemplateError,
    UnspoolError,
    UnspoolWarning,
)

if TYPE_CHECKING:
    from unspool import sampling
    from unspool.conversation.cast import Character
    from unspool.conversation.chat import Chat
    from unspool.conversation.room import Room
    from unspool.conversation.store import Store
    from unspool.engine.branch import Choice
    from unspool.loading import load
    from unspool.model import Model
    from unspool.reply import Reply, Usage
    from unspool.sampling import Sampler

__version__ = "0.1.0"

# Imported on first use, so that `import unspool` is cheap.
_LAZY = {
    "Character": "conversation.cast",
    "Room": "conversation.room",
    "Store": "conversation.store",
    "Chat": "conversation.chat",
    "Choice": "engine.branch",
    "Model": "model",
    "Reply": "reply",
    "Sampler": "sampling",
    "Usage": "reply",
    "load": "loading",
}

__all__ = [
    "BackendError",
    "Character",
    "Chat",
    "Choice",
    "ContextOverflow",
    "InputError",
    "Model",
    "ModelClosed",
    "ModelError",
    "OptionError",
    "Reply",
    "Room",
    "Sampler",
    "SamplingError",
    "StorageError",
    "Store",
    "TemplateError",
    "UnspoolError",
    "UnspoolWarning",
    "Usage",
    "load",
    "sampling",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"unspool.{_LAZY[name]}"), name)
    if name in ("sampling", "tuning"):
        return import_module(f"unspool.{name}")
    raise AttributeError(f"module 'unspool' has no attribute {name!r}")
