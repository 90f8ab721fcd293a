"""Chats and rooms in SQLite. Any number of processes may share one store."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from unspool._utils import files
from unspool.chat.documents.document import Document
from unspool.chat.message import Message
from unspool.chat.storage import saved, snapshots
from unspool.chat.storage.connection import Connection
from unspool.errors import InputError, StorageError
from unspool.text.terms import terms

VERSION = 2
_FIRST_SCHEMA = (
    """CREATE TABLE chats (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, model TEXT NOT NULL, settings TEXT NOT NULL,
        updated REAL NOT NULL, revision INTEGER NOT NULL)""",
    """CREATE TABLE messages (
        id INTEGER PRIMARY KEY, chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,
        role TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (chat, position))""",
    "CREATE VIRTUAL TABLE search USING fts5(terms, detail=none, columnsize=0)",
    "CREATE TRIGGER unindex AFTER DELETE ON messages BEGIN DELETE FROM search WHERE rowid = old.id; END",
)
_MIGRATIONS = (
    _FIRST_SCHEMA,
    (
        "ALTER TABLE messages ADD COLUMN created REAL",
        """CREATE TABLE documents (
            chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL, body TEXT NOT NULL,
            PRIMARY KEY (chat, position))""",
        """CREATE TABLE vectors (
            chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE, embedder TEXT NOT NULL, passage BLOB NOT NULL,
            vector BLOB NOT NULL, PRIMARY KEY (chat, embedder, passage))""",
    ),
)
"""From each version to the next. An older store is read as it is, and migrated by its first write."""
_SUMMARY = """
    SELECT id, kind, model, updated, revision, (SELECT count(*) FROM messages WHERE chat = chats.id),
        (SELECT body FROM messages WHERE chat = chats.id AND role != 'system' ORDER BY position LIMIT 1)
    FROM chats"""


@dataclass(frozen=True)
class Summary:
    id: int
    kind: str
    model: str
    updated: float
    revision: int
    """Counts the writes, so that a writer notices another."""
    messages: int
    title: str


class Store:
    """A SQLite database of chats and rooms. Any number of threads and processes may share one."""

    def __init__(self, path: files.StrPath | None = None) -> None:
        """By default, the store that the terminal uses. ":memory:" keeps nothing."""
        self.path = Path(path) if path == ":memory:" else files.located(path or files.home() / "chats.sqlite3")
        self.is_in_memory = str(self.path) == ":memory:"
        """Whether it lasts only as long as this object."""
        with files.writing(self.path):
            if not self.is_in_memory and not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)
        self._writer = Connection(self.path)
        if self._version() == 0:
            with self._writing():
                pass
        self._writer.if_free("PRAGMA journal_mode = WAL")
        # Readers have their own, so that they never queue behind a write that is waiting for another process.
        self._reader = self._writer if self.is_in_memory else Connection(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database."""
        self._reader.close()
        self._writer.close()

    def summaries(self, kind: str | None = None, limit: int = -1) -> list[Summary]:
        """Each stored conversation's id, kind, model, time and title, newest first."""
        return self._summaries("WHERE ?1 IS NULL OR kind = ?1 ORDER BY updated DESC LIMIT ?2", kind, limit)

    def summary(self, chat: int) -> Summary:
        """As `summaries`, for one id."""
        found = self._summaries("WHERE id = ?", chat) if 0 < chat < 2**63 else []
        if not found:
            raise InputError(f"There is no stored chat {chat}. `unspool chats` lists them.")
        return found[0]

    def read(self, chat: int) -> tuple[Summary, saved.SavedChat]:
        """A conversation's summary, and its messages and settings."""
        with self._reader.transaction() as db:
            summary = self.summary(chat)
            (settings,) = db.execute("SELECT settings FROM chats WHERE id = ?", (chat,)).fetchone()
            rows = db.execute("SELECT body FROM messages WHERE chat = ? ORDER BY position", (chat,))
            document = json.loads(settings) | {"messages": [json.loads(body) for (body,) in rows]}
            if db.execute("PRAGMA user_version").fetchone() > (1,):
                times = db.execute("SELECT created FROM messages WHERE chat = ? ORDER BY position", (chat,))
                bodies = db.execute("SELECT body FROM documents WHERE chat = ? ORDER BY position", (chat,))
                document |= {"created": [time for (time,) in times], "documents": [json.loads(b) for (b,) in bodies]}
        return summary, replace(
            saved.parse(document, f"Stored chat {chat}"), vector_reader=partial(self.read_vectors, chat)
        )

    def read_vectors(self, chat: int, embedder: str) -> dict[bytes, bytes]:
        """They are only a cache, so any fault gives none."""
        with suppress(StorageError), self._reader.locked() as db:
            rows = db.execute("SELECT passage, vector FROM vectors WHERE chat = ? AND embedder = ?", (chat, embedder))
            return {passage: vector for passage, vector in rows if isinstance(vector, bytes)}
        return {}

    def write_vectors(self, chat: int, embedder: str, vectors: Mapping[bytes, bytes]) -> None:
        with self._writing() as db:
            rows = ((chat, embedder, *pair) for pair in vectors.items())
            db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?, ?)", rows)

    def search(self, text: str, limit: int = 50) -> list[tuple[int, int, dict[str, Any]]]:
        """The chat, position and message wherever all the words occur, best first. Punctuation means nothing."""
        query = " ".join(f'"{term}"' for term in terms(text)[:200])
        statement = """SELECT chat, position, body FROM search JOIN messages ON messages.id = search.rowid
            WHERE search MATCH ? ORDER BY rank LIMIT ?"""
        with self._reader.transaction() as db:
            rows = db.execute(statement, (query, limit)) if query else ()
            return [(chat, position, json.loads(body)) for chat, position, body in rows]

    def remove(self, chat: int) -> None:
        """Delete a conversation and its snapshot."""
        self.summary(chat)
        with self._writer.transaction("IMMEDIATE") as db:
            db.execute("DELETE FROM chats WHERE id = ?", (chat,))
        self._writer.if_free("PRAGMA wal_checkpoint(TRUNCATE)")  # or its text would linger in the log
        snapshots.remove(self.label(chat))

    def label(self, chat: int) -> str:
        """The name of a conversation's KV cache snapshot."""
        return f"{snapshots.digest(str(self.path.absolute()))[:8]}.{chat}"

    def write(
        self,
        chat: int | None,
        revision: int,
        model: str,
        settings: dict[str, Any],
        start: int,
        tail: Sequence[Message],
        first_document: int = 0,
        documents: Sequence[Document] = (),
    ) -> int | None:
        """Replace the messages from `start` on, and the documents likewise, in a new chat if `chat` is None.

        Returns the chat's id; or None, with nothing changed, if someone else has written since `revision`.
        """
        values = (model, saved.to_json(settings), time.time())
        rows = [(m.role, saved.to_json(saved.message_form(m)), m.created, " ".join(terms(m.content))) for m in tail]
        bodies = [saved.to_json(asdict(document)) for document in documents]
        with self._writing() as db:
            if chat is None:
                insert = "INSERT INTO chats (model, settings, updated, kind, revision) VALUES (?, ?, ?, ?, 1)"
                chat = db.execute(insert, (*values, saved.kind_of(settings))).lastrowid
            else:
                update = """UPDATE chats SET model = ?, settings = ?, updated = ?, revision = revision + 1
                    WHERE id = ? AND revision = ?"""
                if not db.execute(update, (*values, chat, revision)).rowcount:
                    return None
                db.execute("DELETE FROM messages WHERE chat = ? AND position >= ?", (chat, start))
                db.execute("DELETE FROM documents WHERE chat = ? AND position >= ?", (chat, first_document))
            for position, body in enumerate(bodies, first_document):
                db.execute("INSERT INTO documents VALUES (?, ?, ?)", (chat, position, body))
            for position, (role, body, created, words) in enumerate(rows, start):
                insert = "INSERT INTO messages (chat, position, role, body, created) VALUES (?, ?, ?, ?, ?)"
                row = db.execute(insert, (chat, position, role, body, created)).lastrowid
                db.execute("INSERT INTO search (rowid, terms) VALUES (?, ?)", (row, words))
        return chat

    def _summaries(self, clause: str, *values: object) -> list[Summary]:
        with self._reader.locked() as db:
            return [
                Summary(*row[:-1], title=" ".join(json.loads(row[-1])["content"][:200].split()) if row[-1] else "")  # type: ignore[misc]
                for row in db.execute(f"{_SUMMARY} {clause}", values)
            ]

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._writer.transaction("IMMEDIATE") as db:
            for version in range(self._version(), VERSION):
                for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                    db.execute(statement)
            yield db

    def _version(self) -> int:
        with self._writer.locked() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StorageError(
                f"{self.path} was written by a newer Unspool (schema {version}; this one reads up to {VERSION}), and "
                "is left untouched. Upgrade Unspool, or chat with --no-save."
            )
        return int(version)
