"""A SQLite connection that threads share, whose errors name the cause and the remedy."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unspool.errors import StorageError

_BUSY_TIMEOUT = 20  # seconds, for another process's transaction
_BRIEF_TIMEOUT = 0.1


class Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._closed = False
        with self._explained():
            self._db = sqlite3.connect(path, _BUSY_TIMEOUT, check_same_thread=False, isolation_level=None)
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA secure_delete = ON")

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._closed = True

    @contextmanager
    def locked(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            if self._closed:
                raise StorageError(f"The chat store {self._path} is closed. Keep it open until its chats' replies end.")
            yield self._db

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[sqlite3.Connection]:
        with self.locked() as db:
            db.execute(f"BEGIN {mode}")
            try:
                yield db
                db.execute("COMMIT")
            finally:
                if db.in_transaction:
                    db.execute("ROLLBACK")

    def if_free(self, statement: str) -> None:
        """Run upkeep that can be left for next time, if the file is in use or read-only."""
        with self.locked() as db:
            db.execute(f"PRAGMA busy_timeout = {_BRIEF_TIMEOUT * 1000:.0f}")
            with suppress(sqlite3.OperationalError):
                db.execute(statement).fetchall()
            db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT * 1000}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:  # or a damaged row
            locked = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            remedy = (
                f"Another program has held it for {_BUSY_TIMEOUT} seconds: close that one"
                if locked
                else "Check the disk's free space and the file's permissions; if it is damaged, move it away"
            )
            raise StorageError(
                f"The chat store {self._path} cannot be used: {error}. {remedy}. --no-save chats without it."
            ) from error
