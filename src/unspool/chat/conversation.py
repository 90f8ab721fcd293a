"""What chats and rooms share: taking a turn, from the history to a request and from its reply back."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, Unpack

from unspool.chat.history import History
from unspool.chat.message import Message
from unspool.chat.planning import Perspective, TurnRequest, plan_turn, skip_reasoning
from unspool.chat.prompt.planner import PromptPlan
from unspool.chat.queue import PlannedTurn
from unspool.chat.storage import resuming, saved
from unspool.chat.storage.journal import Journal
from unspool.engine.jobs.generation import GenerationResult
from unspool.engine.jobs.prefill import PrefillJob
from unspool.errors import InputError
from unspool.frontend import options as request_options
from unspool.frontend.client import EngineClient
from unspool.frontend.keywords import GenerateOptions
from unspool.frontend.options import Options
from unspool.frontend.reply import Reply
from unspool.frontend.request import Prompt, Request

_ROOM_AHEAD = 128  # tokens that `prepare` keeps free for the rest of a message, and for a reply of unknown length


@dataclass(frozen=True)
class Preparation:
    """The prefills that `prepare` started."""

    jobs: tuple[PrefillJob, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        """Until they are done or replaced, or for `timeout` seconds for each speaker."""
        for job in self.jobs:
            job.done.wait(timeout)


class Conversation(History, ABC):
    """A reply enters the history when it ends, cancelled or not. One that fails leaves the history as it was."""

    def __init__(
        self, client: EngineClient, history: list[Message], settings: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        client.options(defaults)
        super().__init__(client, history, settings)
        self._defaults = dict(defaults)

    @property
    def options(self) -> dict[str, Any]:
        """The defaults that were given to this conversation."""
        return dict(self._defaults)

    def fit(self) -> None:
        """Work out what is in the window, for a history that has been loaded and not yet replied to."""
        with self._queue.settled(), suppress(InputError):
            if not self._windows[self._speaker].used_tokens and self._history:
                turn = TurnRequest(len(self._history), speaker=self._speaker)
                plan = self._plan(turn, self._client.options({"overflow": "slide"}), recall=False)
                self._windows[self._speaker] = plan.fitted_window()

    def continue_reply(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the last reply go on. The new text is added to it."""

        def turn() -> TurnRequest:
            if not self._history or self._history[-1].role != "assistant":
                raise InputError("There is no reply to continue. Send a message first.")
            return TurnRequest(len(self._history), speaker=self._speaker_of(self._history[-1]), continuing=True)

        return self._take_turn(turn, options)

    def set(self, **options: Unpack[GenerateOptions]) -> None:
        """Change the default options. None takes one back."""
        gone = request_options.canonical(dict.fromkeys(options, True))
        defaults = request_options.over(
            {k: v for k, v in self._defaults.items() if k not in gone}, request_options.checked(options)
        )
        self._client.options(defaults)
        self._defaults = defaults

    def attach(self, journal: Journal | None, *, resumed: bool) -> Self:
        """Used by `Model`, right after making a conversation."""
        self._journal = journal
        if resumed and not self._client.options(self._defaults).reproducible:
            self._history, restored = resuming.restore(self._client, self._history, self._document())
            self._windows |= restored
        return self

    @abstractmethod
    def _perspective(self, speaker: str) -> Perspective: ...

    @abstractmethod
    def _options(self, turn: TurnRequest, given: Mapping[str, Any]) -> Options:
        """The options for one turn: those `given`, over the defaults."""

    @abstractmethod
    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        """Add what this kind of conversation knows about the reply, such as its stop strings."""

    def _speaker_of(self, message: Message) -> str:
        return message.name if message.name in self._windows else ""

    def _document(self) -> dict[str, Any]:
        return {**super()._document(), "options": saved.plain_options(self._defaults)}

    def _plan(self, turn: TurnRequest, options: Options, *, recall: bool) -> PromptPlan:
        window, perspective = self._windows[turn.speaker], self._perspective(turn.speaker)
        return plan_turn(self._history, window, turn, options, perspective, self._memory if recall else None)

    def _prepare(self, turns: Callable[[], list[TurnRequest]]) -> Preparation:
        """Prefill the prompts of turns that may come, in idle time, in place of those prepared before."""
        with self._queue.if_settled() as settled:
            self._cancel_prefills()
            for turn in turns() if settled and self._client.info.can_rewind else ():
                options = self._options(turn, {})
                if options.reproducible or options.overflow != "slide":
                    continue
                room = min(self._client.info.context // 8, _ROOM_AHEAD + (options.max_tokens or _ROOM_AHEAD))
                with suppress(InputError):  # it is reported when the message is sent
                    plan = self._plan(turn, options, recall=False)
                    self._windows[turn.speaker] = plan.window_with_room(room, exact=options.exact)
                    self._prefills += (self._client.prefill(self._plan(turn, options, recall=True).prompt, options),)
            return Preparation(self._prefills)

    def _take_turn(self, next_turn: Callable[[], TurnRequest], given: Mapping[str, Any]) -> Reply:
        """`next_turn` is asked when the turns ahead have been committed."""
        given = request_options.checked(given)
        reply = self._client.new_reply(self._client.options(self._defaults, given), held=True)
        return self._queue.add(reply, lambda: self._begin(next_turn(), given, reply))

    def _begin(self, turn: TurnRequest, given: Mapping[str, Any], reply: Reply) -> PlannedTurn:
        self._cancel_prefills()
        options = self._options(turn, given)
        plan = self._plan(turn, options, recall=True)
        recalled = plan.window.recalled.get(turn.kept + len(turn.added) - 1)
        reply.speaker, reply.recalled = turn.speaker or None, list(recalled.indices if recalled else ())
        reply.seed = options.seed if options.seed >= 0 else reply.seed
        prompt = skip_reasoning(self._refine(plan.prompt, turn, options), options, self._renderers[turn.speaker])
        store_question = partial(self._store, turn.kept, turn.added) if turn.added and self._journal else None
        commit = partial(self._commit, turn, plan, options)
        return PlannedTurn(Request(prompt, options, reply.seed), store_question, commit)

    def _commit(self, turn: TurnRequest, plan: PromptPlan, options: Options, result: GenerationResult | None) -> None:
        if result is None:
            self._store(turn.kept)
            return
        choice = result.choices[0]
        if turn.continuing:
            old = self._history[-1]
            answer = replace(old, content=old.content + choice.text, tokens=array("i", [*old.tokens, *choice.tokens]))
        else:
            extra = {key: value for key, value in (("name", turn.speaker), ("tool_calls", choice.tool_calls)) if value}
            tokens = array("i", choice.tokens)
            answer = Message("assistant", choice.text, reasoning=choice.reasoning, extra=extra or None, tokens=tokens)
        self._replace(turn.kept - turn.continuing, [*turn.added, answer])
        self._windows[turn.speaker], self._speaker = plan.window_after(result.window, len(choice.tokens)), turn.speaker
