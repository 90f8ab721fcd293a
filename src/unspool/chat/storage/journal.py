"""Keep one conversation's row in the store up to date."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from unspool.chat.message import Message
from unspool.chat.storage.store import Store
from unspool.errors import StorageError, UnspoolWarning


@dataclass
class Journal:
    store: Store
    model: str
    id: int | None = None
    revision: int = 0
    stored: int = 0
    """How many leading messages are in the store as they are in the history."""
    behind: bool = False
    """Whether the last write failed."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def is_current(self) -> bool:
        """Whether no one else has written to the row."""
        with self._lock:
            return self.id is None or self.store.summary(self.id).revision == self.revision

    def write(
        self, settings: dict[str, Any], history: Sequence[Message], start: int, pending: Sequence[Message] = ()
    ) -> None:
        """Store a history that has changed from `start` on, and `pending` messages that are not in it yet.

        A failure is a warning, since the reply is worth more than its copy. The next write catches up.
        """
        with self._lock:
            self.stored = min(self.stored, start)
            if self.id is not None or any(message.role != "system" for message in [*history[-1:], *pending]):
                self._write(settings, history, pending)

    def _write(self, settings: dict[str, Any], history: Sequence[Message], pending: Sequence[Message]) -> None:
        try:
            chat = self.store.write(
                self.id, self.revision, self.model, settings, self.stored, [*history[self.stored :], *pending]
            )
            if chat is None:
                other, self.id, self.revision, self.stored = self.id, None, 0, 0
                chat = self.store.write(None, 0, self.model, settings, 0, [*history, *pending])
                message = f"Chat {other} was changed elsewhere, so this one goes on as chat {chat}."
                warnings.warn(message, UnspoolWarning, stacklevel=2)
        except StorageError as error:
            if not self.behind:
                message = f"{error} The chat goes on in memory, and is stored as soon as that works again."
                warnings.warn(message, UnspoolWarning, stacklevel=2)
            self.behind = True
        else:
            self.id, self.revision, self.stored, self.behind = chat, self.revision + 1, len(history), False
