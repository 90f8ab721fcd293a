"""A chat or a room as a JSON document."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unspool._utils import files, tables
from unspool.chat import importing
from unspool.chat.message import Message, parse_messages
from unspool.errors import InputError
from unspool.frontend import options as request_options
from unspool.sampling import Sampler
from unspool.sampling.presets import toml

FORMAT, VERSION = "unspool-chat", 1
_SAMPLERS = ("sampler", "preset", "stages")


@dataclass(frozen=True)
class SavedChat:
    messages: list[Message]
    settings: dict[str, Any]
    """`options`, `template_options` and `recall`; for a room also `room`, with its cast and order."""


def kind_of(settings: Mapping[str, Any]) -> str:
    return "room" if "room" in settings else "chat"


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options as JSON values. Functions, and samplers that hold one, are left out."""
    plain = {}
    for name, value in options.items():
        try:
            plain[name] = json.loads(json.dumps(_finite(toml.describe(value) if name in _SAMPLERS else value)))
        except (InputError, TypeError):
            continue
    return plain


def _finite(value: Any) -> Any:
    """JSON has no infinity, and a bias of false is a ban too."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return False if value == -math.inf else value


def checked_options(plain: Any) -> dict[str, Any]:
    """The inverse of `plain_options`."""
    if not isinstance(plain, dict):
        raise InputError("options must be an object.")
    return request_options.checked({k: Sampler(*toml.rebuild(v)) if k in _SAMPLERS else v for k, v in plain.items()})


def message_form(message: Message) -> dict[str, Any]:
    form = message.as_dict()
    return form | {"images": [image.data_url() for image in message.images]} if message.images else form


def to_json(value: Any, indent: int | None = None) -> str:
    """Half a surrogate pair is written as its escape."""
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace").decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The chat cannot be saved: {error}. Use plain values in template_options.") from None


def dumps(settings: Mapping[str, Any], messages: Sequence[Message]) -> str:
    document = {"format": FORMAT, "version": VERSION, **settings, "messages": list(map(message_form, messages))}
    return to_json(document, indent=1) + "\n"


def read(path: files.StrPath) -> SavedChat:
    """Unspool's format, OpenAI messages, ShareGPT, or SillyTavern's JSON Lines."""
    values = [value for _, value in tables.json_values(files.read_text(path), str(path))]
    if not values:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    lone = len(values) == 1 and isinstance(values[0], dict) and not importing.is_sillytavern_header(values[0])
    document = values[0] if lone else importing.from_records(records, str(path))
    if isinstance(document, dict) and (messages := importing.from_sharegpt(document)) is not None:
        document = messages
    return parse(document, str(path))


def parse(document: Any, name: str) -> SavedChat:
    """Read Unspool's format, a list of OpenAI messages, or an object with such a list as `messages`."""
    if not isinstance(document, dict):
        document = {"messages": document}
    files.require_version(document.get("version", VERSION), VERSION, name)
    kinds = {"options": dict, "template_options": dict, "recall": int, "room": dict, "tools": list}
    settings = {key: document[key] for key in kinds if key in document}
    try:
        for key, value in settings.items():
            if not isinstance(value, kinds[key]):
                raise InputError(f"{key} cannot be {value!r:.40}.")
        return SavedChat(parse_messages(document.get("messages"), from_files=False), settings)
    except InputError as error:
        raise InputError(f"{name} is not a saved chat, or is damaged: {error}") from None
