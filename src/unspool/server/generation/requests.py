"""Requests that belong to no protocol. A protocol parses its body into one of these, which starts the replies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from starlette.concurrency import run_in_threadpool

from unspool.api.model import Model
from unspool.chat.history.reading import Entry, mended, read_history
from unspool.chat.message import awaits_answer, left_out
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.inputs import with_bos
from unspool.frontend.request.line_limits import LineLimits
from unspool.server.generation.echo import ScoredToken, score_prompt
from unspool.server.http import limits
from unspool.server.http.errors import APIError
from unspool.tools.toolset import ToolSet

Prompt = str | Sequence[str | int]
"""Text, token ids, or a mixture."""

_RESULT_START = 200  # characters
_COUNTED = ("name", "reasoning", "tool_calls", "tool_call_id", "time")  # as text, beside a message's content


@dataclass
class ChatRequest:
    """A history to reply to, within the server's limits."""

    messages: list[Any]
    """As `Model.chat` takes them."""
    options: Mapping[str, Any]
    tools: list[dict[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    memory: Mapping[str, Any] = field(default_factory=dict)
    """`recall`, `embedder` and `summarize`."""
    continuing: bool | None = False
    """Whether the last message, the assistant's, goes on. With None it does, if there is one without calls."""
    history: list[Entry] = field(init=False)
    """The messages, mended."""
    subject = "messages"
    """The field that an error is about, unless it names another."""
    num_prompts = 1

    def __post_init__(self) -> None:
        limits.at_most(len(self.messages), limits.MESSAGES, "messages", "entries")
        self.history = history = mended(self.messages)
        if not history:
            raise APIError("There is no message to reply to. Send at least one.", "messages")
        if self.continuing is None:
            self.continuing = history[-1]["role"] == "assistant" and not history[-1]["tool_calls"]
        if self.continuing and history[-1]["role"] != "assistant":
            raise APIError("Only a last message of the assistant's can be continued. End with one.", "messages")
        limits.at_most(limits.text_size(self.tools), limits.SCHEMA_CHARACTERS, "tools", "characters")
        _drop_old_attachments(history)
        if (length := _text_length(history)) > limits.TEXT_CHARACTERS:
            _cut_results(history)
            length = _text_length(history)
        limits.at_most(length, limits.TEXT_CHARACTERS, "messages", "characters")
        length += sum(map(limits.text_size, (self.template_options or {}).items()))
        limits.at_most(length, limits.TEXT_CHARACTERS, "template_options", "characters together with the messages")

    def render(self, model: Model) -> list[int]:
        """The whole history as a prompt, whether it fits the window or not."""
        client = model.client
        tools = ToolSet(self.tools, client.template) if self.tools else None
        renderer = PromptRenderer(client, self.template_options or {}, tools=tools)
        salt = self.options.get("cache_salt", "")
        messages = model.with_setup(read_history(self.history, salt=salt)[0])
        rendered = renderer.render(messages, continuing=bool(self.continuing), salt=salt)
        return with_bos(rendered.tokens, client.tokenizer)

    def render_text(self, model: Model) -> str:
        """Without images, and without a BOS token that tokenizing it would add again."""
        tokenizer = model.client.tokenizer
        tokens = [token for token in self.render(model) if 0 <= token < tokenizer.size]
        return tokenizer.decode(tokens[tokenizer.adds_bos :])

    def start(self, model: Model) -> Iterator[Reply]:
        chat = model.chat(
            messages=self.history,
            tools=self.tools,
            template_options=self.template_options,
            reproducible=self.options.get("reproducible"),
            cache_salt=self.options.get("cache_salt"),
            **self.memory,
        )
        yield (chat.continue_reply if self.continuing else chat.respond)(**self.options)


def _text_length(history: list[Entry]) -> int:
    contents = sum(limits.text_size(entry["content"]) + len(entry["content"]) - 1 for entry in history)
    return contents + sum(limits.text_size(entry[key]) for entry in history for key in _COUNTED if entry.get(key))


def _cut_results(history: list[Entry]) -> None:
    """An agent cannot take back a tool's result. So past the limit, a huge one is cut, and then the oldest are."""
    results = [(one["content"], at) for one in history if one["role"] == "tool" for at in range(len(one["content"]))]

    def cut(parts: list[Any], at: int, most: int) -> int:
        if not isinstance(text := parts[at], str) or len(text) <= 2 * most:
            return 0
        parts[at] = f"{text[:most]}\n{left_out('The rest', 'it is too long')}"
        return len(text) - len(parts[at])

    for parts, at in results:
        cut(parts, at, limits.TEXT_CHARACTERS // 8)
    excess = _in_halves(_text_length(history), limits.TEXT_CHARACTERS)
    for parts, at in results[:-1]:
        excess -= cut(parts, at, _RESULT_START) if excess > 0 else 0


def _in_halves(count: int, limit: int) -> int:
    """How many must go. It rises by half of the limit at once, since each rise makes the cached prompt stale."""
    excess = max(0, count - limit)
    return excess + -excess % (limit // 2)


def _drop_old_attachments(history: list[Entry]) -> None:
    """Past the limit, the oldest become notes."""
    places = [
        (entry["content"], at)
        for entry in history
        for at, part in enumerate(entry["content"])
        if not isinstance(part, str)
    ]
    newest = awaits_answer([entry["role"] for entry in history])
    num_new = 0 if newest is None else sum(parts is history[newest]["content"] for parts, _ in places)
    limits.at_most(num_new, limits.IMAGES, "messages", "images and files in its newest")
    for parts, at in places[: min(_in_halves(len(places), limits.IMAGES), len(places) - num_new)]:
        parts[at] = parts[at].note("there are too many")


@dataclass(frozen=True)
class TextRequest:
    """Raw prompts to continue, within the server's limits."""

    prompts: Sequence[Prompt]
    options: Mapping[str, Any]
    scores: list[list[ScoredToken]] | None = None
    """If it is a list, `score` adds each prompt's own log-probabilities to it."""
    lines: tuple[int, float] = (0, 0)
    """The `indent` and `seconds` of `LineLimits`."""
    _texts: list[Callable[[], str]] = field(default_factory=list)
    subject = "prompt"

    def __post_init__(self) -> None:
        limits.at_most(len(self.prompts) * self.options.get("n", 1), limits.CHOICES, "prompt", "choices in all")
        length = sum(map(limits.text_size, self.prompts))
        if self.scores is not None:
            limits.at_most(length, limits.SCORED_CHARACTERS, "prompt", "characters or tokens to score")
        length += len(self.prompts) * len(self.options.get("suffix", ""))
        limits.at_most(length, limits.TEXT_CHARACTERS, "prompt", "characters or tokens")

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    def text(self, index: int) -> str:
        """A prompt as text, once it has started. Most responses need none, so ids are decoded only now."""
        return self._texts[index]()

    async def score(self, model: Model) -> None:
        """Before `start`. It is given up if the client leaves."""
        if self.scores is not None:
            for prompt in self.prompts:
                plain = await run_in_threadpool(_plain, prompt, model)
                self.scores.append(await score_prompt(model.client, plain, self.options))

    def start(self, model: Model) -> Iterator[Reply]:
        prompts = [_plain(prompt, model) for prompt in self.prompts]
        for one in prompts:
            self._texts.append(partial(str, one) if isinstance(one, str) else cache(partial(model.detokenize, one)))
        own: dict[str, Any] = {"transform": LineLimits(model.client.tokenizer, *self.lines)} if any(self.lines) else {}
        yield from model.generate_many(prompts, **self.options, **own)


GenerationRequest = ChatRequest | TextRequest
"""Its `start` starts the replies, one for each prompt, on a worker thread."""


def _plain(prompt: Prompt, model: Model) -> str | list[int]:
    return prompt if isinstance(prompt, str) else tokenized(prompt, model)


def tokenized(parts: Sequence[str | int], model: Model, *, add_start: bool = True, special: bool = True) -> list[int]:
    """The ids of a mixture of text and ids."""
    tokens: list[int] = []
    for at, one in enumerate(parts):
        is_start = add_start and not at
        tokens += [one] if isinstance(one, int) else model.tokenize(one, add_start=is_start, special=special)
    return tokens
