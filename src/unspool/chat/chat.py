"""A conversation with one assistant, of any length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from unspool.chat.conversation import Conversation, Preparation
from unspool.chat.message import Message, checked_text, parse_images
from unspool.chat.planning import Perspective, TurnRequest
from unspool.chat.prompt import continuation
from unspool.chat.prompt.planner import PromptPlan
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.storage import saved
from unspool.chat.tools.toolset import ToolSet
from unspool.engine.jobs.generation import GenerationResult
from unspool.errors import InputError, OptionError
from unspool.frontend.client import EngineClient
from unspool.frontend.keywords import GenerateOptions
from unspool.frontend.options import Options
from unspool.frontend.reply import Reply
from unspool.frontend.request import Prompt


class Chat(Conversation):
    """A conversation with one assistant. Made by `Model.chat`."""

    def __init__(
        self,
        client: EngineClient,
        history: list[Message],
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        super().__init__(client, history, settings, defaults)
        self._tools = ToolSet(settings["tools"], client.template, client.tokenizer) if settings.get("tools") else None
        self._renderers[""] = renderer = PromptRenderer(client, settings.get("template_options", {}), tools=self._tools)
        self._windows[""] = ChatWindow()
        if not (options := client.options(defaults)).reproducible:
            recognised = continuation.recognise(client.continuations, history, renderer, options.cache_salt)
            self._history, self._windows[""] = recognised

    def send(self, text: str, *, images: Iterable[Any] = (), **options: Unpack[GenerateOptions]) -> Reply:
        """Add the user's message and start the reply, after any that is still running."""
        message = Message("user", checked_text(text, "A message"), images=parse_images(images, from_files=True))
        return self._take_turn(lambda: TurnRequest(len(self._history), [message]), options)

    def prepare(self, text: str = "") -> Preparation:
        """Prefill a message as far as it has been typed, and make room for it, while the engine is idle.

        Returns at once. Call it as often as the text changes; `send` then has almost nothing left to do.
        """
        message = Message("user", checked_text(text, "A message"))
        return self._prepare(lambda: [TurnRequest(len(self._history), [message])])

    def respond(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Reply to the history as it stands."""
        return self._take_turn(lambda: TurnRequest(len(self._history)), options)

    def send_results(self, results: Mapping[str, Any], **options: Unpack[GenerateOptions]) -> Reply:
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

    def regenerate(self, **options: Unpack[GenerateOptions]) -> Reply:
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

    def _options(self, turn: TurnRequest, given: Mapping[str, Any]) -> Options:
        options = self._client.options(self._defaults, given)
        if self._tools is None:
            if options.tool_choice not in ("auto", "none"):
                raise OptionError(f"tool_choice is {options.tool_choice!r}, but this chat has no tools. Pass tools.")
            return options
        if (options.constraint and options.tool_choice == "auto") or turn.continuing:
            return options
        grammar = self._tools.grammar(options.tool_choice, several=options.parallel_tool_calls)
        return options if grammar is None else replace(options, grammar=grammar)

    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        calling = self._tools is not None and options.tool_choice != "none" and options.json_schema is None
        return replace(prompt, tool_format=self._tools.format) if self._tools and calling else prompt

    def _perspective(self, speaker: str) -> Perspective:
        return Perspective(self._renderers[speaker], recall_unit=_exchange_at)

    def _commit(self, turn: TurnRequest, plan: PromptPlan, options: Options, result: GenerationResult | None) -> None:
        super()._commit(turn, plan, options, result)
        if result is not None:
            continuation.remember(self._client.continuations, self._history, self._windows[""], options.cache_salt)


def _exchange_at(history: Sequence[Message], index: int) -> range:
    """A user's message with its answer, given either."""
    answers = index and history[index].role == "assistant" and history[index - 1].role == "user"
    start = index - 1 if answers else index
    answered = start + 1 < len(history) and (history[start].role, history[start + 1].role) == ("user", "assistant")
    return range(start, start + 1 + answered)
