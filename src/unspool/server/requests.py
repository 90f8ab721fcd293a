"""Requests that belong to no protocol. A protocol parses its body into one of these, which starts the replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from unspool.api.model import Model
from unspool.chat.message import parse_messages
from unspool.frontend.reply import Reply
from unspool.server import limits
from unspool.server.echo import PromptToken, score_prompt
from unspool.server.errors import APIError

_COUNTED_APART = ("role", "content", "images")


class GenerationRequest(Protocol):
    @property
    def subject(self) -> str:
        """The field that an error is about, unless it names another."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def num_prompts(self) -> int: ...

    async def prepare(self, model: Model) -> None:
        """What must come before `start`, and is given up if the client leaves."""
        return

    def start(self, model: Model) -> Iterator[Reply]:
        """Start the replies, one for each prompt. Runs on a worker thread."""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[dict[str, Any]]
    """As `Model.chat` takes them."""
    options: Mapping[str, Any]
    tools: list[dict[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    memory: Mapping[str, Any] = field(default_factory=dict)
    """`recall`, `embedder` and `summarize`."""
    continuing: bool = False
    """Whether the last message, the assistant's, goes on."""
    subject = "messages"
    num_prompts = 1

    def __post_init__(self) -> None:
        if self.continuing and self.messages[-1].get("role") != "assistant":
            raise APIError("Only a last message of the assistant's can be continued. End with one.", "messages")
        limits.at_most(len(json.dumps(self.tools)), limits.SCHEMA_CHARACTERS, "tools", "characters")
        parts = [part for message in self.messages for part in _parts(message)]
        images = sum(isinstance(part, dict) and "image_url" in part for part in parts)
        images += sum(len(message["images"]) for message in self.messages if isinstance(message.get("images"), list))
        limits.at_most(images, limits.IMAGES, "messages", "images")
        texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
        length = sum(len(text) if isinstance(text, str) else 0 for text in texts) + len(parts) - len(self.messages)
        others = [value for message in self.messages for key, value in message.items() if key not in _COUNTED_APART]
        length += sum(map(limits.text_size, others))
        limits.at_most(length, limits.TEXT_CHARACTERS, "messages", "characters")
        length += sum(map(limits.text_size, (self.template_options or {}).items()))
        limits.at_most(length, limits.TEXT_CHARACTERS, "template_options", "characters together with the messages")

    async def prepare(self, model: Model) -> None:
        return

    def start(self, model: Model) -> Iterator[Reply]:
        messages: Any = parse_messages(self.messages, from_files=False)
        chat = model.chat(
            messages=messages,
            tools=self.tools,
            template_options=self.template_options,
            reproducible=self.options.get("reproducible"),
            cache_salt=self.options.get("cache_salt"),
            **self.memory,
        )
        yield (chat.continue_reply if self.continuing else chat.respond)(**self.options)


def _parts(message: Mapping[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else [content]


@dataclass(frozen=True)
class TextRequest:
    prompts: Sequence[str | list[int]]
    options: Mapping[str, Any]
    scores: list[list[PromptToken]] | None = None
    """If it is a list, `prepare` adds each prompt's own log-probabilities to it."""
    subject = "prompt"

    def __post_init__(self) -> None:
        limits.at_most(len(self.prompts) * self.options.get("n", 1), limits.CHOICES, "prompt", "choices in all")
        length = sum(map(len, self.prompts))
        if self.scores is not None:
            limits.at_most(length, limits.SCORED_CHARACTERS, "prompt", "characters or tokens to score")
        length += len(self.prompts) * len(self.options.get("suffix", ""))
        limits.at_most(length, limits.TEXT_CHARACTERS, "prompt", "characters or tokens")

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    async def prepare(self, model: Model) -> None:
        if self.scores is not None:
            for prompt in self.prompts:
                self.scores.append(await score_prompt(model.client, prompt, self.options))

    def start(self, model: Model) -> Iterator[Reply]:
        yield from model.generate_many(self.prompts, **self.options)
