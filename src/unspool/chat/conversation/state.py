"""All that a chat or a room holds, and the changes that must keep its parts in step."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from unspool._utils import files
from unspool._utils.tokens import common_prefix
from unspool.chat.context import Context
from unspool.chat.conversation.defaults import Defaults
from unspool.chat.message import Message
from unspool.chat.storage import resuming, saved, snapshots
from unspool.chat.storage.journal import Journal
from unspool.chat.transcript import Transcript
from unspool.chat.turn import replies
from unspool.chat.turn.queue import TurnQueue
from unspool.engine.kv_cache import disk_file
from unspool.errors import OptionError, StorageError
from unspool.frontend.client import EngineClient

_OF_THE_CONTEXT = ("embedder", "summary", "collections", "reranker")  # settings


class ConversationState:
    """A `Transcript`, the model's `Context` for it, its settings, and a `Journal` if it is stored.

    Its `queue` is the lock on all of them.
    """

    def __init__(self, client: EngineClient, found: saved.SavedChat, defaults: Mapping[str, Any]) -> None:
        client.options(defaults)
        if not isinstance(found.settings.get("template_options", {}), Mapping):
            raise OptionError('template_options must be a dictionary, like {"enable_thinking": False}.')
        self.client = client
        self.settings = {key: value for key, value in found.settings.items() if key not in _OF_THE_CONTEXT}
        self.defaults = Defaults(dict(defaults), list(map(str, self.settings.pop("left_out", ()))))
        self.room: dict[str, Any] | None = None
        """What a room saves of its cast and its order."""
        self.unsaved_options: list[str] = []
        """The names of the characters' options that a file cannot hold."""
        self.transcript = replies.with_usable_tokens(found.transcript, client.tokenizer)
        self.context, self.queue = Context(client, found.settings), TurnQueue(client)
        self.journal: Journal | None = None
        self._title = found.title

    def open(self, found: saved.SavedChat, journal: Journal | None, *, check_embedder: bool) -> None:
        """The last step in making one, once its context has its speakers."""
        context = self.context
        if check_embedder:
            context.memory.retriever.embedder.check()
            for collection in context.attachments.collections:
                collection.checked()
        snapshots.remove_unowned()
        if journal is not None:  # its snapshot must hold no cells of a conversation whose messages it was given
            context.fork_windows()
        context.attachments = context.attachments_for(self.transcript)
        if found.vector_reader or found.vectors[1]:
            context.memory.retriever.stored = found.read_vectors
        self.defaults = self.defaults.opened(self.unsaved_options)
        if found.snapshot and not self.client.options(self.defaults.options).reproducible:
            self.transcript, windows = resuming.restore(
                found.snapshot, self.client, self.transcript, self._settings_to_save(), self.salt
            )
            context.windows |= windows
        self.journal = journal
        if journal is not None:
            journal.title, journal.stored = found.title, saved.SavedChat(self.transcript, {})

    def fork(self) -> "ConversationState":
        clone = copy.copy(self)
        clone.context, clone.queue, clone._title = self.context.fork(), TurnQueue(self.client), None
        clone.journal = self.journal and Journal(self.journal.store, self.journal.model)
        return clone

    @property
    def salt(self) -> str:
        return str({**self.client.defaults, **self.defaults.options}.get("cache_salt", ""))

    # Changing the transcript

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wait for all turns and hold off new ones, and store what the block has changed."""
        with self.queue.settled():
            yield
            self.store()

    def append(self, messages: list[Message]) -> None:
        dated = [replace(one, created=time.time()) for one in messages]
        self.rewind(self.transcript.appended(dated), len(self.transcript.branch))

    def rewind(self, transcript: Transcript, start: int) -> None:
        """Go to a transcript whose branch differs from `start` on."""
        self.transcript = transcript
        self.context.rewind(transcript, start)

    def revise(self, transcript: Transcript, index: int) -> None:
        """Go to a transcript with another version at `index`. Later messages that read the same keep their places."""
        old, new = self.transcript.branch[index + 1 :], transcript.branch[index + 1 :]
        self.context.revise(self.transcript, index)
        self.transcript = transcript
        if old != new:
            self.context.rewind(transcript, index + 1 + common_prefix(old, new))
        self.context.hold(self.context.attachments_for(transcript))

    # Storing

    def store(self, transcript: Transcript | None = None) -> None:
        """A running turn gives the transcript that it would leave."""
        if self.journal is not None:
            self.journal.write(transcript or self.transcript, self._settings_to_save())

    def store_vectors(self) -> None:
        if self.journal is not None and self.journal.id is not None:
            self.journal.write_vectors(*self.context.memory.export(only_new=True))

    def save(self, path: files.StrPath, *, snapshot: bool) -> None:
        with self.queue.reading():
            title = self.journal.current_title() if self.journal else self._title
            vectors = self.context.memory.export(only_new=False)
            chat = saved.SavedChat(self.transcript, self._settings_to_save(), vectors, title=title)
            files.write_text(path, saved.dumps(chat))
        disk_file.remove(snapshots.beside(path))
        if snapshot:
            self._snapshot(snapshots.beside(path))

    def checkpoint(self) -> None:
        with self.queue.settled():
            if (journal := self.journal) is None:
                return
            if journal.behind:
                journal.store.flush()
            if journal.has_own_row():  # or the last change of its summary would make a second chat
                self.store()
                self.store_vectors()
        if journal.behind:
            raise StorageError(
                f"The newest messages are not in {journal.store.path}. Free some space, or save to a file."
            )
        if journal.id and journal.has_own_row() and (path := journal.store.snapshot_of(journal.id)):
            self._snapshot(path)
            disk_file.trim(path.parent, snapshots.MOST_BYTES)
            if not journal.has_own_row():  # asked last, so that either this or a deletion removes the snapshot
                disk_file.remove(path)

    def _settings_to_save(self) -> dict[str, Any]:
        settings = self.settings | self.context.settings() | self.defaults.to_save(self.unsaved_options)
        return settings | ({"room": self.room} if self.room else {})

    def _snapshot(self, path: Path) -> None:
        with self.queue.settled():
            for job in self.context.cancel_prefills():
                job.done.wait()
            if self.client.engine.is_open:
                settings = self._settings_to_save()
                resuming.take(path, self.client, self.transcript, self.context.windows, settings, self.salt)
