"""`Collection`: its name, its embedder and its warnings. `updating.py` writes its file, and `searching.py` reads it."""

import os
import re
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from unspool._utils import files
from unspool._utils.files import StrPath
from unspool._utils.strings import checked_text
from unspool.embedding.models import Embedder, Reranker
from unspool.errors import InputError, OptionError, StorageError, UnspoolWarning, suggest
from unspool.frontend.reply.reply import Source
from unspool.retrieval.collection import database, searching, updating
from unspool.retrieval.collection.updating import Update
from unspool.retrieval.document import Document
from unspool.retrieval.embedders import DEFAULT, EmbedderChoice, reranker_of
from unspool.retrieval.ranking import Query
from unspool.retrieval.selection import RERANKED, Hit, reranked

_SUFFIX = ".sqlite3"
_NAME = re.compile(r"\w[\w .-]{0,79}(?<![ .])")


def collection_names() -> list[str]:
    return sorted(path.stem for path in (files.home() / "collections").glob(f"*{_SUFFIX}"))


class Collection:
    """Files and folders to ask questions of (RAG), indexed in one SQLite file that any chats and processes share.

    `source` is a name, for a file under UNSPOOL_HOME, or the `Path` of a file. It remembers the `embedder` that it
    was made with. Given another, `add` and `update` embed everything again. With None, only words are used.
    """

    def __init__(self, source: StrPath, *, embedder: Embedder | StrPath | None = DEFAULT) -> None:
        if not isinstance(source, os.PathLike) and not (isinstance(source, str) and _NAME.fullmatch(source)):
            raise InputError(
                f"{source!r:.90} cannot name a collection. Use up to 80 letters, digits, spaces, dots and hyphens, or "
                "give its file as a pathlib.Path."
            )
        is_named = isinstance(source, str)
        self.path: Path = files.home() / "collections" / f"{source}{_SUFFIX}" if is_named else files.located(source)
        """Its SQLite file, which the first `add` makes."""
        if os.path.isdir(self.path):
            raise InputError(f"{self.path} is a folder. Give the collection a name, and add the folder to that.")
        self.name: str = self.path.stem
        """As it was given, or its file's."""
        self.reference: str | dict[str, str] = self.name if is_named else {"path": str(self.path)}
        """Internal: how a saved chat names it."""
        self._embedder = EmbedderChoice(embedder, None)
        self._argument = self.name if is_named else self.path  # of a command that means it
        self._searcher, self._next_check = searching.Searcher(self.path), 0.0

    def __repr__(self) -> str:
        return f"<Collection {self.path}>"

    @classmethod
    def typed(cls, word: str, *, embedder: Any = DEFAULT) -> Self:
        """Internal: from a command line, where a path has a slash or a database's suffix."""
        is_path = re.search(r"[/\\]|\.(sqlite3?|db)$", word)
        return cls(Path(word) if is_path else word, embedder=embedder)

    @classmethod
    def of(cls, given: Any, *, embedder: Any = DEFAULT) -> "Collection":
        """Internal: from a collection, what one is made from, or a `reference`."""
        if isinstance(given, Mapping) and isinstance(given.get("path"), str):
            given = Path(given["path"])
        return given if isinstance(given, Collection) else cls(given, embedder=embedder)

    def checked(self) -> Self:
        """Internal: raises unless it exists and can be read."""
        if not self.path.exists():
            raise InputError(self._missing())
        self._settings()
        return self

    @property
    def roots(self) -> list[Path]:
        """The files and folders that were added."""
        return list(map(Path, self._settings()["roots"]))

    @property
    def files(self) -> list[str]:
        """The files that it holds text of, named as in a `Source`."""
        return searching.file_names(self.path)

    @property
    def embedder(self) -> str | None:
        """The name of the embedder that it remembers."""
        return self._settings().get("embedder")

    def add(self, *paths: StrPath | Iterable[StrPath], progress: bool = False) -> Update:
        """Follow these files and folders, and `update`.

        Hidden files, those that a .gitignore names, and links out of a folder are left out.
        """
        roots = [
            _real(one)
            for given in paths
            for one in (given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given])
        ]
        for root in roots:
            if not os.path.isdir(root) and not os.path.isfile(root):
                raise InputError(f"There is no file or folder {root}. Check the path.")
        self._embedder.check()
        with database.writing(self.path) as db:
            known = database.settings(db)
            roots = [os.path.join(root, "") if os.path.isdir(root) else root for root in roots]
            database.put(db, roots=list(dict.fromkeys([*known["roots"], *roots])))
            if "revision" not in known:
                database.put(db, embedder=self._embedder.lasting_name)
        return self._update(progress)

    def update(self, *, progress: bool = False) -> Update:
        """Read the files that are new or changed, and erase those that are gone. A warning names what is skipped.

        Progress is shown on a terminal; with `progress`, on any standard error, and the warning is left to the caller.
        """
        self.checked()._embedder.check()
        return self._update(progress)

    def remove(self, *paths: StrPath) -> Update:
        """Stop following files and folders that were added, and erase their text."""
        with database.writing(self.checked().path) as db:
            roots = {os.path.normpath(root): root for root in database.settings(db)["roots"]}
            for path in dict.fromkeys(map(_real, paths)):
                if not roots.pop(path, None):
                    raise InputError(
                        f"{path} was not added to {self.name}, which follows {', '.join(roots) or 'nothing else'}. "
                        "To leave out a part of a folder, name it in a .gitignore there, and update."
                    )
            database.put(db, roots=list(roots.values()))
        return self._update(progress=False)

    def delete(self) -> None:
        """Delete the collection's file. The files that it was made from stay."""
        if not self.path.exists():
            raise InputError(self._missing())
        if not isinstance(self.reference, str):  # a path may be that of any file
            self._settings()
        with files.writing(self.path):
            self.path.unlink()
            Path(f"{self.path}-journal").unlink(missing_ok=True)

    def search(self, query: str, *, limit: int = 10, reranker: Reranker | StrPath | None = None) -> list[Source]:
        """The passages that best match, by words and by meaning, best first. A `reranker` reorders them."""
        if not isinstance(limit, int) or limit < 0:
            raise OptionError(f"limit must be a whole number from 0 up, not {limit!r:.40}.")
        model = reranker_of(reranker)
        hits = self.hits(checked_text(query, "A query"), max(limit, RERANKED) if model else limit)
        return [hit.source for hit in (reranked(hits, query, model) if model else hits)[:limit]]

    def num_changes(self) -> int:
        """How many files are new, changed or gone since the last update."""
        return updating.changes(self.path).num_files

    def document(self, file: str) -> Document | None:
        """Internal: the text of a `Source.file` as it was indexed. A chat may have put the collection before that."""
        for name in (file, file.removeprefix(f"{self.name}/"), file.removeprefix(f"{self.path}/")):
            if text := searching.text_of(self.path, name):
                return Document(file, text)
        return None

    def hits(self, text: str, limit: int) -> list[Hit]:
        """Internal: as `search`, with scores."""
        if not self.path.exists():
            warnings.warn(self._missing(), UnspoolWarning, stacklevel=3)
        known = self._settings()
        embedder = self._chosen(known).get() if known.get("identity") and text.strip() else None
        if embedder and embedder.identity != known["identity"]:
            message = (
                f"The collection {self.name} is searched by words alone, since its vectors are not those of "
                f"{embedder.name}. Use the embedder that made them, {known['embedder']}, or update it with this one."
            )
            warnings.warn(message, UnspoolWarning, stacklevel=3)
            embedder = None
        return self._searcher.hits(Query.of(text, embedder), known.get("identity"), limit)

    def follow_changes(self) -> None:
        """Internal: before a chat's search, warn if it is stale, and update it if that is little work."""
        if (started := time.monotonic()) < self._next_check:
            return
        found = updating.changes(self.path)
        spent = time.monotonic() - started
        self._next_check = started + 50 * spent * (found.unchanged > 1000)  # a large folder is not walked at each turn
        if not found.num_files:
            return
        outcome = " ".join([*found.notes[:1], f"Update it with: unspool index {self._argument}"])
        try:
            if updating.catch_up(self.path, found, self._chosen(self._settings())):
                outcome = " ".join(["It has been updated.", *updating.skipped(self.path, found.stamps)])
        except StorageError as error:
            outcome = str(error)
        changed = "1 file has" if found.num_files == 1 else f"{found.num_files:,} files have"
        message = f"The collection {self.name} is stale: {changed} changed since it was indexed. {outcome}"
        warnings.warn(message, UnspoolWarning, stacklevel=2)

    def _update(self, progress: bool) -> Update:
        found = updating.changes(self.path)
        updating.store_words(self.path, found, progress=progress)
        known = self._settings()
        chosen = self._chosen(known)
        embedder = chosen.get() if known.get("to_embed") or chosen is self._embedder else None
        if embedder and (known.get("to_embed") or embedder.identity != known.get("identity")):
            updating.store_vectors(self.path, embedder, chosen.lasting_name or "", progress=progress)
        if not progress and (new := [*found.notes, *updating.skipped(self.path, found.stamps)]):
            more = f"\nAnd {len(new) - 20:,} more, which `skipped` lists." * (len(new) > 20)
            message = f"The collection {self.name} leaves something out.\n" + "\n".join(new[:20]) + more
            warnings.warn(message, UnspoolWarning, stacklevel=3)
        return Update(len(found.stamps), len(found.gone), found.unchanged, (*found.notes, *updating.skipped(self.path)))

    def _settings(self) -> dict[str, Any]:
        return database.stored_settings(self.path)

    def _chosen(self, known: Mapping[str, Any]) -> EmbedderChoice:
        return EmbedderChoice(known.get("embedder"), None) if self._embedder.name == DEFAULT else self._embedder

    def _missing(self) -> str:
        hint = suggest(self.name, collection_names()) or f" Make it with: unspool index {self._argument} FOLDER"
        return f"There is no collection {self._argument}.{hint}"


def _real(path: Any) -> str:
    return os.path.realpath(files.located(path))
