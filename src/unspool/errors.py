"""Every error that Unspool raises on purpose, and its warnings."""

import difflib
from collections.abc import Iterable


class UnspoolError(Exception):
    """The base of all errors below. Its message names the cause and the remedy."""


class InputError(UnspoolError, ValueError):
    """A prompt, message or file cannot be used as it is."""


class OptionError(InputError):
    """An option is unknown, out of range, or at odds with another."""


class ContextOverflow(InputError):
    """What must stay in the context does not fit in it."""


class TemplateError(InputError):
    """A chat template is broken, or refuses these messages."""


class ModelError(UnspoolError):
    """A model cannot be found, fetched, converted or loaded."""


class ModelClosed(UnspoolError):
    """The model was used after `close()`."""

    def __init__(self, message: str = "The model is closed. Load it again.") -> None:
        super().__init__(message)


class SamplingError(UnspoolError):
    """A stage, transform or constraint left no valid token."""


class BackendError(UnspoolError):
    """The backend failed while evaluating."""


class StorageError(UnspoolError):
    """Something could not be written, or a store cannot be opened."""


class UnspoolWarning(UserWarning):
    """The request is carried out, but the result may not be what was meant."""


class RelaxedSchemaWarning(UnspoolWarning):
    """A schema has keywords that the reply is not held to."""


def suggest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean ...?" for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
