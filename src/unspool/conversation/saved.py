"""A chat as a JSON file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unspool import files
from unspool import options as request_options
from unspool.conversation.message import Message, parse_messages
from unspool.errors import InputError

FORMAT, VERSION = "unspool-chat", 1


@dataclass(frozen=True)
class SavedChat:
    messages: Sequence[Message]
    template_options: Mapping[str, Any]
    options: Mapping[str, Any]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that JSON can hold. Samplers become their keywords; functions are left out."""
    spread = {}
    for name, value in options.items():
        spread.update(value.options() if name in ("sampler", "preset") else {})
    spread.update(options)
    if "logit_bias" in spread:
        spread["logit_bias"] = [[token, bias if math.isfinite(bias) else False] for token, bias in spread["logit_bias"]]
    return {name: value for name, value in spread.items() if _is_plain(value)}


def dumps(chat: SavedChat) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "template_options": chat.template_options,
        "options": plain_options(chat.options),
        "messages": [message.as_dict() for message in chat.messages],
    }
    try:
        return json.dumps(document, ensure_ascii=False, indent=1) + "\n"
    except (TypeError, ValueError) as error:
        raise InputError(f"The chat cannot be saved: {error}. Use plain values in template_options.") from None


def write(path: files.StrPath, chat: SavedChat) -> None:
    files.write_text(path, dumps(chat))


def read(path: files.StrPath) -> SavedChat:
    """Read Unspool's format, a list of OpenAI messages, or an object with such a list as `messages`."""
    document = files.read_json(path)
    if not isinstance(document, dict):
        document = {"messages": document}
    version = document.get("version", VERSION)
    if not isinstance(version, int) or version > VERSION:
        raise InputError(f"{path} has format version {version!r}, and this Unspool reads up to {VERSION}. Upgrade it.")
    template_options, options = document.get("template_options", {}), document.get("options", {})
    try:
        if not isinstance(template_options, dict) or not isinstance(options, dict) or "preset" in options:
            raise InputError("options and template_options must be objects of plain settings.")
        return SavedChat(parse_messages(document.get("messages")), template_options, request_options.checked(options))
    except InputError as error:
        raise InputError(f"{path} is not a saved chat, or is damaged: {error}") from None
