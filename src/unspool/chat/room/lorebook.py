"""A Character Card's lorebook: entries that enter the prompt when a recent line has one of their keys."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from unspool._utils.strings import checked_text
from unspool.errors import InputError, UnspoolWarning

_SCAN_DEPTH = 4  # lines
_PLURAL_OR_END = re.compile(r"(?:e?s)?(?![a-z0-9])", re.IGNORECASE)


@dataclass(frozen=True)
class LoreEntry:
    """A text that enters the prompt when a recent line has one of its keys, or always if it is constant."""

    content: str
    keys: tuple[str, ...]
    secondary_keys: tuple[str, ...]
    """If there are any, one of them must appear too."""
    constant: bool
    case_sensitive: bool

    def matches(self, text: str, folded: str) -> bool:
        def found(keys: Sequence[str]) -> bool:
            return any(_has(text, key) if self.case_sensitive else _has(folded, key.casefold()) for key in keys)

        return found(self.keys) and (not self.secondary_keys or found(self.secondary_keys))


@dataclass(frozen=True)
class Lorebook:
    """A Character Card's `character_book`: background that the model gets only when it comes up."""

    entries: tuple[LoreEntry, ...] = ()
    """The enabled ones, in their insertion order."""
    scan_depth: int = _SCAN_DEPTH
    recursive_scanning: bool = False
    """Whether an entry's content can bring in others."""

    @classmethod
    def of(cls, book: Any) -> "Lorebook":
        """From a card's `character_book`."""
        if isinstance(book, Lorebook):
            return book
        entries = (book.get("entries") or []) if isinstance(book, Mapping) else None if book else []
        entries = list(entries.values()) if isinstance(entries, Mapping) else entries
        if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
            raise InputError("A lorebook must be an object with a list of entries. Export the card again.")
        enabled = [entry for entry in entries if entry.get("enabled") is not False and not entry.get("disable")]
        enabled.sort(key=lambda entry: _number(entry.get("insertion_order"), 0))
        depth, recursive = ((book or {}).get(key) for key in ("scan_depth", "recursive_scanning"))
        return cls(tuple(map(_entry, enabled)), max(1, _number(depth, 0) or _SCAN_DEPTH), bool(recursive))

    def as_dict(self) -> dict[str, Any]:
        """In a card's form."""
        return asdict(self) | {"entries": [asdict(entry) | {"selective": True} for entry in self.entries]}

    def expanded(self, expand: Callable[[str], str]) -> "Lorebook":
        def keys(given: Sequence[str]) -> tuple[str, ...]:
            return tuple(filter(None, map(expand, given)))

        entries = [
            replace(
                one, content=expand(one.content).strip(), keys=keys(one.keys), secondary_keys=keys(one.secondary_keys)
            )
            for one in self.entries
        ]
        return replace(self, entries=tuple(entry for entry in entries if entry.content))

    @property
    def constants(self) -> list[str]:
        return [entry.content for entry in self.entries if entry.constant]

    def triggered(self, lines: Sequence[str]) -> list[str]:
        """The contents of the entries whose keys are in these lines."""
        keyed, found = [entry for entry in self.entries if not entry.constant], set[LoreEntry]()
        while lines:
            text = "\n".join(lines)
            folded = text.casefold()
            new = [entry for entry in keyed if entry not in found and entry.matches(text, folded)]
            found.update(new)
            lines = [entry.content for entry in new] if self.recursive_scanning else []
        return list(dict.fromkeys(entry.content for entry in keyed if entry in found))


def within_budget(contents: Sequence[str], budget: int, size: Callable[[str], int], owner: str) -> list[str]:
    """As many as fit in `budget` tokens. A warning counts the rest."""
    kept, left = [], budget
    for content in contents:
        if (needed := size(content) + 1) <= left:
            kept.append(content)
            left -= needed
    if len(kept) < len(contents):
        message = (
            f"{len(contents) - len(kept)} of the entries in {owner}'s lorebook were left out, since they do not fit in "
            f"{budget} tokens. Raise context."
        )
        warnings.warn(message, UnspoolWarning, stacklevel=2)
    return kept


def _has(text: str, key: str) -> bool:
    """A key in Latin letters must be a whole word, or its plural. Other scripts inflect, or have no spaces."""
    at = -1
    while (at := text.find(key, at + 1)) >= 0:
        if not key.isascii():
            return True
        before = text[at - 1 : at] if key[0].isalnum() else ""
        ends = not key[-1].isalnum() or _PLURAL_OR_END.match(text, at + len(key))
        if ends and not (before.isascii() and before.isalnum()):
            return True
    return False


def _number(value: Any, otherwise: int) -> int:
    return int(value) if isinstance(value, int | float) and abs(value) < 2**31 else otherwise


def _keys(value: Any) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else []
    keys = tuple(key for one in given if (key := checked_text(str(one), "A lorebook's key").strip()))
    if patterns := [key[:40] for key in keys if re.fullmatch(r"/.+/[a-z]*", key)]:
        message = f"These lorebook keys are regular expressions, and are matched as plain text: {', '.join(patterns)}."
        warnings.warn(message, UnspoolWarning, stacklevel=2)
    return keys


def _entry(given: Mapping[str, Any]) -> LoreEntry:
    content = checked_text(given.get("content") or "", "A lorebook entry's content")
    return LoreEntry(
        re.sub(r"\A(?:\s*@@.*)+", "", content).strip(),  # decorators, which place it in other tools' prompts
        _keys(given.get("keys", given.get("key"))),
        _keys(given.get("secondary_keys", given.get("keysecondary")) if given.get("selective") else None),
        bool(given.get("constant")),
        bool(given.get("case_sensitive")),
    )
