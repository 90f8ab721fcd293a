"""One message of a history, and its form as a plain dictionary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unspool.errors import InputError
from unspool.text import reasoning

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_PASSED_ON = ("name", "tool_calls", "tool_call_id")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    pinned: bool = False
    reasoning: str | None = None
    extra: Mapping[str, Any] | None = None
    """What only templates read, such as tool calls."""
    images: tuple[Any, ...] = ()
    recalled: str = field(default="", compare=False)
    """Earlier turns that the model sees before the content, for as long as this message is in the window."""
    tokens: Sequence[int] = field(default=(), compare=False, repr=False)
    """The ids that were drawn. The same text tokenized again can differ, and would miss the cache."""

    def as_dict(self) -> dict[str, Any]:
        optional = {"pinned": self.pinned, "reasoning": self.reasoning, "images": list(self.images)}
        return {
            "role": self.role,
            "content": self.content,
            **(self.extra or {}),
            **{key: value for key, value in optional.items() if value},
        }


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} has an undecodable byte at character {error.start}. Pass valid Unicode.") from None
    return text


def parse_messages(messages: object) -> list[Message]:
    """Read messages in OpenAI's form."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InputError('messages must be a list like [{"role": "user", "content": "Hello"}].')
    return [_parse(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _parse(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must have a role and a content, not be {given!r:.60}.")
    role = _ROLES.get(str(given.get("role")).lower())
    if role is None:
        raise InputError(f"{where}.role must be system, user, assistant or tool, not {given.get('role')!r:.40}.")
    content = given.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(part, f"{where}.content") for part in content)
    content = checked_text("" if content is None and role == "assistant" else content, f"{where}.content")
    thought = given.get("reasoning") or given.get("reasoning_content") or None
    if role == "assistant" and thought is None and (apart := reasoning.split(content))[0] is not None:
        thought, content = apart
    return Message(
        role,
        content,
        pinned=bool(given.get("pinned")),
        reasoning=None if thought is None else checked_text(thought, f"{where}.reasoning"),
        extra={key: given[key] for key in _PASSED_ON if given.get(key)} or None,
    )


def _part(part: object, where: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise InputError(f"{where} can hold only text and image_url parts, not {part!r:.60}.")
    return checked_text(part.get("text"), where)
