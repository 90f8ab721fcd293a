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
    from unspool.api.loading import load
    from unspool.api.model import Model
    from unspool.chat.chat import Chat
    from unspool.chat.room.cast import Character
    from unspool.chat.room.room import Room
    from unspool.chat.storage.store import Store
    from unspool.engine.jobs.branch import Choice
    from unspool.frontend.reply import Reply, Usage
    from unspool.sampling import Sampler

__version__ = "0.1.0"

# Imported on first use, so that `import unspool` is cheap.
_LAZY = {
    "Character": "chat.room.cast",
    "Room": "chat.room.room",
    "Store": "chat.storage.store",
    "Chat": "chat.chat",
    "Choice": "engine.jobs.branch",
    "Model": "api.model",
    "Reply": "frontend.reply",
    "Sampler": "sampling",
    "Usage": "frontend.reply",
    "load": "api.loading",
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
