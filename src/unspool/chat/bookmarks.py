"""Recognise a conversation that comes back as a plain list of messages, so that it goes on from its cells."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unspool.chat.message import Message
from unspool.engine.kv_cache.manager import CacheScope

_MOST = 1024


@dataclass(frozen=True)
class Bookmark:
    """Where a conversation stood after one of its replies."""

    owner: CacheScope
    in_view: tuple[Message, ...]
    """After the system prompt."""
    left_behind: int
    """Messages that had left the window."""
    dropped: int
    stand_in: int


def _essence(message: Message) -> tuple[Any, ...]:
    """Clients trim what they send back, and seldom return the reasoning."""
    return (
        message.role,
        message.content.strip(),
        len(message.images),
        bool(message.extra and "tool_calls" in message.extra),
    )


class Bookmarks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks: OrderedDict[tuple[int, CacheScope], Bookmark] = OrderedDict()

    @staticmethod
    def _key(system: Sequence[Message], talk: Sequence[Message]) -> int:
        return hash(tuple(map(_essence, [*system, *talk[-2:]])))

    def add(self, system: Sequence[Message], bookmark: Bookmark) -> None:
        key = (self._key(system, bookmark.in_view), bookmark.owner)
        with self._lock:
            self._marks[key] = bookmark
            self._marks.move_to_end(key)
            if len(self._marks) > _MOST:
                self._marks.popitem(last=False)

    def find(self, system: Sequence[Message], talk: Sequence[Message]) -> Bookmark | None:
        """The newest bookmark with this system prompt whose messages end as `talk` does, as far as both go back."""
        wanted = self._key(system, talk)
        with self._lock:
            found = [bookmark for (key, _), bookmark in reversed(self._marks.items()) if key == wanted]
        for bookmark in found:
            pairs = zip(reversed(bookmark.in_view), reversed(talk), strict=False)
            same = all(_essence(ours) == _essence(theirs) and ours.images == theirs.images for ours, theirs in pairs)
            # Older messages may be left out only if this conversation really had left some.
            if same and len(talk) <= len(bookmark.in_view) + bookmark.left_behind:
                return bookmark
        return None
