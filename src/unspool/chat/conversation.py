"""How chats and rooms take a turn: from the history to a prompt, and from the reply back into the history."""

import copy
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from unspool.chat.history import History
from unspool.chat.memory.recall import Recalled, recall
from unspool.chat.message import Message
from unspool.chat.prompt.planner import Plan, View
from unspool.chat.queue import Commit, Preparation
from unspool.chat.storage import resuming, saved
from unspool.chat.storage.journal import Journal
from unspool.engine.jobs.branch import Choice
from unspool.engine.jobs.generation import GenerationResult
from unspool.engine.window import Segment, require_room
from unspool.errors import InputError
from unspool.frontend import options as request_options
from unspool.frontend.client import EngineClient, Prompt
from unspool.frontend.options import CONSTRAINTS, Options
from unspool.frontend.reply import Reply
from unspool.text import reasoning

_ROOM_AHEAD = 128  # tokens that idle work keeps free for the rest of a message, and for a reply of unknown length


@dataclass(frozen=True)
class TurnRequest:
    """A reply to come: it follows the first `kept` messages of the history, then those `added`."""

    kept: int
    added: Sequence[Message] = ()
    speaker: str = ""
    """Whose view it uses."""
    continuing: bool = False


class Conversation(History):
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
        with self._queue.settled():
            view = self._views[self._speaker]
            if not view.used and self._history:
                turn = TurnRequest(len(self._history), speaker=self._speaker)
                with suppress(InputError):
                    view.settle(self._plan(view, turn, self._client.options({"overflow": "slide"})))

    def continue_reply(self, **options: Any) -> Reply:
        """Let the last reply go on. The new text is added to it."""

        def turn() -> TurnRequest:
            if not self._history or self._history[-1].role != "assistant":
                raise InputError("There is no reply to continue. Send a message first.")
            return TurnRequest(len(self._history), speaker=self._speaker_of(self._history[-1]), continuing=True)

        return self._take_turn(turn, options)

    def set(self, **options: Any) -> None:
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
            resuming.restore(self._client, self._history, self._views, self._document())
        return self

    def _cast(
        self, speaker: str, messages: list[tuple[int, Message]], *, continuing: bool
    ) -> list[tuple[int, Message]]:
        """The messages in view, by index, as `speaker` is to see them."""
        return messages

    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        return prompt

    def _answer(self, turn: TurnRequest, choice: Choice) -> Message:
        extra = {"tool_calls": choice.tool_calls} if choice.tool_calls else None
        return Message(
            "assistant", choice.text, reasoning=choice.reasoning, extra=extra, tokens=array("i", choice.tokens)
        )

    def _speaker_of(self, message: Message) -> str:
        return ""

    def _turn_of(self, index: int) -> range:
        """The messages that are recalled together with this one."""
        return range(index, index + 1)

    def _options(self, turn: TurnRequest | None, given: Mapping[str, Any]) -> Options:
        return self._client.options(self._defaults, given)

    def _committed(self) -> None:
        """Called when a reply has entered the history."""

    def _document(self) -> dict[str, Any]:
        return {**super()._document(), "options": saved.plain_options(self._defaults)}

    def _plan(self, view: View, turn: TurnRequest, options: Options) -> Plan:
        def cast(indices: Sequence[int]) -> list[tuple[int, Message]]:
            messages = [(at, self._history[at] if at < turn.kept else turn.added[at - turn.kept]) for at in indices]
            return self._cast(turn.speaker, messages, continuing=turn.continuing)

        return view.plan(cast, turn.kept + len(turn.added), options, continuing=turn.continuing)

    def _plan_with_recall(self, turn: TurnRequest, options: Options) -> tuple[View, Plan, Recalled]:
        view = copy.copy(self._views[turn.speaker])  # it takes the original's place only if the reply succeeds
        view.rewind(turn.kept)
        plan = self._plan(view, turn, options)
        newest = turn.kept + len(turn.added) - 1
        if self._memory is None or newest < view.seen or turn.continuing or options.overflow != "slide":
            return view, plan, view.recalled.get(newest, Recalled())
        present = view.staying(plan, self._memory.budget)
        question = turn.added[-1] if turn.added else self._history[newest]
        own_words = question.role == "assistant" and self._speaker_of(question) == turn.speaker
        if len(present) > newest or own_words:
            return view, plan, Recalled()
        self._memory.catch_up(self._history, min(turn.kept, newest))
        present |= {at for carrier in present & view.recalled.keys() for at in view.recalled[carrier].indices}
        spare = self._client.info.context * 3 // 4 - plan.prompt.window.pinned  # recall must not cut the question
        found = recall(
            self._memory.index,
            self._history,
            question.content,
            present=present,
            turn_of=self._turn_of,
            budget=min(self._memory.budget, spare),
            tokenizer=self._client.tokenizer,
        )
        if found.indices:
            view.recalled = {**view.recalled, newest: found}
            plan = self._plan(view, turn, options)
        return view, plan, found

    def _prepare(self, turns: Callable[[], list[TurnRequest]]) -> Preparation:
        """Evaluate the prompts of turns that may come, in idle time, in place of those prepared before."""
        with self._queue.if_settled() as settled:
            self._queue.stop_preparing()
            for turn in turns() if settled and self._client.info.can_rewind else ():
                options, view = self._options(turn, {}), self._views[turn.speaker]
                if options.reproducible or options.overflow != "slide":
                    continue
                room = min(self._client.info.context // 8, _ROOM_AHEAD + (options.max_tokens or _ROOM_AHEAD))
                with suppress(InputError):  # it is reported when the message is sent
                    view.make_room(self._plan(view, turn, options), room, exact=options.exact)
                    self._queue.prepare(self._plan_with_recall(turn, options)[1].prompt, options)
            return self._queue.preparation

    def _straight_to_answer(self, prompt: Prompt, options: Options) -> Prompt:
        """A constrained reply cannot close a reasoning block that the template has opened, so the prompt does."""
        optional_call = prompt.tools is not None and options.tool_choice == "auto" and options.grammar is not None
        if not prompt.opening or optional_call or all(getattr(options, name) is None for name in CONSTRAINTS):
            return prompt
        closing = self._client.tokenizer.encode(reasoning.closing_of(prompt.opening) + "\n\n", after="\n")
        window = replace(prompt.window, parts=(*prompt.window.parts, Segment(len(closing), pinned=True)))
        require_room("The prompt's pinned part", window.pinned, self._client.info.context)
        return replace(
            prompt, tokens=prompt.tokens + closing, window=window, total=prompt.total + len(closing), opening=""
        )

    def _take_turn(self, next_turn: Callable[[], TurnRequest], given: Mapping[str, Any]) -> Reply:
        """`next_turn` is asked when the replies ahead have ended."""
        given = request_options.checked(given)
        reply = self._client.new_reply(self._options(None, given))

        def begin() -> tuple[Prompt, Options, Commit]:
            turn = next_turn()
            options = self._options(turn, given)
            view, plan, found = self._plan_with_recall(turn, options)
            reply.speaker, reply.feed.recalled = turn.speaker or None, list(found.indices)
            reply.seed = options.seed if options.seed >= 0 else reply.seed

            def commit(outcome: GenerationResult | None) -> None:
                if outcome is None:
                    self._store(turn.kept)
                    return
                choice = outcome.choices[0]
                answer = self._answer(turn, choice)
                if turn.continuing:
                    old = self._history[-1]
                    answer = replace(
                        old, content=old.content + choice.text, tokens=array("i", [*old.tokens, *choice.tokens])
                    )
                self._replace(turn.kept - turn.continuing, [*turn.added, answer])
                view.commit(plan, outcome.window, len(choice.tokens))
                self._views[turn.speaker], self._speaker = view, turn.speaker
                self._committed()

            def started() -> None:
                if turn.added:  # a kill during the reply must not lose the question
                    self._store(turn.kept, turn.added)

            prompt = self._refine(replace(plan.prompt, opening=None) if turn.continuing else plan.prompt, turn, options)
            return self._straight_to_answer(prompt, options), options, Commit(started, commit)

        return self._queue.add(reply, begin)
