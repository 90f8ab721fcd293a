"""A full-text index of a conversation's messages, in an in-memory SQLite database."""

import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from unspool.chat.message import Message
from unspool.errors import OptionError
from unspool.text.terms import terms

_DEFAULT_BUDGET = 192  # tokens
MAX_POSTINGS = 32  # the newest messages read for each term, which bounds the work however long the history is


class MessageIndex:
    """Only ever added to, so forks share it: an entry counts for a history that still holds that very message."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[int, Message]] = []
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._db.execute("CREATE VIRTUAL TABLE said USING fts5(terms, content='', detail=none, columnsize=0)")

    def add(self, history: Sequence[Message], indices: Sequence[int]) -> None:
        rows = [" ".join(terms(history[index].content, common=False)) for index in indices]
        with self._lock:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO said(rowid, terms) VALUES (?, ?)", enumerate(rows, len(self._entries)))
            self._db.execute("COMMIT")
            self._entries += [(index, history[index]) for index in indices]

    def search(self, term: str, history: Sequence[Message]) -> list[int]:
        query = "SELECT rowid FROM said WHERE said MATCH ? ORDER BY rowid DESC LIMIT ?"
        with self._lock:
            entries = [self._entries[row] for (row,) in self._db.execute(query, (f'"{term}"', MAX_POSTINGS))]
        return [index for index, message in entries if index < len(history) and history[index] is message]


@dataclass
class RecallMemory:
    """A conversation's recall budget, and how far its history has been indexed. A fork takes a shallow copy."""

    budget: int
    index: MessageIndex
    indexed: int = 0
    """How many leading messages are in the index."""

    @classmethod
    def of(cls, setting: object, context: int) -> "RecallMemory | None":
        if not isinstance(setting, int) or setting < 0:
            raise OptionError(f"recall must be True, False or a budget in tokens, not {setting!r:.40}.")
        budget = min(_DEFAULT_BUDGET, context // 4) if setting is True else min(setting, context // 2)
        return cls(budget, MessageIndex()) if setting else None

    def catch_up(self, history: Sequence[Message], length: int) -> None:
        self.index.add(history, range(self.indexed, length))
        self.indexed = max(self.indexed, length)

    def revise(self, history: Sequence[Message], at: int) -> None:
        if at < self.indexed:
            self.index.add(history, [at])

    def rewind(self, length: int) -> None:
        self.indexed = min(self.indexed, length)
