"""A collection's SQLite file.

It keeps a rollback journal and no log, so that it is one file that can be copied or read from a read-only disk. Each
use opens its own connection, and no transaction waits for a reader or an embedder.
"""

import json
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from unspool._utils import files
from unspool.errors import StorageError, UnspoolError

VERSION = 1
"""It also stands for how passages are split and how their terms are made, since both are stored."""

_APPLICATION = int.from_bytes(b"UnsC")
_BUSY_TIMEOUT = 60  # seconds
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    # `path` is in the system's own bytes. `notes` is a JSON list of what was not read.
    "CREATE TABLE files (id INTEGER PRIMARY KEY, path BLOB UNIQUE NOT NULL, stamp TEXT NOT NULL, notes TEXT)",
    # `before` is the text since the last passage, so that a file's rows hold all its text, once. A section is named by
    # the `start` of its first passage. `digest` is of the text that is embedded.
    """CREATE TABLE passages (
        id INTEGER PRIMARY KEY, file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE, section INTEGER NOT NULL,
        digest BLOB NOT NULL, terms BLOB NOT NULL, start INTEGER NOT NULL, place TEXT NOT NULL, heading TEXT NOT NULL,
        header TEXT NOT NULL, before TEXT NOT NULL, text TEXT NOT NULL)""",
    "CREATE INDEX passages_of_file ON passages (file)",
    "CREATE TABLE vectors (digest BLOB UNIQUE NOT NULL, vector BLOB NOT NULL)",  # a signed byte for each dimension
)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view. A file that is missing or still empty is read as an empty collection."""
    with _connected(path) as db:
        db.execute("BEGIN")
        if _has_schema(db, path):
            yield db
            return
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(_SCHEMA))
        yield db


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction, after which every reader loads the index again."""
    if not path.exists():
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # it holds the text of private files
    with _connected(path) as db:
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        for statement in () if _has_schema(db, path) else _SCHEMA:
            db.execute(statement)
        yield db
        put(db, revision=secrets.token_hex(8))
        db.execute("COMMIT")


def vacuum(path: Path) -> None:
    """Write the file anew. SQLite may otherwise leave copies of a deleted row in the unused parts of its pages."""
    with _connected(path) as db:
        db.execute("VACUUM")


def settings(db: sqlite3.Connection) -> dict[str, Any]:
    """`roots`, the files and folders that it follows; `embedder` and `identity`, whose vectors it holds; `revision`;
    and what an update has yet to do: `to_embed` and `to_erase`."""
    found = {key: json.loads(value) for key, value in db.execute("SELECT key, value FROM settings")}
    return {"roots": [], "embedder": None} | found


def stored_settings(path: Path) -> dict[str, Any]:
    with reading(path) as db:
        return settings(db)


def put(db: sqlite3.Connection, **values: Any) -> None:
    db.executemany("REPLACE INTO settings VALUES (?, ?)", [(key, json.dumps(value)) for key, value in values.items()])


def _has_schema(db: sqlite3.Connection, path: Path) -> bool:
    if db.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION:
        files.require_version(db.execute("PRAGMA user_version").fetchone()[0], VERSION, str(path))
        return True
    if db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StorageError(f"{path} is a database, but not a collection. Choose another path.")
    return False


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        target = path if path.exists() else ":memory:"
        with closing(sqlite3.connect(target, _BUSY_TIMEOUT, isolation_level=None)) as db:
            yield db
    except UnspoolError:
        raise
    except (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError) as error:  # or a damaged row
        remedy = {
            sqlite3.SQLITE_BUSY: "Another program is holding it: close that one",
            sqlite3.SQLITE_NOTADB: "Give the path of a collection's own file, and add documents to that",
            sqlite3.SQLITE_CORRUPT: "Delete it, and index its folders again",
        }.get(
            getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT),
            "Check the disk's free space and the file's permissions",
        )
        raise StorageError(f"The collection {path} cannot be used: {error}. {remedy}.") from error
