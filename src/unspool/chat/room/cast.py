"""A room's characters: from Python values, from a TOML cast, or from Character Card V2 and V3 files."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unspool._utils import files
from unspool._utils.strings import checked_text
from unspool.chat.room.cards import parse_card
from unspool.chat.room.lorebook import Lorebook
from unspool.errors import InputError
from unspool.frontend.request import options as request_options

_TOML_HINTS = {
    "twice|overwrite": ". Give each character its own name.",
    "table declaration|character for a key": '. Put quotes around a name with spaces or accents: [characters."Zoë"].',
}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^:]{1,64}", name.strip()) or not name.isprintable():
        raise InputError(f"A speaker's name must be one line of 1 to 64 characters without a colon, not {name!r:.80}.")
    return name.strip()


@dataclass(frozen=True)
class Character:
    """A speaker in a room that the model plays."""

    name: str
    description: str = ""
    greeting: str = ""
    """Its first line, when a new room opens."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Its own sampling, which beats the room's."""
    lorebook: Any = None
    """A card's `character_book`: entries that enter the prompt when a recent line has one of their keys."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_name(self.name))
        checked_text(self.description, f"{self.name}'s description")
        checked_text(self.greeting, f"{self.name}'s greeting")
        object.__setattr__(self, "options", request_options.checked(self.options))
        object.__setattr__(self, "lorebook", Lorebook.of(self.lorebook))

    @classmethod
    def load(cls, path: files.StrPath) -> "Character":
        """Read a Character Card, as JSON or inside a PNG picture."""
        return cls(**parse_card(files.read_bytes(path), str(path)))


def parse_cast(given: Any, folder: Path | None = None) -> list[Character]:
    """`given` maps names to descriptions or to tables, or lists characters, tables and cards' paths."""
    if isinstance(given, Mapping):
        given = [
            {**entry, "name": name} if isinstance(entry, Mapping) else {"name": name, "description": entry}
            for name, entry in given.items()
        ]
    if (
        isinstance(given, str)
        or not isinstance(given, Iterable)
        or not (cast := [_character(c, folder) for c in given])
    ):
        raise InputError('A room needs at least one character, like {"Ada": "You are Ada, an engineer."}.')
    names = [character.name.casefold() for character in cast]
    for character in cast:
        if names.count(character.name.casefold()) > 1:
            raise InputError(f"Two characters are named {character.name}. Give each its own name.")
    return cast


def _character(entry: Any, folder: Path | None) -> Character:
    if isinstance(entry, Character):
        return entry
    if isinstance(entry, str | os.PathLike):
        entry = {"card": (folder or Path()) / os.path.expanduser(entry)}
    if not isinstance(entry, Mapping):
        raise InputError(f"A character needs a name and a description, or a card, not {entry!r:.60}.")
    if folder is None and isinstance(entry.get("card"), str):  # the table may come from an application's user
        raise InputError(f"Outside a cast file, card must be a pathlib.Path, not the string {entry['card']!r:.60}.")
    table = _beside(entry, folder)
    card = Character.load(table.pop("card")) if "card" in table else None
    own = {key: table.pop(key, getattr(card, key, "")) for key in ("name", "description", "greeting", "lorebook")}
    return Character(**own, options=table)


def _beside(table: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """Paths in a cast are relative to its file."""
    for key in table.keys() & {"card"}:
        if not isinstance(table[key], str | os.PathLike):
            raise InputError(f"card must be a path, not {table[key]!r:.40}.")
    named = {key: table[key] for key in ("card", "preset") if isinstance(table.get(key), str)}
    return {**table, **{key: (folder or Path()) / os.path.expanduser(name) for key, name in named.items()}}


def read_cast(path: files.StrPath) -> tuple[list[Character], dict[str, Any]]:
    """A TOML cast's characters, and the room's own arguments. A card by itself is a cast of one."""
    if files.located(path).suffix.lower() in (".json", ".png"):
        return [Character.load(path)], {}
    text, folder = files.read_text(path), files.located(path).parent
    try:
        document = _beside(files.parse_toml(text), folder)
        cast = document.pop("characters", None) or document.pop("character", None)
        if not cast:
            raise InputError("it has no characters. Add a table such as [characters.Ada] with a description.")
        return parse_cast(cast, folder), document
    except InputError as error:
        hint = next((hint for sign, hint in _TOML_HINTS.items() if re.search(f"TOML.*({sign})", str(error))), "")
        raise InputError(f"{path}: {error}{hint}") from None
