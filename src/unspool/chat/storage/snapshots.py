"""Where chats keep their snapshots, which are files of the KV cache's disk tier, and when those are removed.

The whole window can be read from one, so it lies beside the store or the file that it belongs to, and nowhere else.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from unspool._utils import files
from unspool.engine.kv_cache import disk_file
from unspool.engine.kv_cache.disk_file import SUFFIX, digest

__all__ = ["SUFFIX", "digest"]

MOST_BYTES = 2**31
"""Of one folder's snapshots together."""


def beside(path: files.StrPath) -> Path:
    """Where a saved file's snapshot is."""
    return Path(f"{files.located(path)}{SUFFIX}")


def folder_of(store: Path) -> Path:
    return Path(f"{os.path.realpath(store)}-snapshots")


def sweep(folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Remove the snapshots, whole or half written, whose labels are not wanted."""
    for path in disk_file.listed(folder):
        if not is_wanted(path.name.removeprefix(".").partition(SUFFIX)[0]):
            disk_file.remove(path)


def remove_unowned() -> None:
    """Earlier releases kept all snapshots in one folder, where they outlived their chats."""
    if os.path.isdir(folder := files.home() / "snapshots"):
        disk_file.trim(folder, -1)
        with suppress(OSError):
            folder.rmdir()
