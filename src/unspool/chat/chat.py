"""A conversation with one assistant, of any length."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from unspool._utils.files import StrPath
from unspool._utils.strings import checked_text
from unspool.chat import returning
from unspool.chat.branch import Branch
from unspool.chat.conversation import Conversation, Preparation
from unspool.chat.message import Message, parse_images
from unspool.chat.planning import Perspective, TurnPlan, TurnRequest
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.storage import saved
from unspool.chat.storage.journal import Journal
from unspool.errors import InputError, OptionError
from unspool.frontend.client import EngineClient
from unspool.frontend.reply.events import Event
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request.keywords import GenerateOptions
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.retrieval.readers import read_documents
from unspool.tools.events import Approver, ToolCall, ToolResult
from unspool.tools.loop import MAX_STEPS, ToolLoop
from unspool.tools.mcp.config import McpConfig
from unspool.tools.mcp.servers import McpServers
from unspool.tools.toolbox import Toolbox, as_text
from unspool.tools.toolset import ToolSet


class Chat(Conversation):
    """A conversation with one assistant. Made by `Model.chat`."""

    def __init__(
        self,
        client: EngineClient,
        found: saved.SavedChat,
        defaults: Mapping[str, Any],
        journal: Journal | None = None,
        *,
        check_embedder: bool = True,
        mcp: McpConfig | None = None,
        approve: Approver | None = None,
    ) -> None:
        if approve is not None and not callable(approve):
            raise OptionError("approve must be a function that gets each call, like lambda call: True.")
        self._approve, self._servers = approve, [] if mcp is None else [McpServers(mcp)]
        try:
            self._toolbox = Toolbox(found.settings.get("tools") or (), *self._servers)
            self._start(client, found, defaults)
            self._state.open(found, journal, check_embedder=check_embedder)
        except BaseException:
            self.close()
            raise

    def _start(self, client: EngineClient, found: saved.SavedChat, defaults: Mapping[str, Any]) -> None:
        tools = self._toolbox.definitions
        settings = {key: value for key, value in {**found.settings, "tools": tools}.items() if key != "tools" or tools}
        super().__init__(client, replace(found, settings=settings), defaults)
        self._tools = ToolSet(tools, client.template) if tools else None
        self._hashes, self._hashed_branch = array("q"), Branch()
        renderer = PromptRenderer(client, settings.get("template_options", {}), tools=self._tools)
        self._state.context = self._context.seated({"": Perspective(renderer)}, saved.to_json(tools or ""))
        if not (options := client.options(defaults)).reproducible:
            self._recognise(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the MCP servers that it started. They also end when the chat is dropped, or its model is closed."""
        for servers in self._servers:
            servers.close()

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the model may call."""
        return list(self._toolbox.sources)

    @property
    def system(self) -> str:
        """The system prompt. It can be set at any time, and an empty one is none."""
        with self._state.queue.reading():
            return system.content if (system := self._transcript.system) else ""

    @system.setter
    def system(self, text: str) -> None:
        checked_text(text, "The system prompt")
        with self._state.queue.settled():
            if (self._transcript.system is None) == bool(text):
                self._state.transcript = self._transcript.with_system(text)
                self._context.renumber(1 if text else -1)
                self._state.store()
            elif text != self.system:
                self.edit(0, text)

    def send(
        self,
        text: str,
        *,
        images: Iterable[Any] = (),
        documents: Iterable[StrPath] = (),
        **options: Unpack[GenerateOptions],
    ) -> Reply:
        """Add the user's message and start the reply, after any that is still running.

        `documents` are as for `attach_document`, and stay attached unless this message is undone.
        """
        message = Message("user", checked_text(text, "A message"), images=parse_images(images))
        read = read_documents(documents)
        return self._take_turn(lambda: TurnRequest(len(self._transcript.branch), [message], documents=read), options)

    def run(
        self,
        text: str | None = None,
        *,
        max_steps: int = MAX_STEPS,
        on_event: Callable[[Event | ToolCall | ToolResult], object] | None = None,
        images: Iterable[Any] = (),
        documents: Iterable[StrPath] = (),
        **options: Unpack[GenerateOptions],
    ) -> Reply:
        """Send a message, and run the model's tool calls until it answers. Returns the last reply.

        An exception goes to the model as the result. After `max_steps` replies that all call, the last one's
        `finish_reason` is "max_steps", and `run()` without a text goes on from there. `on_event` gets the events of
        each reply, and then a `ToolCall` and a `ToolResult` for each of its calls.
        """
        loop = self.tool_loop(self._approve, on_event, max_steps, **options).check()
        return loop.run(self._first_step(text, images, documents, options))

    async def run_async(
        self,
        text: str | None = None,
        *,
        max_steps: int = MAX_STEPS,
        on_event: Callable[[Event | ToolCall | ToolResult], object] | None = None,
        images: Iterable[Any] = (),
        documents: Iterable[StrPath] = (),
        **options: Unpack[GenerateOptions],
    ) -> Reply:
        """`run`, for asyncio. Async functions run in the caller's event loop, and plain ones on a thread."""
        loop = self.tool_loop(self._approve, on_event, max_steps, **options).check()
        return await loop.run_async(self._first_step(text, images, documents, options))

    def tool_loop(
        self,
        approve: Approver | None,
        on_event: Callable[[Any], object] | None,
        max_steps: int = MAX_STEPS,
        **options: Any,
    ) -> ToolLoop:
        """Internal: for the terminal and the page, which start and show replies themselves."""
        respond = partial(self.respond, **options | {"prefill": None})
        return ToolLoop(self._toolbox, self._add_results, respond, approve, on_event, max_steps)

    def prepare(self, text: str = "") -> Preparation:
        """Prefill a message as far as it has been typed, and make room for it, while the engine is idle.

        Returns at once. Call it as often as the text changes; `send` then has almost nothing left to do.
        """
        message = Message("user", checked_text(text, "A message"))
        return self._prepare(lambda: [TurnRequest(len(self._transcript.branch), [message])])

    def respond(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Reply to the history as it stands."""
        return self._take_turn(lambda: TurnRequest(len(self._transcript.branch)), options)

    def send_results(self, results: Mapping[str, Any], **options: Unpack[GenerateOptions]) -> Reply:
        """Answer the last reply's tool calls, by their ids, and start the next reply. Values become JSON."""
        return self._take_turn(lambda: TurnRequest(len(self._transcript.branch), self._answers(results)), options)

    def regenerate(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Replace the last reply with a new one. The old one stays among its `versions`."""
        return self._take_turn(lambda: TurnRequest(self._last(("user", "tool"), "regenerate") + 1), options)

    def undo(self) -> list[dict[str, Any]]:
        """Delete the user's last message, its other versions and all after them. Returns what leaves `messages`."""
        with self._state.queue.settled():
            return self.truncate(self._last(("user",), "undo"))

    def _answers(self, results: Mapping[str, Any]) -> list[Message]:
        calls = self._transcript.branch[-1].calls if self._transcript.branch else []
        if not calls or {call.get("id") for call in calls} != set(results):
            ids = [call.get("id") for call in calls]
            raise InputError(f"Give one result for each of the last reply's calls: {ids}.")
        try:
            texts = {id: as_text(value) for id, value in results.items()}
        except ValueError as error:
            raise InputError(f"A result cannot be written as JSON ({error}). Give it as text.") from None
        return [
            Message("tool", texts[call["id"]], extra={"tool_call_id": call["id"], "name": call["function"]["name"]})
            for call in calls
        ]

    def _add_results(self, results: Mapping[str, Any]) -> None:
        with self._state.changing():
            self._state.append(self._answers(results))

    def _first_step(self, text: str | None, images: Iterable[Any], documents: Iterable[StrPath], options: Any) -> Reply:
        if text is None:
            return self.respond(**options)
        return self.send(text, images=images, documents=documents, **options)

    def _last(self, roles: tuple[str, ...], action: str) -> int:
        for index in reversed(range(len(self._transcript.branch))):
            if self._transcript.branch[index].role in roles:
                return index
        raise InputError(f"There is nothing to {action}: no message has been sent yet.")

    def _options(self, turn: TurnRequest, given: Mapping[str, Any]) -> Options:
        return self._client.options(self._state.defaults.options, given)

    def _check(self, options: Options) -> None:
        super()._check(options)
        if self._tools is None and options.tool_choice not in ("auto", "none"):
            raise OptionError(f"tool_choice is {options.tool_choice!r}, but this chat has no tools. Pass tools.")

    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        if self._tools is None or turn.continuing:
            return prompt
        return replace(prompt, tools=self._tools.choose(options.tool_choice, several=options.parallel_tool_calls))

    def _after_reply(self, planned: TurnPlan) -> None:
        options, context, branch = planned.options, self._context, self._transcript.branch
        # A caller who sends its whole history gets all of it for as long as that fits, which would undo the move.
        may_move = planned.turn.added or context.window.has_moved
        if self._client.info.needs_checkpoints and not branch[-1].calls and may_move:
            context.move_window_ahead(self._transcript, options)
        if planned.attachments.documents or planned.attachments.collections:
            return  # no one who sends only the messages holds those
        own = returning.State(context.window, context.memory, context.summarizer)
        returning.remember(self._client.sessions, branch, self._hashed(), own, context.recall_budget, options)

    def _recognise(self, options: Options) -> None:
        """Go on from the cached state of a recent conversation with these messages, if there is one."""
        context, index, branch = self._context, self._client.sessions, self._transcript.branch
        own = returning.State(context.window, context.memory, context.summarizer)
        sampled, (context.windows[""], context.memory, context.summarizer) = returning.recognise(
            index, branch, self._hashed(), own, context.recall_budget, context.perspectives[""].renderer, options
        )
        self._state.transcript = self._transcript.with_tokens(sampled)
        self._hashed_branch = self._transcript.branch

    def _hashed(self) -> "array[int]":
        """A hash of each message of the current branch. Only those that have changed are hashed again."""
        branch = self._transcript.branch
        shared, self._hashed_branch = branch.num_shared(self._hashed_branch), branch
        # A new array, since forks share the old one.
        self._hashes = self._hashes[:shared] + array("q", map(returning.message_hash, branch[shared:]))
        return self._hashes
