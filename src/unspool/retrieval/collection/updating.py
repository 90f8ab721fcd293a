"""Bring a collection's file up to date with its folders.

All words are stored before the first vector, and each second's work is committed, so a search need not wait for the
end, and an update that was killed goes on where it was.
"""

import json
import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from unspool.embedding.models import Embedder
from unspool.errors import InputError, StorageError
from unspool.retrieval.collection import database
from unspool.retrieval.document import Document
from unspool.retrieval.embedders import EmbedderChoice
from unspool.retrieval.index import packed_terms, passage_digest, quantized
from unspool.retrieval.passages import labelled
from unspool.retrieval.readers import read_found
from unspool.retrieval.reading import folders
from unspool.retrieval.sections import label_of, sections

PASSAGE_BYTES = 400
"""About a paragraph. A collection has too many sentences for a vector each."""

_SECONDS_TO_COMMIT = 1.0
_BATCH = 128
_MOST_FILES_AT_A_TURN, _MOST_BYTES_AT_A_TURN = 20, 2**20  # that a chat reads by itself


@dataclass(frozen=True)
class Update:
    """What `Collection.add` or `update` did."""

    read: int
    """How many files were new or changed."""
    removed: int
    unchanged: int
    skipped: tuple[str, ...]
    """For each file or page that is not in the collection, its name and the cause."""


class Changes(NamedTuple):
    """How the folders differ from what was stored."""

    stamps: dict[str, str]
    """Of the files that are new or changed."""
    gone: list[str]
    unchanged: int
    notes: list[str]
    """On what the folders hold that cannot be listed."""
    base: str

    @property
    def num_files(self) -> int:
        return len(self.stamps) + len(self.gone)


def base_of(roots: Sequence[str]) -> str:
    """The folder that files are named from: the deepest one that holds them all. A folder's root ends in a slash."""
    try:
        return os.path.commonpath([os.path.dirname(root) for root in roots])
    except ValueError:  # there is none, or they are on several drives
        return ""


def changes(path: Path) -> Changes:
    with database.reading(path) as db:
        roots = database.settings(db)["roots"]
        stored = {os.fsdecode(file): stamp for file, stamp in db.execute("SELECT path, stamp FROM files")}
    found, left_out, base = dict[str, str](), dict[str, str](), base_of(roots)
    notes = [f"{root} is not there any more." for root in roots if not os.path.exists(root)]
    for stamps, causes in (folders.walk(os.path.normpath(root)) for root in roots if os.path.exists(root)):
        found |= stamps
        left_out |= causes
    for own in (os.path.realpath(path), f"{os.path.realpath(path)}-journal"):
        found.pop(own, None)
    notes += [f"{folders.name_in(base, file)} {cause}" for file, cause in left_out.items()]
    stamps = {file: stamp for file, stamp in found.items() if stored.get(file) != stamp}
    return Changes(stamps, [file for file in stored if file not in found], len(found) - len(stamps), notes, base)


def catch_up(path: Path, found: Changes, chosen: EmbedderChoice) -> bool:
    """Store the changes if that is little enough work for a chat's turn. Returns whether it was."""
    known, size = database.stored_settings(path), sum(int(stamp.partition(" ")[0]) for stamp in found.stamps.values())
    is_small = found.num_files <= _MOST_FILES_AT_A_TURN and size <= _MOST_BYTES_AT_A_TURN
    if not (is_small and all(map(os.path.exists, known["roots"]))):  # a folder that is missing may only be unplugged
        return False
    store_words(path, found, progress=False)
    is_whole = known.get("identity") and not known.get("to_embed")  # or the rest might take hours
    if is_whole and (embedder := chosen.get()) and embedder.identity == known["identity"]:
        store_vectors(path, embedder, known["embedder"], progress=False)
    return True


def skipped(path: Path, only: Collection[str] | None = None) -> list[str]:
    """What was not read of the stored files, or of `only` some, and why."""
    with database.reading(path) as db:
        found = db.execute("SELECT path, notes FROM files WHERE notes IS NOT NULL ORDER BY path").fetchall()
    return [note for file, notes in found if only is None or os.fsdecode(file) in only for note in json.loads(notes)]


