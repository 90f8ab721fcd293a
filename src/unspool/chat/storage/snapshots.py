"""KV cache snapshots on disk, so that a conversation resumes without a prefill. Only a cache: any fault is a miss."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unspool._utils import files
from unspool.errors import StorageError

MOST_BYTES = 2**31
VERSION = 2
"""Part of every key, so that a snapshot of another version is a miss."""
_SUM, _LENGTH = 32, 8  # bytes: SHA-256 of all that follows, then the length of the JSON header


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps([1, value], default=repr).encode()).hexdigest()[:32]


def _folder() -> Path:
    return files.home() / "snapshots"


def write(label: str, key: str, header: Any, states: Sequence[bytes]) -> None:
    """Takes the place of the snapshot with this label. The least recently used go when the folder is full."""
    head = json.dumps([header, [len(state) for state in states]]).encode()
    blocks = [len(head).to_bytes(_LENGTH, "little"), head, *states]
    checksum = hashlib.sha256(key.encode())
    for block in blocks:
        checksum.update(block)
    remove(label)
    with suppress(OSError, StorageError):
        total = _SUM + sum(map(len, blocks))
        if total > MOST_BYTES:
            return
        for path in sorted(_folder().glob("*"), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > MOST_BYTES:
                path.unlink()
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        with files.atomic(_folder() / f"{label}-{key}.cells") as scratch, scratch.open("wb") as file:
            file.writelines([checksum.digest(), *blocks])


def read(key: str) -> tuple[Any, list[bytes]] | None:
    for path in _folder().glob(f"*-{key}.cells"):
        with suppress(OSError):
            data = memoryview(path.read_bytes())
            checksum = hashlib.sha256(key.encode())
            checksum.update(data[_SUM:])
            if checksum.digest() != data[:_SUM]:
                path.unlink()
                continue
            at = _SUM + _LENGTH + int.from_bytes(data[_SUM : _SUM + _LENGTH], "little")
            header, sizes = json.loads(bytes(data[_SUM + _LENGTH : at]))
            states = [bytes(data[at : (at := at + size)]) for size in sizes]
            with suppress(OSError):
                os.utime(path)
            return header, states
    return None


def remove(label: str) -> None:
    with suppress(OSError):
        for path in _folder().glob(f"{label}-*.cells"):
            path.unlink()
