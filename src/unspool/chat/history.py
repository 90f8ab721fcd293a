"""A conversation's messages: reading, editing and storing them, with the views and the index kept in step."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from unspool._utils import files
from unspool.chat.memory.recall import RecallMemory
from unspool.chat.message import Message, checked_text
from unspool.chat.prompt.planner import View
from unspool.chat.queue import TurnQueue
from unspool.chat.storage import resuming, saved, snapshots
from unspool.chat.storage.journal import Journal
from unspool.errors import InputError, OptionError, StorageError
from unspool.frontend.client import EngineClient


class History:
    def __init__(self, client: EngineClient, history: list[Message], settings: Mapping[str, Any]) -> None:
        if not isinstance(settings.get("template_options", {}), Mapping):
            raise OptionError('template_options must be a dictionary, like {"enable_thinking": False}.')
        self._client = client
        self._history = history
        self._settings = dict(settings)
        self._memory = RecallMemory.of(settings.get("recall", False), client.info.context)
        self._views: dict[str, View] = {}
        self._speaker = ""  # whose view was used last
        self._queue = TurnQueue(client)
        self._journal: Journal | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the whole history, with the turns that left the window. Waits for a running reply."""
        with self._queue.settled():
            return [message.as_dict() for message in self._history]

    @property
    def visible(self) -> list[int]:
        """The indices of the messages that are in the window; in a room, the last speaker's."""
        with self._queue.settled():
            return self._views[self._speaker].visible(len(self._history))

    @property
    def recalled(self) -> list[int]:
        """The indices of the messages that are outside the window, but quoted in it by recall."""
        with self._queue.settled():
            return sorted({at for quoted in self._views[self._speaker].recalled.values() for at in quoted.indices})

    @property
    def used(self) -> int:
        """Tokens in the window when the last reply ended."""
        return self._views[self._speaker].used

    @property
    def id(self) -> int | None:
        """Its number in the store, once a message is there."""
        return self._journal.id if self._journal else None

    @property
    def is_current(self) -> bool:
        """Whether no one else has changed its stored copy."""
        with self._queue.if_settled():
            journal = self._journal
            return not journal or not journal.id or journal.store.summary(journal.id).revision == journal.revision

    def edit(self, index: int, text: str) -> None:
        """Change the text of `messages[index]`. Later messages stay."""
        self._change(index, content=checked_text(text, "A message"), tokens=())

    def pin(self, index: int, pinned: bool = True) -> None:
        """Keep the turn of `messages[index]` in the window for good, or let it go again."""
        self._change(index, pinned=pinned)

    def truncate(self, length: int) -> list[dict[str, Any]]:
        """Keep the first `length` messages, and return the others."""
        with self._queue.settled():
            start = len(self._history) if length == len(self._history) else self._position(length)
            removed = [message.as_dict() for message in self._history[start:]]
            self._replace(start, [])
            return removed

    def fork(self) -> Self:
        """An independent copy, which starts from the same cells. That of a stored chat is stored under a new id."""
        with self._queue.settled():
            clone = copy.copy(self)
            clone._history, clone._queue = self._history.copy(), TurnQueue(self._client)
            clone._memory = copy.copy(self._memory)
            clone._views = {name: view.fork() for name, view in self._views.items()}
            clone._journal = self._journal and Journal(self._journal.store, self._journal.model)
            return clone

    def save(self, path: files.StrPath, *, snapshot: bool = True) -> None:
        """Write the history and settings as versioned JSON, and a snapshot of the cells to Unspool's cache."""
        with self._queue.settled():
            files.write_text(path, saved.dumps(self._document(), self._history))
        if snapshot:
            self._snapshot(snapshots.digest(str(path))[:16])

    def checkpoint(self) -> None:
        """For a stored conversation: make sure that all is stored, and snapshot the cells for a quick resume."""
        with self._queue.settled():
            journal = self._journal
            if journal and (journal.behind or (journal.id and journal.stored == len(self._history))):
                self._store(len(self._history))
        if journal and journal.behind:
            raise StorageError(
                f"The newest messages are not in {journal.store.path}. Free some space, or save to a file."
            )
        if journal and journal.id:
            self._snapshot(journal.store.label(journal.id))

    def _document(self) -> dict[str, Any]:
        """All that is saved beside the messages."""
        return dict(self._settings)

    def _snapshot(self, label: str) -> None:
        with self._queue.settled():
            self._queue.stop_preparing().wait()
            if self._client.engine.is_open:
                resuming.take(label, self._client, self._history, self._views, self._document())

    def _position(self, index: int) -> int:
        count = len(self._history)
        if not isinstance(index, int) or not -count <= index < count:
            raise InputError(f"There is no message {index!r}: the history has {count}, numbered from 0.")
        return index % count

    def _store(self, start: int, pending: Sequence[Message] = ()) -> None:
        if self._journal is not None:
            self._journal.write(self._document(), self._history, start, pending)

    def _replace(self, start: int, messages: Sequence[Message]) -> None:
        for view in self._views.values():
            view.rewind(start)
        self._history[start:] = messages
        if self._memory is not None:
            self._memory.rewind(start)
        self._store(start)

    def _change(self, index: int, **changes: Any) -> None:
        with self._queue.settled():
            index = self._position(index)
            self._history[index] = replace(self._history[index], **changes)
            for view in self._views.values():
                if index not in view.visible(len(self._history)):
                    view.reset()
            if self._memory is not None:
                self._memory.revise(self._history, index)
            self._store(index)