def store_words(path: Path, found: Changes, *, progress: bool) -> None:
    def read() -> Iterator[tuple[str, Sequence[str], list[tuple[Any, ...]]]]:
        for file in _shown(sorted(found.stamps), "Reading", "file", progress):
            try:
                document = read_found(file, name := folders.name_in(found.base, file))
                yield file, document.warnings, list(_rows(document, os.path.splitext(name)[0]))
            except InputError as error:
                yield file, [str(error)], []

    if found.gone:
        with database.writing(path) as db:
            _delete(db, found.gone)
    for some in _by_the_second(read()):
        with database.writing(path) as db:
            _delete(db, [file for file, _, _ in some])
            for file, notes, rows in some:
                values = os.fsencode(file), found.stamps[file], json.dumps(notes) if notes else None
                id = db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?)", values).lastrowid
                db.executemany(f"INSERT INTO passages VALUES (NULL, {id}{', ?' * 9})", rows)
            database.put(db, to_embed=True)
    _erase(path)


def _erase(path: Path) -> None:
    """What is left of the files that were deleted or replaced. Until now, an edited or moved file found its vectors."""
    if not (wanted := database.stored_settings(path).get("to_erase")):
        return
    with database.writing(path) as db:
        db.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM passages)")
    database.vacuum(path)
    with database.writing(path) as db:
        database.put(db, to_erase=database.settings(db)["to_erase"] - wanted)


def store_vectors(path: Path, embedder: Embedder, name: str, *, progress: bool) -> None:
    """Those that are missing. Any that another embedder made are dropped first."""
    missing = "FROM passages WHERE digest NOT IN (SELECT digest FROM vectors)"
    with database.writing(path) as db:
        if database.settings(db).get("identity") != embedder.identity:
            db.execute("DELETE FROM vectors")
        database.put(db, embedder=name, identity=embedder.identity, to_embed=True)
        ids = [id for (id,) in db.execute(f"SELECT min(id) {missing} GROUP BY digest ORDER BY 1")]

    def embed() -> Iterator[tuple[bytes, bytes]]:
        for start in range(0, len(ids), _BATCH):
            with database.reading(path) as db:
                listed = ",".join(map(str, ids[start : start + _BATCH]))
                rows = db.execute(f"SELECT heading, header, text FROM passages WHERE id IN ({listed})")
                texts = [labelled(label_of(heading, header), text) for heading, header, text in rows]
            vectors = quantized(embedder.embed(texts, kind="document")) if texts else ()
            yield from zip(map(passage_digest, texts), map(bytes, vectors), strict=True)

    for some in _by_the_second(_shown(embed(), "Embedding", "passage", progress, len(ids)), _BATCH):
        with database.writing(path) as db:
            if database.settings(db)["identity"] != embedder.identity:
                raise StorageError(f"Another program has given {path} another embedder. Let that one finish.")
            db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", some)
    with database.writing(path) as db:
        database.put(db, to_embed=bool(db.execute(f"SELECT 1 {missing} LIMIT 1").fetchone()))


def _delete(db: sqlite3.Connection, paths: Sequence[str]) -> None:
    if db.executemany("DELETE FROM files WHERE path = ?", [(os.fsencode(path),) for path in paths]).rowcount:
        database.put(db, to_erase=database.settings(db).get("to_erase", 0) + 1)


def _rows(document: Document, name: str) -> Iterator[tuple[Any, ...]]:
    """A file's name counts among the words of its first passage."""
    last = 0
    for section in sections(document, PASSAGE_BYTES):
        for start, end in section.ranges:
            text, header = document.text[start:end], section.header_at(start)
            indexed = labelled(label_of(section.heading, header), text)
            terms = packed_terms(indexed if last else f"{name}\n{indexed}")
            keys = section.ranges[0][0], passage_digest(indexed), terms
            place = document.place_of(start, section.heading)
            yield *keys, start, place, section.heading, header, document.text[last:start], text
            last = end


def _shown(items: Iterable[Any], what: str, unit: str, progress: bool, total: int | None = None) -> Iterable[Any]:
    """On a terminal, a bar once it takes a while. With `progress`, a log gets it too, less often."""
    bar = tqdm(items, what, total, unit=unit, leave=False, delay=1, disable=None)
    return tqdm(items, what, total, unit=unit, mininterval=10) if bar.disable and progress and (total or items) else bar


def _by_the_second(items: Iterable[Any], multiple: int = 1) -> Iterator[list[Any]]:
    some, deadline = [], time.monotonic() + _SECONDS_TO_COMMIT
    for item in items:
        some.append(item)
        if len(some) % multiple == 0 and time.monotonic() >= deadline:
            yield some
            some, deadline = [], time.monotonic() + _SECONDS_TO_COMMIT
    yield from [some] if some else []
