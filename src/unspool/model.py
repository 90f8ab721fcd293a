"""A loaded model: what users hold."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from unspool import options as request_options
from unspool.backends.base import Backend, Info
from unspool.conversation import saved
from unspool.conversation.bookmarks import Bookmarks
from unspool.conversation.chat import Chat
from unspool.conversation.message import Message, checked_text, parse_messages
from unspool.engine.cache import Owner
from unspool.engine.loop import Stats
from unspool.engine.scoring import Scoring
from unspool.errors import InputError, OptionError
from unspool.files import StrPath
from unspool.reply import Reply
from unspool.runtime import Runtime

Text = str | Iterable[int]


class Model:
    """Made by `unspool.load`. Safe from any thread and from asyncio; requests that overlap are computed together."""

    def __init__(
        self, backend: Backend, defaults: Mapping[str, Any] | None = None, template: str | None = None
    ) -> None:
        self.runtime = Runtime(backend, defaults or {}, template)
        self._bookmarks = Bookmarks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.path}, context {self.context}>"

    def close(self) -> None:
        """Cancel the running replies, and free the model's memory."""
        self.runtime.engine.close()

    @property
    def info(self) -> Info:
        return self.runtime.info

    @property
    def path(self) -> Path:
        """The file or folder that was loaded."""
        return self.info.path

    @property
    def context(self) -> int:
        return self.info.context

    def stats(self) -> Stats:
        return self.runtime.engine.stats()

    def tokenize(self, text: str, *, add_start: bool = True, special: bool = True) -> list[int]:
        """The ids that `generate` would use for `text`. Without `special`, special tokens stay text."""
        self.runtime.engine.check_open()
        tokenizer = self.runtime.tokenizer
        tokens = (tokenizer.encode if special else tokenizer.encode_text)(checked_text(text, "What is tokenized"))
        return self.runtime.with_start(tokens) if add_start else tokens

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The inverse of `tokenize`: a start token that it added, and the space that came with that, are left out."""
        self.runtime.engine.check_open()
        tokenizer, ids = self.runtime.tokenizer, self.runtime.token_ids(tokens)
        if tokenizer.adds_start and ids[:1] == [tokenizer.start]:
            return tokenizer.decode(ids[1:]).removeprefix(" " * tokenizer.adds_space)
        return tokenizer.decode(ids)

    def generate(self, prompt: Text, **options: Any) -> Reply:
        """Start continuing text or token ids, and return at once."""
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Iterable[Text], **options: Any) -> list[Reply]:
        """Start one reply for each prompt. If any is refused, none starts."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("generate_many takes a list of prompts. For one prompt, use generate.")
        runtime = self.runtime
        chosen = runtime.options(request_options.checked(options))
        started = [(runtime.plain_prompt(prompt, chosen), runtime.new_reply(chosen)) for prompt in prompts]
        runtime.engine.submit([runtime.job(prompt, chosen, reply) for prompt, reply in started])
        return [reply for _, reply in started]

    def score(self, text: Text, *, after: Text = "", exact: bool = False) -> list[float]:
        """The log-probability of each token of `text`, of any length, when it follows `after`."""
        runtime = self.runtime
        runtime.engine.check_may_wait()
        prompt = runtime.plain_prompt(after, runtime.options({"overflow": "slide"}))
        lead = after if isinstance(after, str) else runtime.tokenizer.decode(prompt.tokens[-8:])
        tokens = runtime.tokenizer.encode(text, lead) if isinstance(text, str) else runtime.token_ids(text)
        job = Scoring(prompt.tokens, prompt.window, Owner(), tokens, self.context)
        job.exact = exact
        runtime.engine.submit([job])
        try:
            return job.result.result()
        finally:
            runtime.engine.cancel(job)

    def chat(
        self,
        system: str | None = None,
        *,
        messages: Iterable[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Chat:
        """Start a conversation, or go on from `messages`. `options` become its defaults."""
        history = parse_messages(() if messages is None else messages)
        if system is not None:  # takes the place of the history's own
            rest = history[1:] if history and history[0].role == "system" else history
            history = [Message("system", checked_text(system, "The system prompt")), *rest]
        if not isinstance(template_options, Mapping | None):
            raise OptionError('template_options must be a dictionary, like {"enable_thinking": False}.')
        return Chat(self.runtime, self._bookmarks, history, template_options or {}, request_options.checked(options))

    def load_chat(self, path: StrPath, **options: Any) -> Chat:
        """Go on with a chat from `Chat.save`, or from a JSON list of OpenAI messages."""
        found = saved.read(path)
        defaults = {**found.options, **request_options.checked(options)}
        return Chat(self.runtime, self._bookmarks, list(found.messages), found.template_options, defaults)
