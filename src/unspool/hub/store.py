"""The models that Unspool keeps: one folder a source, with a small record for each finished model."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from unspool._utils import files
from unspool.hub.gguf_names import parts_of

_VERSION = 1
UNTAGGED = "default"


@dataclass(frozen=True)
class StoredModel:
    """A model's files on this machine."""

    name: str
    tag: str
    path: Path
    projector: Path | None = None

    @property
    def parts(self) -> list[Path]:
        """The files of its weights, of which some may be gone."""
        return list(map(self.path.with_name, parts_of(self.path.name)))

    def size(self) -> int:
        """Bytes of the parts that are there."""
        return sum(part.stat().st_size for part in self.parts if part.exists())


class ModelFolder:
    """All that is kept for one repository or local folder."""

    def __init__(self, key: str) -> None:
        self.folder = files.home() / "models" / key.replace("/", "--")
        self.downloads = self.folder / "source"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that is working here, and clear away what a killed one left."""
        from filelock import FileLock

        lock = FileLock(self.folder.with_name(self.folder.name + ".lock"))
        with files.writing(self.folder):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            for leftover in self.folder.glob(".*.partial*"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def find(self, tag: str) -> StoredModel | None:
        """None if any of its files is gone, so that it is fetched or converted again. The tag may be a listed one."""
        stored = self._recorded(tag) or next((one for one in self.models() if one.tag.upper() == tag.upper()), None)
        if stored is None:
            return None
        needed = [*stored.parts, *filter(None, [stored.projector])]
        return stored if all(path.exists() for path in needed) else None

    def _recorded(self, tag: str) -> StoredModel | None:
        try:
            record = json.loads(self._record(tag).read_bytes())
            projector = self.folder / record["projector"] if record["projector"] else None
            stored = StoredModel(record["name"], record["tag"], self.folder / record["file"], projector)
            return stored if record["version"] == _VERSION and stored.path.exists() else None
        except (OSError, ValueError, KeyError, TypeError):  # the record is only an index, and is written again
            return None

    def record(self, tag: str, stored: StoredModel) -> StoredModel:
        projector = stored.projector and stored.projector.relative_to(self.folder).as_posix()
        file = stored.path.relative_to(self.folder).as_posix()
        record = {"version": _VERSION, "name": stored.name, "tag": stored.tag, "file": file, "projector": projector}
        files.write_text(self._record(tag), json.dumps(record))
        return stored

    def _record(self, tag: str) -> Path:
        return self.folder / f"{tag.replace('/', '--')}.json"

    def models(self) -> list[StoredModel]:
        found = (self._recorded(record.stem) for record in sorted(self.folder.glob("*.json")))
        return list({stored.path: stored for stored in found if stored}.values())

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def remove(self, stored: StoredModel | None = None) -> None:
        """Remove one model, or everything. The downloads go with the last model."""
        with self.locked(), files.writing(self.folder):
            for part in stored.parts if stored else ():
                part.unlink(missing_ok=True)
            if stored is None or not self.models():
                shutil.rmtree(self.folder)


def model_folders() -> list[ModelFolder]:
    return [ModelFolder(folder.name) for folder in sorted((files.home() / "models").glob("*")) if folder.is_dir()]
