"""One message of a history, and its form as a plain dictionary."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import dropwhile, pairwise
from typing import Any

from unspool._utils.images import Image
from unspool._utils.strings import checked_text
from unspool.chat.notes import ReplyNotes
from unspool.errors import InputError
from unspool.text.parsers.reader import split_reasoning

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
IMAGE_PLACE = "\ufffc"
"""In a message's text, where an image stands. The last images take these places, and any others come first."""

ROOT = 0
"""The parent of a first message, and the id of a message that is in no transcript."""

_PASSED_ON = ("name", "tool_calls", "tool_call_id")


@dataclass(frozen=True, slots=True)
class Message:
    """What one speaker said in one turn. Two are equal if a model would read them alike."""

    role: str
    content: str
    pinned: bool = False
    reasoning: str | None = None
    extra: Mapping[str, Any] | None = None
    """What only templates read, such as tool calls."""
    images: tuple[Image, ...] = ()
    tokens: Sequence[int] = field(default=(), compare=False, repr=False)
    """The ids that were sampled. The same text tokenized again can differ, and would miss the KV cache."""
    time: str | float | None = None
    """When it was said, as the caller gave that."""
    created: float | None = field(default=None, compare=False, repr=False)
    """When it entered a conversation here, in seconds since 1970."""
    notes: ReplyNotes | None = field(default=None, compare=False, repr=False)
    id: int = field(default=ROOT, compare=False, repr=False)
    parent: int = field(default=ROOT, compare=False, repr=False)
    """The id of the message that it follows."""
    is_chosen: bool = field(default=True, compare=False, repr=False)
    """Whether it is the one among its siblings that a branch through its parent goes on with."""
    documents: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The ids of the documents that came with it."""

    def without_quotations(self) -> "Message":
        """Without what its notes keep of its prompt's text. The same message if they keep none."""
        if not (self.notes and (prompt := self.notes.prompt) and prompt.has_text):
            return self
        return replace(self, notes=replace(self.notes, prompt=replace(prompt, summary="", quotes="", excerpt=None)))

    def with_images(self, kept: Container[Image]) -> "Message":
        """With a note in place of each of its other images. The same message if it has no others."""
        if all(image in kept for image in self.images):
            return self
        note = left_out("An image", "this model cannot see it") + "\n"
        content = place_images(self.content, [IMAGE_PLACE if image in kept else note for image in self.images])
        return replace(self, content=content, images=tuple(image for image in self.images if image in kept))

    @property
    def calls(self) -> list[Any]:
        return list(self.extra.get("tool_calls", ())) if self.extra else []

    @property
    def name(self) -> str:
        return str(self.extra.get("name", "")) if self.extra else ""

    @property
    def speaker(self) -> str:
        """The name of whoever said it, if that is known. A result's `name` is its tool's."""
        return self.name if self.role != "tool" else ""

    def as_dict(self) -> dict[str, Any]:
        optional = {"pinned": self.pinned, "reasoning": self.reasoning, "images": list(self.images), "time": self.time}
        return {
            "role": self.role,
            "content": self.content,
            **(self.extra or {}),
            **{key: value for key, value in optional.items() if value},
        }


def place_images(text: str, marks: Sequence[str]) -> str:
    """A message's text with a mark for each of its images, where `IMAGE_PLACE` says."""
    first, *rest = text.split(IMAGE_PLACE, len(marks))
    num_leading = len(marks) - len(rest)
    return "".join([*marks[:num_leading], first, *map(str.__add__, marks[num_leading:], rest)])


def left_out(what: str, why: str) -> str:
    """The note that a model reads in place of something that it cannot be shown."""
    return f"[{what} is left out here: {why}.]"


def awaits_answer(roles: Sequence[str]) -> int | None:
    """The place of the message that the user has just sent, if any. What follows a tool's result is an agent's."""
    spoken = [at for at, role in enumerate(roles) if role != "system"][-2:]
    return spoken[-1] if spoken and roles[spoken[-1]] == "user" and roles[spoken[0]] != "tool" else None


def parse_images(images: Any) -> tuple[Image, ...]:
    """One image or several."""
    several = isinstance(images, Iterable) and not isinstance(images, str | bytes | bytearray)
    return tuple(Image.of(image) for image in (images if several else [images]))


def listed(messages: object) -> list[Any]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InputError('messages must be a list like [{"role": "user", "content": "Hello"}].')
    return list(messages)


def parse_messages(messages: object) -> list[Message]:
    """Read messages in OpenAI's form, and refuse any flaw. `history.reading` mends a caller's first.

    No string in them is read as a file. They get the ids of a new transcript.
    """
    return [_parse(message, index) for index, message in enumerate(listed(messages))]


def _parse(given: object, index: int) -> Message:
    where = f"messages[{index}]"
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must have a role and a content, not be {given!r:.60}.")
    role = ROLES.get(str(given.get("role")).strip().lower())
    if role is None:
        raise InputError(f"{where}.role must be system, user, assistant or tool, not {given.get('role')!r:.40}.")
    content, images = given.get("content"), parse_images(given.get("images") or ())
    if isinstance(content, list):
        parts = [_part(part, f"{where}.content") for part in content]
        content = _joined(parts)
        images += tuple(part for part in parts if isinstance(part, Image))
    if content is None and role != "user":
        content = given.get("refusal") or ""
    if role == "tool" and isinstance(content, Mapping | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = checked_text(content, f"{where}.content")
    thought = given.get("reasoning") or given.get("reasoning_content") or None
    if role == "assistant" and thought is None and (apart := split_reasoning(content))[0] is not None:
        thought, content = apart
    for key in ("name", "tool_call_id"):
        checked_text(given.get(key) or "", f"{where}.{key}")
    calls = given.get("tool_calls") or []
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise InputError(f"{where}.tool_calls must be a list of calls, each with a function's name and arguments.")
    if calls:
        given = {
            **given,
            "tool_calls": [{**call, "function": {"arguments": "{}", **call["function"]}} for call in calls],
        }
    return Message(
        role,
        content,
        pinned=bool(given.get("pinned")),
        reasoning=None if thought is None else checked_text(thought, f"{where}.reasoning"),
        extra={key: given[key] for key in _PASSED_ON if given.get(key)} or None,
        images=images,
        time=_time(given.get("time") or given.get("timestamp"), f"{where}.time"),
        id=ROOT + index + 1,
        parent=ROOT + index,
    )


def _joined(parts: list[str | Image]) -> str:
    text = ""
    for before, part in pairwise([None, *dropwhile(lambda part: isinstance(part, Image), parts)]):
        text += "\n" * isinstance(before, str) + part if isinstance(part, str) else IMAGE_PLACE
    return text


def _time(value: Any, where: str) -> str | float | None:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, int | float):
        return value if 0 < value < 1e14 else None
    return checked_text(value, where)[:100] if isinstance(value, str) else None


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _part(part: object, where: str) -> str | Image:
    if isinstance(part, str | Image):
        return part
    if isinstance(part, Mapping) and part.get("type") == "image_url":
        url = part.get("image_url")
        return Image.of(url.get("url") if isinstance(url, Mapping) else url)
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "refusal"):
        raise InputError(f"{where} can hold only text and image_url parts, not {part!r:.60}.")
    return checked_text(part.get(part["type"]), where)
