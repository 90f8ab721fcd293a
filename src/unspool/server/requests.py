"""Requests that belong to no protocol. A protocol parses its body into one of these, which starts the replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from unspool.api.model import Model
from unspool.chat.message import parse_messages
from unspool.frontend.reply import Reply
from unspool.sampling.draw import hash64
from unspool.server import limits


class GenerationRequest(Protocol):
    @property
    def subject(self) -> str:
        """The field that an error is about, unless it names another."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def num_prompts(self) -> int: ...

    def start(self, model: Model) -> Iterator[Reply]:
        """Start the replies, in the order of the choices. Runs on a worker thread."""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[dict[str, Any]]
    """As `Model.chat` takes them."""
    options: Mapping[str, Any]
    tools: list[dict[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    subject = "messages"
    num_prompts = 1

    def __post_init__(self) -> None:
        limits.at_most(len(json.dumps(self.tools)), limits.SCHEMA_CHARACTERS, "tools", "characters")
        contents = [message.get("content") for message in self.messages]
        parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
        texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
        length = sum(len(text) for text in texts if isinstance(text, str))
        limits.at_most(length, limits.TEXT_CHARACTERS, "messages", "characters")
        images = sum(isinstance(part, dict) and "image_url" in part for part in parts)
        images += sum(len(message["images"]) for message in self.messages if isinstance(message.get("images"), list))
        limits.at_most(images, limits.IMAGES, "messages", "images")

    def start(self, model: Model) -> Iterator[Reply]:
        messages: Any = parse_messages(self.messages, from_files=False)
        chat = model.chat(
            messages=messages,
            tools=self.tools,
            template_options=self.template_options,
            reproducible=self.options.get("reproducible"),
        )
        choices = list(_per_reply(self.options))
        for own, options in zip([chat, *(chat.fork() for _ in choices[1:])], choices, strict=True):
            yield own.respond(**options)


@dataclass(frozen=True)
class TextRequest:
    prompts: Sequence[str | list[int]]
    options: Mapping[str, Any]
    subject = "prompt"

    def __post_init__(self) -> None:
        limits.at_most(len(self.prompts) * self.options.get("n", 1), limits.CHOICES, "prompt", "choices in all")
        limits.at_most(sum(map(len, self.prompts)), limits.TEXT_CHARACTERS, "prompt", "characters or tokens")

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    def start(self, model: Model) -> Iterator[Reply]:
        for prompt in self.prompts:
            tokens = model.tokenize(prompt) if isinstance(prompt, str) else prompt
            for options in _per_reply(self.options):
                yield model.generate(tokens, **options)


def _per_reply(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Samples are separate replies, so that each can stream; the prefix cache prefills their prompt once."""
    if options.get("beams", 1) > 1:
        yield dict(options)
        return
    for index in range(options.get("n", 1)):
        seeded = index and options.get("seed", -1) >= 0
        yield {**options, "n": 1, **({"seed": hash64(options["seed"], index)} if seeded else {})}
