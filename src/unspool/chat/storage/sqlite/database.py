"""One store's file: opening and migrating it, reading and writing it, and erasing what was deleted."""

import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unspool._utils import files
from unspool.chat.storage import snapshots
from unspool.chat.storage.sqlite import rows, schema
from unspool.chat.storage.sqlite.connection import BRIEF_TIMEOUT, Connection
from unspool.chat.storage.sqlite.retries import Retries
from unspool.engine.kv_cache import disk
from unspool.errors import StorageError, UnspoolWarning

_DELETED = "SELECT coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'chats'), 0) - count(*) FROM chats"


class Database:
    """The connections to a store's file, which has the current schema from the moment that this exists."""

    def __init__(self, path: Path) -> None:
        self.path, is_in_memory = path, str(path) == ":memory:"
        with files.writing(path):
            if not is_in_memory and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
        self.writer = Connection(path)
        try:
            if self.version() < schema.VERSION:
                with self.writing() as db:  # one transaction, so that a kill leaves the old store
                    schema.migrate(db, self.version())
        except BaseException:
            self.writer.close()
            raise
        self.writer.if_free("PRAGMA journal_mode = WAL")
        # Readers have their own, so that they never queue behind a write that is waiting for another process.
        self.reader = self.writer if is_in_memory else Connection(path)
        with self.reader.locked() as db:
            db.create_function("has_title", 3, rows.has_words)
        self.retries = Retries()
        self.snapshot_folder = None if is_in_memory else snapshots.folder_of(path)
        self._num_rewritten = 0  # deleted chats, so that an erasure that only the log held up is not repeated whole
        snapshots.remove_unowned()
        with suppress(StorageError):  # it is left to the next program that can write
            self._erase(BRIEF_TIMEOUT)

    def close(self) -> None:
        self.writer.be_patient()
        is_whole = self.retries.close()
        self.reader.close()
        self.writer.close()
        if not is_whole:
            message = f"{self.path} could not be written before it was closed, so its last changes are incomplete."
            warnings.warn(message, UnspoolWarning, stacklevel=3)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.writer.transaction("IMMEDIATE") as db:
            self.version()  # a newer Unspool may have migrated it since it was opened
            yield db

    def version(self) -> int:
        """Raises if it is newer than this program's."""
        with self.writer.locked() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
        if not 0 <= version <= schema.VERSION:
            raise StorageError(
                f"{self.path} was written by a newer Unspool (schema {version}; this one reads up to "
                f"{schema.VERSION}), and is left untouched. Upgrade Unspool, or chat with --no-save."
            )
        return int(version)

    def has_chat(self, id: int | str) -> bool:
        with self.reader.locked() as db:
            return bool(db.execute("SELECT 1 FROM chats WHERE id = ?", (id,)).fetchall())

    def erase_or_retry(self, patience: float = BRIEF_TIMEOUT) -> str | None:
        """Erase the deleted chats, now or as soon as that works. Returns what is in the way, if anything."""
        try:
            if self._erase(patience):
                return None
            obstacle = f"Another program is reading {self.path}: close that one."
        except StorageError as error:
            obstacle = str(error)
        self.retries.add("erase", self.erase_or_retry)
        return obstacle

    def _erase(self, patience: float) -> bool:
        """False if a reader has kept the log in use for `patience` seconds. Does nothing if nothing is left.

        A DELETE leaves words in the segments of the full-text index, copies of rows in the unused parts of pages, and
        whole pages in the write-ahead log. Ids are never reused, so the store can count its deleted chats, whichever
        release deleted them. It records how many of them have been erased.
        """
        if self.snapshot_folder is None:
            return True
        snapshots.sweep(self.snapshot_folder, self.has_chat)
        with self.writer.waiting(patience) as db:
            (deleted,) = db.execute(_DELETED).fetchone()
            if db.execute("SELECT chats FROM erased").fetchone() == (deleted,):
                return True
            disk.clear()  # any of the prompts that `disk_cache` keeps may hold a deleted chat's words
            if deleted != self._num_rewritten:
                db.execute("INSERT INTO search (search) VALUES ('rebuild')")
                db.execute("VACUUM")
                self._num_rewritten = deleted
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return False
            db.execute("UPDATE erased SET chats = ?", (deleted,))
            return True
