"""`Model`: a loaded model, with its engine."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack
from weakref import WeakSet

from unspool._utils.concurrency import threads
from unspool._utils.concurrency.futures import result_of
from unspool._utils.files import StrPath
from unspool._utils.strings import checked_text
from unspool.api.info import ModelInfo
from unspool.api.setups import Profile
from unspool.api.sharing import SharedClient
from unspool.backends.base import Backend
from unspool.chat.chat import Chat
from unspool.chat.history.reading import read_history
from unspool.chat.message import ROOT, Message, parse_messages
from unspool.chat.room.cast import parse_cast, read_cast
from unspool.chat.room.room import Order, Room, saved_arguments
from unspool.chat.storage import saved
from unspool.chat.storage.journal import Journal
from unspool.chat.storage.store import Store
from unspool.chat.transcript import Transcript
from unspool.embedding.models import Embedder, Reranker
from unspool.engine.protocol import Stats
from unspool.errors import InputError, OptionError
from unspool.frontend.client import EngineClient
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request import options as request_options
from unspool.frontend.request.inputs import token_ids, with_bos
from unspool.frontend.request.keywords import GenerateOptions
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.hub.setups import Setup
from unspool.tools.events import Approver
from unspool.tools.mcp.config import McpConfig
from unspool.tools.source import ToolSource

if TYPE_CHECKING:
    from unspool.retrieval.collection import Collection

Text = str | Iterable[int]
Tool = Mapping[str, Any] | Callable[..., Any] | ToolSource
EmbedderOption = Embedder | StrPath | None

_OVERRIDDEN = ("template_options", "recall", "embedder", "summarize", "tools", "collections", "reranker")
_OF_A_ROOM = ("order", "user", "scenario")
_MARKERS = 5  # tokens that a template puts around a message, roughly


class RoomOptions(GenerateOptions, total=False):
    """The keywords of `Model.room`."""

    order: Order
    user: str
    scenario: str


class ReopenOptions(RoomOptions, total=False):
    """The keywords that override what a conversation was saved with."""

    template_options: Mapping[str, Any]
    recall: bool | int
    embedder: EmbedderOption
    summarize: bool
    tools: Iterable[Tool]
    mcp: McpConfig
    approve: Approver
    collections: Iterable["Collection | StrPath"]
    reranker: Reranker | StrPath | None


class LoadChatOptions(ReopenOptions, total=False):
    """The keywords of `Model.load_chat` and `Model.load_room`."""

    store: Store | None


class Model:
    """A loaded model. Made by `unspool.load`.

    It is safe from any thread and from asyncio, and requests that overlap are batched together.
    """

    def __init__(
        self,
        backend: Backend,
        defaults: Mapping[str, Any] | None = None,
        template: str | None = None,
        name: str = "",
        draft_model: Backend | None = None,
    ) -> None:
        self.name = name or str(backend.info.path)
        """What to give `load` to get it again."""
        self.client = EngineClient(backend, defaults or {}, template, draft_model)
        """Internal: what sends its requests to the engine."""
        self.setup: Setup | None = None
        """If it was loaded as a set-up or from Ollama: its `model`, `system`, `messages` and `options`."""
        self._chats, self._views = WeakSet[Chat](), WeakSet[Model]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<Model {self.path}, context {self.context}>"

    def close(self) -> None:
        """Cancel the running replies, and free the model's memory."""
        for chat in list(self._chats):
            chat.close()
        for view in list(self._views):
            view.close()
        self.client.close()

    def view(self, profile: Profile) -> Self:
        """Internal: a model on the same engine, with the profile's name and defaults. Its `close` spares the engine."""
        profile.warn()
        self._views.add(view := copy.copy(self))
        view.name, view.setup, view._chats, view._views = profile.name, profile.setup, WeakSet(), WeakSet()
        view.client = SharedClient(self.client, profile.defaults, profile.template)
        return view

    def finish_turns(self, timeout: float) -> None:
        """Internal: wait until its conversations, and those of its views, have committed their turns."""
        for model in (self, *self._views):
            threads.join(model.client, timeout)

    @property
    def info(self) -> ModelInfo:
        """Its architecture, sizes, kernels and tool format."""
        return ModelInfo.of(self.client)

    @property
    def path(self) -> Path:
        """The file or folder that was loaded."""
        return self.client.info.path

    @property
    def context(self) -> int:
        """The tokens that one sequence may hold."""
        return self.client.info.context

    @property
    def vocabulary_size(self) -> int:
        """How many token ids there are."""
        return self.client.tokenizer.size

    def stats(self) -> Stats:
        """The state of the KV cache and the queue, and counts of tokens."""
        return self.client.engine.stats()

    def tokenize(self, text: str, *, add_start: bool = True, special: bool = True) -> list[int]:
        """The ids that `generate` would use for `text`. Without `special`, special tokens stay text."""
        self.client.engine.check_open()
        tokenizer = self.client.tokenizer
        tokens = (tokenizer.encode if special else tokenizer.encode_text)(checked_text(text, "What is tokenized"))
        return with_bos(tokens, tokenizer) if add_start else tokens

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The inverse of `tokenize`: a start token that it added, and the space that came with that, are left out."""
        self.client.engine.check_open()
        tokenizer, ids = self.client.tokenizer, token_ids(tokens, self.client.tokenizer)
        if tokenizer.adds_bos and ids[:1] == [tokenizer.bos_id]:
            return tokenizer.decode(ids[1:]).removeprefix(" " * tokenizer.adds_space)
        return tokenizer.decode(ids)

    def generate(self, prompt: Text, **options: Unpack[GenerateOptions]) -> Reply:
        """Start continuing text or token ids, and return at once."""
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Iterable[Text], **options: Unpack[GenerateOptions]) -> list[Reply]:
        """Start one reply for each prompt. If any is refused, none starts."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("generate_many takes a list of prompts. For one prompt, use generate.")
        chosen = self.client.options(request_options.checked(options))
        return self.client.generate([self.client.raw_prompt(prompt, chosen) for prompt in prompts], chosen)

    def score(self, text: Text, *, after: Text = "", exact: bool = False) -> list[float]:
        """The log-probability of each token of `text`, of any length, when it follows `after`."""
        return self.client.score(*self._to_score(text, after, exact))[0]

    async def score_async(self, text: Text, *, after: Text = "", exact: bool = False) -> list[float]:
        """`score`, for asyncio. Cancelling the wait cancels the work."""
        job = await asyncio.to_thread(lambda: self.client.scoring_job(*self._to_score(text, after, exact)))
        self.client.engine.submit([job])
        try:
            return await result_of(job.result)
        finally:
            self.client.engine.cancel(job)

    def _to_score(self, text: Text, after: Text, exact: bool) -> tuple[Prompt, list[int], Options]:
        client = self.client
        options = replace(client.options({"overflow": "slide", "exact": exact, "prefill": ""}), suffix=None)
        prompt = client.raw_prompt(after, options)
        lead = after if isinstance(after, str) else client.tokenizer.decode(prompt.tokens[-8:])
        tokens = client.tokenizer.encode(text, lead) if isinstance(text, str) else token_ids(text, client.tokenizer)
        return prompt, tokens, options

    def with_setup(self, history: Sequence[Message], *, examples: bool = True) -> list[Message]:
        """Internal: a history after the set-up's system prompt and examples, unless it starts with its own.

        Examples are pinned in the window, if they take no more than half of it.
        """
        if self.setup is None:
            return list(history)
        start = next((at for at, one in enumerate(history) if one.role != "system"), len(history))
        system = history[:start] or [Message("system", text) for text in [self.setup.system] if text]
        shown = parse_messages(self.setup.messages if examples else ())
        if [(one.role, one.content) for one in history[start : start + len(shown)]] == [
            (one.role, one.content) for one in shown
        ]:
            return [*system, *history[start:]]
        length = sum(len(self.client.tokenizer.encode_text(one.content)) + _MARKERS for one in [*system, *shown])
        pinned = length <= self.context // 2
        return [*system, *(replace(one, pinned=pinned, id=ROOT) for one in shown), *history[start:]]

    def chat(
        self,
        system: str | None = None,
        *,
        messages: Iterable[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        tools: Iterable[Tool] | None = None,
        mcp: McpConfig | None = None,
        approve: Approver | None = None,
        collections: Iterable["Collection | StrPath"] = (),
        reranker: Reranker | StrPath | None = None,
        recall: bool | int = False,
        embedder: EmbedderOption = "default",
        summarize: bool = False,
        store: Store | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Chat:
        """Start a conversation, or go on from `messages`. `options` become its defaults.

        With `recall`, turns that left the window come back when a message bears on them; a number is their
        budget in tokens. They, and passages of documents, are found by words and by `embedder`, which is None for
        words alone. With `summarize`, the model keeps a summary of what has left. With a `store`, each message is
        kept there as it ends. `tools` are Python functions, or in OpenAI's form. `mcp` adds the tools of MCP servers:
        a file or a mapping in the usual `mcpServers` form. `approve` is asked before `Chat.run` runs each call.

        `collections` are searched for each message, each a `Collection` or its name. A `reranker` reorders the
        passages that are found there and in documents. Whatever is odd in `messages` is mended, or replaced by a note,
        unless it is in the user's newest. A file in them, such as a PDF, is read.

        A set-up's system prompt is used unless one is given, and its examples come before the first message.
        """
        if isinstance(system, list):
            raise InputError("The first argument of chat is the system prompt. Pass a history as messages=.")
        defaults = request_options.checked(options)
        history, files = read_history(() if messages is None else messages, self.client, defaults.get("cache_salt", ""))
        if system is not None:  # takes the place of the history's own
            rest = history[1:] if history and history[0].role == "system" else history
            history = [Message("system", checked_text(system, "The system prompt")), *rest]
        settings: dict[str, Any] = {"template_options": template_options or {}, "recall": recall, "tools": tools}
        settings |= _retrieval_settings(embedder, summarize, collections, reranker)
        transcript = reduce(Transcript.with_document, files, Transcript.of(self.with_setup(history)))
        found = saved.SavedChat(transcript, settings)
        return self._chat(found, defaults, self._journal(store), mcp=mcp, approve=approve)

    def room(
        self,
        characters: Any,
        *,
        template_options: Mapping[str, Any] | None = None,
        collections: Iterable["Collection | StrPath"] = (),
        reranker: Reranker | StrPath | None = None,
        recall: bool | int | None = None,
        embedder: EmbedderOption = "default",
        summarize: bool = False,
        store: Store | None = None,
        **options: Unpack[RoomOptions],
    ) -> Room:
        """Start a group chat. `characters` maps names to descriptions, lists `Character`s or cards, or is a cast file.

        `order` picks each speaker, `user` is the name that stands for {{user}}, and `scenario` is told to all.
        The other options are as for `chat`, and beat a cast file's.
        """
        from_file: dict[str, Any] = {}
        given: dict[str, Any] = dict(options)
        if isinstance(characters, str | PathLike):
            characters, from_file = read_cast(characters)
        cast = parse_cast(characters)
        settings = {"template_options": from_file.pop("template_options", {}), "recall": from_file.pop("recall", False)}
        settings |= request_options.canonical({"template_options": template_options, "recall": recall})
        settings |= _retrieval_settings(embedder, from_file.pop("summarize", False) or summarize, collections, reranker)
        own = {key: layer.pop(key) for layer in (from_file, given) for key in _OF_A_ROOM if key in layer}
        defaults = request_options.over(request_options.checked(from_file), request_options.checked(given))
        found = saved.SavedChat(Transcript(), settings)
        return Room(self.client, cast, found, defaults, self._journal(store), greet=True, **own)

    def load_chat(self, path: StrPath, **options: Unpack[LoadChatOptions]) -> Chat:
        """Go on with a chat from `Chat.save`, or from OpenAI messages, ShareGPT, SillyTavern, ChatGPT or Open WebUI."""
        chat = self._reopen(saved.read(path), None, dict(options))
        if not isinstance(chat, Chat):
            raise InputError(f"{path} holds a room. Open it with load_room.")
        return chat

    def load_room(self, path: StrPath, **options: Unpack[LoadChatOptions]) -> Room:
        """Go on with a room from `Room.save`."""
        room = self._reopen(saved.read(path), None, dict(options))
        if not isinstance(room, Room):
            raise InputError(f"{path} holds a chat. Open it with load_chat.")
        return room

    def resume(
        self, store: Store, id: int, *, keep_storing: bool = True, **options: Unpack[ReopenOptions]
    ) -> Chat | Room:
        """Go on with a stored chat or room."""
        summary, found = store.read(id)
        journal = Journal(store, self.name, id, summary.revision)
        return self._reopen(found, journal if keep_storing else None, dict(options))

    def _journal(self, store: Store | None) -> Journal | None:
        return None if store is None else Journal(store, self.name)

    def _chat(self, *arguments: Any, **keywords: Any) -> Chat:
        """Closing the model closes it, which ends the MCP servers that it started."""
        self._chats.add(chat := Chat(self.client, *arguments, **keywords))
        return chat

    def _reopen(self, found: saved.SavedChat, journal: Journal | None, options: dict[str, Any]) -> Chat | Room:
        running = {key: value for key in ("mcp", "approve") if (value := options.pop(key, None)) is not None}
        if "mcp" in running:  # its tools replace the stored definitions
            options.setdefault("tools", None)
        is_named = "embedder" in options
        settings = found.settings | {key: options.pop(key) for key in _OVERRIDDEN if key in options}
        journal = self._journal(options.pop("store", None)) or journal
        own = {key: options.pop(key) for key in _OF_A_ROOM if key in options and "room" in settings}
        defaults = request_options.over(
            saved.checked_options(settings.pop("options", {})), request_options.checked(options)
        )
        room = settings.pop("room", None)
        found = replace(found, settings=settings)
        if room is None:
            return self._chat(found, defaults, journal, check_embedder=is_named, **running)
        if running:
            raise OptionError("A room has no tools. Leave out mcp and approve.")
        cast, arguments = saved_arguments(room)
        return Room(self.client, parse_cast(cast), found, defaults, journal, check_embedder=is_named, **arguments | own)


def _retrieval_settings(embedder: EmbedderOption, summarize: bool, collections: Any, reranker: Any) -> dict[str, Any]:
    """A new chat's or room's. What is off is not stored."""
    optional = {"summarize": bool(summarize), "collections": collections, "reranker": reranker}
    return {"embedder": embedder, **{key: value for key, value in optional.items() if value}}
