"""A conversation with one assistant, of any length."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from unspool.chat.bookmarks import Bookmark, Bookmarks
from unspool.chat.conversation import Conversation, TurnRequest
from unspool.chat.message import Message, checked_text, parse_images
from unspool.chat.prompt.planner import View
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.queue import Preparation
from unspool.chat.storage import saved
from unspool.chat.tools.toolbox import ToolSet
from unspool.errors import InputError, OptionError
from unspool.frontend.client import EngineClient, Prompt
from unspool.frontend.options import CONSTRAINTS, Options
from unspool.frontend.reply import Reply


class Chat(Conversation):
    """Made by `Model.chat`."""

    def __init__(
        self,
        client: EngineClient,
        bookmarks: Bookmarks,
        history: list[Message],
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        super().__init__(client, history, settings, defaults)
        self._bookmarks = bookmarks
        self._tools = ToolSet(settings["tools"], client.template, client.tokenizer) if settings.get("tools") else None
        renderer = PromptRenderer(client, settings.get("template_options", {}), tools=self._tools)
        self._views[""] = View(client, renderer)
        if not client.options(defaults).reproducible:
            self._recognise()

    def send(self, text: str, *, images: Iterable[Any] = (), **options: Any) -> Reply:
        """Add the user's message and start the reply, after any that is still running."""
        message = Message("user", checked_text(text, "A message"), images=parse_images(images, from_files=True))
        return self._take_turn(lambda: TurnRequest(len(self._history), [message]), options)

    def prepare(self, text: str = "") -> Preparation:
        """Evaluate a message as far as it has been typed, and make room for it, while the engine is idle.

        Returns at once. Call it as often as the text changes; `send` then has almost nothing left to do.
        """
        message = Message("user", checked_text(text, "A message"))
        return self._prepare(lambda: [TurnRequest(len(self._history), [message])])

    def respond(self, **options: Any) -> Reply:
        """Reply to the history as it stands."""
        return self._take_turn(lambda: TurnRequest(len(self._history)), options)

    def send_results(self, results: Mapping[str, Any], **options: Any) -> Reply:
        """Answer the last reply's tool calls, by their ids, and start the next reply. Values become JSON."""

        def turn() -> TurnRequest:
            calls = (self._history[-1].extra or {}).get("tool_calls", []) if self._history else []
            if not calls or {call["id"] for call in calls} != set(results):
                raise InputError(
                    f"Give one result for each of the last reply's calls: {[call['id'] for call in calls]}."
                )
            texts = {id: value if isinstance(value, str) else saved.to_json(value) for id, value in results.items()}
            answers = [
                Message("tool", texts[call["id"]], extra={"tool_call_id": call["id"], "name": call["function"]["name"]})
                for call in calls
            ]
            return TurnRequest(len(self._history), answers)

        return self._take_turn(turn, options)

    def regenerate(self, **options: Any) -> Reply:
        """Replace the last reply with a new one."""
        return self._take_turn(lambda: TurnRequest(self._last(("user", "tool"), "regenerate") + 1), options)

    def undo(self) -> list[dict[str, Any]]:
        """Remove the user's last message and all after it, and return them."""
        with self._queue.settled():
            return self.truncate(self._last(("user",), "undo"))

    def _last(self, roles: tuple[str, ...], action: str) -> int:
        for index in reversed(range(len(self._history))):
            if self._history[index].role in roles:
                return index
        raise InputError(f"There is nothing to {action}: no message has been sent yet.")

    def _options(self, turn: TurnRequest | None, given: Mapping[str, Any]) -> Options:
        options = super()._options(turn, given)
        if self._tools is None:
            if options.tool_choice not in ("auto", "none"):
                raise OptionError(f"tool_choice is {options.tool_choice!r}, but this chat has no tools. Pass tools.")
            return options
        shaped = any(getattr(options, name) is not None for name in CONSTRAINTS)
        if (shaped and options.tool_choice == "auto") or (turn and turn.continuing):
            return options
        grammar = self._tools.grammar(options.tool_choice, several=options.parallel_tool_calls)
        return options if grammar is None else replace(options, grammar=grammar)

    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        calling = self._tools is not None and options.tool_choice != "none" and options.json_schema is None
        return replace(prompt, tools=self._tools.format) if self._tools and calling else prompt

    def _turn_of(self, index: int) -> range:
        history = self._history
        start = (
            index - 1 if index and history[index].role == "assistant" and history[index - 1].role == "user" else index
        )
        answered = start + 1 < len(history) and (history[start].role, history[start + 1].role) == ("user", "assistant")
        return range(start, start + 1 + answered)

    def _head_length(self) -> int:
        """The messages before the user's first, which never leave: the system prompt, and perhaps a greeting."""
        return next((at for at, message in enumerate(self._history) if message.role == "user"), len(self._history))

    def _committed(self) -> None:
        first, view = self._head_length(), self._views[""]
        in_view = tuple(self._history[at] for at in view.visible(len(self._history))[first:])
        if in_view and not view.recalled and not any(message.pinned for message in in_view):
            left_behind = len(self._history) - first - len(in_view)
            self._bookmarks.add(
                self._history[:first], Bookmark(view.owner, in_view, left_behind, view.dropped, view.stand_in)
            )

    def _recognise(self) -> None:
        """If this history continues a recent conversation, take over its window, its drawn ids and its cells."""
        history, first, view = self._history, self._head_length(), self._views[""]
        end = next((at + 1 for at in reversed(range(len(history))) if history[at].role == "assistant"), first)
        if end <= first or any(message.pinned for message in history):
            return
        bookmark = self._bookmarks.find(history[:first], history[first:end])
        if bookmark is None:
            return
        shared = min(len(bookmark.in_view), end - first)
        for at, ours in zip(range(end - shared, end), bookmark.in_view[-shared:], strict=True):
            history[at] = replace(history[at], tokens=ours.tokens)
        view.owner, view.stand_in = bookmark.owner, bookmark.stand_in
        view.ghosts = list(bookmark.in_view[:-shared])
        view.indices, view.seen = list(range(first)), end - shared
        if view.seen - first == bookmark.left_behind:
            view.dropped = bookmark.dropped
        elif view.seen > first:
            layout = view.renderer.render(history[: view.seen + 1])
            view.dropped = layout.starts.get(view.seen, 0) - layout.starts.get(first, 0)
