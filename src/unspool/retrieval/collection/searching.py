"""Search a collection, and look its files up. Its index is held in memory, and its texts stay in the file."""

import os
import sqlite3
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unspool.frontend.reply.reply import Source
from unspool.retrieval.collection import database
from unspool.retrieval.collection.updating import base_of
from unspool.retrieval.index import PassageIndex
from unspool.retrieval.ranking import Listing, Query, Weights, rank
from unspool.retrieval.reading.folders import name_in
from unspool.retrieval.selection import Hit, excerpts, spread

PARAGRAPHS = Weights(2.5, {}, feedback=1.5, section=0.5)

_AT_ONCE = 4096  # vectors


def file_names(path: Path) -> list[str]:
    with database.reading(path) as db:
        base = base_of(database.settings(db)["roots"])
        found = db.execute("SELECT path FROM files WHERE id IN (SELECT file FROM passages) ORDER BY path")
        return [name_in(base, os.fsdecode(file)) for (file,) in found]


def text_of(path: Path, name: str) -> str:
    """Of one of the `file_names`, as it was indexed. Empty for any other name."""
    with database.reading(path) as db:
        file = os.path.normpath(os.path.join(base_of(database.settings(db)["roots"]), name)).encode(errors="replace")
        found = "SELECT before || text FROM passages JOIN files ON files.id = file WHERE path = ? ORDER BY start"
        return "".join(text for (text,) in db.execute(found, (file,)))


class Searcher:
    """Searches one file from any thread, and loads its index again when it has been written to."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._snapshot: _Snapshot | None = None

    def hits(self, query: Query, identity: str | None, limit: int) -> list[Hit]:
        """The query's vector counts only if the file still has the vectors of the embedder with that `identity`."""
        with database.reading(self._path) as db:
            now = database.settings(db)
            with self._lock:
                if self._snapshot is None or self._snapshot.revision != now.get("revision"):
                    self._snapshot = None  # so that two are never in memory
                    self._snapshot = _Snapshot(db)
                snapshot = self._snapshot
            query = query if now.get("identity") == identity else query._replace(vector=None)
            return list(snapshot.hits(db, query, limit))


class _Snapshot:
    """The terms and the vectors of one revision."""

    def __init__(self, db: sqlite3.Connection) -> None:
        settings, index = database.settings(db), PassageIndex()
        self.revision = settings.get("revision")
        self._base = base_of(settings["roots"])
        self._ids, self._files, self._sections = array("q"), array("q"), array("i")
        last, number = None, -1
        for id, file, section, terms in db.execute("SELECT id, file, section, terms FROM passages ORDER BY id"):
            index.add(terms)
            last, number = (file, section), number + ((file, section) != last)
            self._ids.append(id)
            self._files.append(file)
            self._sections.append(number)
        found = db.execute("SELECT id, vector FROM passages JOIN vectors USING (digest)")
        while some := found.fetchmany(_AT_ONCE):
            ids, vectors = zip(*some, strict=True)
            rows = np.searchsorted(self._ids, ids).tolist()
            index.set_vectors(rows, np.frombuffer(b"".join(vectors), np.int8).reshape(len(rows), -1))
        self._listing = Listing(index, np.arange(len(index), dtype=np.int32), np.array(self._sections, np.int32))

    def hits(self, db: sqlite3.Connection, query: Query, limit: int) -> Iterator[Hit]:
        """`db` must show this revision."""
        found = excerpts(rank(self._listing, query, PARAGRAPHS, 12 * limit), self._sections, 1, 3 * limit)
        for at in spread([one.score for one in found], [self._files[one.core[0]] for one in found])[:limit]:
            one = found[at]
            yield Hit(self._source(db, *one.core), self._source(db, *one.wider), one.score, one.evidence)

    def _source(self, db: sqlite3.Connection, first: int, last: int) -> Source:
        (path, start, place, heading, header, _, text), *rest = db.execute(
            "SELECT path, start, place, heading, header, before, text FROM passages JOIN files ON files.id = file "
            "WHERE passages.id BETWEEN ? AND ? ORDER BY passages.id",
            (self._ids[first], self._ids[last]),
        )
        text = header + text + "".join(before + more for *_, before, more in rest)
        return Source(name_in(self._base, os.fsdecode(path)), place, text, start, heading, header)
