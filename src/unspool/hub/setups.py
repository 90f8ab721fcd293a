"""Named set-ups as files: a model with a system prompt, example messages and settings, in TOML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from unspool._utils import files
from unspool._utils.strings import checked_text
from unspool.errors import InputError, ModelError, suggest

FORMAT, VERSION = "unspool-setup", 1
_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?::\w[\w.-]*)?", re.ASCII)
_LONGEST_NAME = 200
_KEYS = ("format", "version", "model", "system", "messages", "options")
_ROLES = ("system", "user", "assistant")
_PATHS = ("lora", "mmproj", "template", "preset", "draft_model", "contrast_model")


@dataclass(frozen=True)
class Setup:
    """What a name stands for, beside a model's weights."""

    model: str
    """Any name that `load` takes."""
    system: str | None = None
    messages: Sequence[Mapping[str, Any]] = ()
    """Examples, which come between the system prompt and the conversation."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `load`."""
    left_out: Sequence[str] = ()
    """What its source asked for, and nothing here does."""
    parent: "Setup | None" = None
    """The set-up that `model` names, if it does. Its options lie beneath these."""

    def over(self, parent: "Setup") -> "Setup":
        """As in Ollama, it inherits the system prompt and the examples unless it has its own."""
        system = parent.system if self.system is None else self.system
        left_out = (*self.left_out, *parent.left_out)
        return replace(self, system=system, messages=self.messages or parent.messages, left_out=left_out, parent=parent)

    def checked(self) -> "Setup":
        """With plain messages, of which a leading system message has joined the system prompt."""
        if not isinstance(self.model, str) or not self.model.strip():
            raise InputError("it names no model. Give one, as FROM in a Modelfile or model in TOML.")
        if not isinstance(self.messages, list | tuple) or not isinstance(self.options, Mapping):
            raise InputError("messages must be a list, and options a table.")
        system = None if self.system is None else checked_text(self.system, "The system prompt")
        messages = list(map(_message, self.messages))
        if messages and messages[0]["role"] == "system":
            system = "\n\n".join(dict.fromkeys(filter(None, [system, messages.pop(0)["content"]])))
        return replace(self, system=system, messages=tuple(messages))

    def located(self, folder: Path) -> "Setup":
        """With the paths that are relative to a file's `folder` made absolute."""

        def place(given: Any) -> Any:
            if not isinstance(given, str) or is_template_text(given):
                return given
            path = os.path.abspath(os.path.join(folder, os.path.expanduser(given)))
            return path if given.startswith(("./", "../", ".\\", "~")) or os.path.exists(path) else given

        options = {name: place(value) if name in _PATHS else value for name, value in self.options.items()}
        return replace(self, model=place(self.model), options=options)


def is_template_text(given: str) -> bool:
    """Whether it is Jinja or Go, and so no path."""
    return "{{" in given or "{%" in given


def _message(given: Any) -> dict[str, str]:
    role = str(given.get("role")).lower() if isinstance(given, Mapping) else None
    if role not in _ROLES or not isinstance(given.get("content"), str):
        raise InputError(f"each message needs text as its content, and a role of {', '.join(_ROLES)}: {given!r:.80}.")
    return {"role": str(role), "content": checked_text(given["content"], "A message")}


def key_of(name: str) -> str:
    """The same for all spellings of a name."""
    return name.strip().lower().removesuffix(":latest")


def checked_name(name: str) -> str:
    plain = name.strip()[: len(key_of(name))]
    if not _NAME.fullmatch(plain) or len(plain) > _LONGEST_NAME or plain.lower().endswith(".gguf"):
        raise InputError(
            f"{name!r:.80} cannot name a set-up. Use up to {_LONGEST_NAME} letters, digits, _, - and dots, "
            "as in pirate, me/pirate or pirate:v2, and do not end with .gguf."
        )
    return plain


def folder() -> Path:
    return files.home() / "setups"


def paths() -> dict[str, Path]:
    """Each set-up's file, by its name."""
    return {name: folder() / file for name, file in _files().values()}


def _files() -> dict[str, tuple[str, str]]:
    try:
        return _by_key(tuple(os.listdir(folder())))
    except OSError:
        return {}


@lru_cache(1)
def _by_key(listed: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Each name, with its file's."""
    found = ((unquote(file.removesuffix(".toml")), file) for file in sorted(listed) if file.endswith(".toml"))
    return {key_of(name): (name, file) for name, file in found if _NAME.fullmatch(name)}


def state() -> list[tuple[object, ...]]:
    """It differs once a set-up has been made, edited or removed."""
    try:
        return [(one.name, one.inode(), one.stat().st_mtime_ns, one.stat().st_size) for one in os.scandir(folder())]
    except OSError:
        return []


def known_as(name: str) -> str | None:
    """A set-up's own spelling of its name, or None if there is none."""
    return found[0] if (found := _files().get(key_of(name))) else None


def path_of(name: str) -> Path:
    found = _files().get(key_of(name))
    return folder() / (found[1] if found else f"{quote(checked_name(name), safe='')}.toml")


def find(name: str) -> Setup | None:
    if known_as(name) is None:
        return None
    try:
        return loads(files.read_text(path_of(name))).located(folder())
    except InputError as error:
        raise ModelError(f"The set-up {name} cannot be read. In {path_of(name)}: {error}") from None


def loads(text: str) -> Setup:
    document = files.parse_toml(text)
    if document.pop("format", FORMAT) != FORMAT:
        raise InputError("this is not a set-up. Make one with `unspool create`.")
    files.require_version(document.pop("version", VERSION), VERSION, "it")
    for key in document.keys() - _KEYS:
        raise InputError(f"{key} is not a set-up's key.{suggest(key, _KEYS)} Settings go under [options].")
    for key in (key for one in _tables(document.get("messages")) for key in one.keys() - {"role", "content"}):
        raise InputError(f"{key} stands in a message. Move it under [options], or to the top of the file.")
    return Setup(document.pop("model", ""), **document).checked()


def _tables(given: Any) -> list[dict[str, Any]]:
    return [one for one in given if isinstance(one, dict)] if isinstance(given, list) else []


def save(name: str, setup: Setup) -> Path:
    """Its options must be plain values."""
    import tomli_w

    head = {"format": FORMAT, "version": VERSION, "model": setup.model}
    head |= {} if setup.system is None else {"system": setup.system}
    tables: list[Mapping[str, Any]] = [head, *({"messages": one} for one in setup.messages), {"options": setup.options}]
    # Line by line, TOML would turn a carriage return into a plain line end.
    texts = (tomli_w.dumps(table, multiline_strings="\\r" not in repr(table)) for table in tables)
    files.write_text(path := path_of(name), "\n".join(re.sub(r"\A\[messages\]", "[[messages]]", one) for one in texts))
    return path


def remove(name: str) -> None:
    with files.writing(path := path_of(name)):
        path.unlink(missing_ok=True)
