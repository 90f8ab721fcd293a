"""What chats and rooms share: one history, the views on it, editing, recall and storage."""

import copy
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from unspool import files
from unspool import options as request_options
from unspool.conversation import recall, resuming, saved, snapshots
from unspool.conversation.journal import Journal
from unspool.conversation.message import Message, checked_text
from unspool.conversation.queue import Commit, TurnQueue
from unspool.conversation.view import Plan, View
from unspool.engine.branch import Choice
from unspool.engine.generation import Outcome
from unspool.engine.prefill import Prefill
from unspool.errors import InputError, OptionError, StorageError
from unspool.options import CONSTRAINTS, Options
from unspool.reply import Reply
from unspool.runtime import Prompt, Runtime
from unspool.text import reasoning
from unspool.window.policy import Part, require_room

_ROOM_AHEAD = 128  # tokens that idle work keeps free for the rest of a message, and for a reply of unknown length
_LARGEST_RECALL = 192  # tokens, unless a number is given


@dataclass(frozen=True)
class Turn:
    """A reply to come: it follows the first `kept` messages of the history, then those `added`."""

    kept: int
    added: Sequence[Message] = ()
    speaker: str = ""
    """Whose view it uses."""
    continuing: bool = False


@dataclass(frozen=True)
class Preparation:
    jobs: tuple[Prefill, ...]

    def wait(self, timeout: float | None = None) -> None:
        """Until the idle work is done or replaced, or for `timeout` seconds for each speaker."""
        for job in self.jobs:
            job.done.wait(timeout)


class Conversation:
    """A reply enters the history when it ends, cancelled or not. One that fails leaves the history as it was."""

    def __init__(
        self, runtime: Runtime, history: list[Message], settings: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        runtime.options(defaults)
        recalling = settings.get("recall", False)
        if not isinstance(recalling, int) or recalling < 0:
            raise OptionError(f"recall must be True, False or a budget in tokens, not {recalling!r:.40}.")
        if not isinstance(settings.get("template_options", {}), Mapping):
            raise OptionError('template_options must be a dictionary, like {"enable_thinking": False}.')
        self._runtime = runtime
        self._history = history
        self._settings = dict(settings)
        self._defaults = dict(defaults)
        self._views: dict[str, View] = {}
        self._speaker = ""  # whose view was used last
        self._queue = TurnQueue(runtime)
        self._journal: Journal | None = None
        context = runtime.info.context
        self._recall_budget = min(_LARGEST_RECALL, context // 4) if recalling is True else min(recalling, context // 2)
        self._index = recall.Index() if recalling else None
        self._indexed = 0
        self._preparing: list[Prefill] = []

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the whole history, with the turns that left the window. Waits for a running reply."""
        with self._queue.settled():
            return [message.as_dict() for message in self._history]

    @property
    def visible(self) -> list[int]:
        """The indices of the messages that are in the window; in a room, the last speaker's."""
        with self._queue.settled():
            return self._views[self._speaker].visible(len(self._history))

    @property
    def recalled(self) -> list[int]:
        """The indices of the messages that are outside the window, but quoted in it by recall."""
        with self._queue.settled():
            return sorted({at for quoted in self._views[self._speaker].recalled.values() for at in quoted.indices})

    @property
    def used(self) -> int:
        """Tokens in the window when the last reply ended."""
        return self._views[self._speaker].used

    @property
    def options(self) -> dict[str, Any]:
        """The defaults that were given to this conversation."""
        return dict(self._defaults)

    @property
    def id(self) -> int | None:
        """Its number in the store, once a message is there."""
        return self._journal.id if self._journal else None

    @property
    def is_current(self) -> bool:
        """Whether no one else has changed its stored copy."""
        with self._queue.if_settled():
            journal = self._journal
            return not journal or not journal.id or journal.store.summary(journal.id).revision == journal.revision

    def fit(self) -> None:
        """Work out what is in the window, for a history that has been loaded and not yet replied to."""
        with self._queue.settled():
            view = self._views[self._speaker]
            if not view.used and self._history:
                turn = Turn(len(self._history), speaker=self._speaker)
                with suppress(InputError):
                    view.settle(self._plan(view, turn, self._runtime.options({"overflow": "slide"})))

    def continue_reply(self, **options: Any) -> Reply:
        """Let the last reply go on. The new text is added to it."""

        def turn() -> Turn:
            if not self._history or self._history[-1].role != "assistant":
                raise InputError("There is no reply to continue. Send a message first.")
            return Turn(len(self._history), speaker=self._speaker_of(self._history[-1]), continuing=True)

        return self._take_turn(turn, options)

    def edit(self, index: int, text: str) -> None:
        """Change the text of `messages[index]`. Later messages stay."""
        self._change(index, content=checked_text(text, "A message"), tokens=())

    def pin(self, index: int, pinned: bool = True) -> None:
        """Keep the turn of `messages[index]` in the window for good, or let it go again."""
        self._change(index, pinned=pinned)

    def truncate(self, length: int) -> list[dict[str, Any]]:
        """Keep the first `length` messages, and return the others."""
        with self._queue.settled():
            start = len(self._history) if length == len(self._history) else self._position(length)
            removed = [message.as_dict() for message in self._history[start:]]
            self._replace(start, [])
            return removed

    def set(self, **options: Any) -> None:
        """Change the default options. None takes one back."""
        gone = request_options.canonical(dict.fromkeys(options, True))
        defaults = request_options.over(
            {k: v for k, v in self._defaults.items() if k not in gone}, request_options.checked(options)
        )
        self._runtime.options(defaults)
        self._defaults = defaults

    def fork(self) -> Self:
        """An independent copy, which starts from the same cells. That of a stored chat is stored under a new id."""
        with self._queue.settled():
            twin = copy.copy(self)
            twin._history, twin._queue = self._history.copy(), TurnQueue(self._runtime)
            twin._preparing = []
            twin._views = {name: view.fork() for name, view in self._views.items()}
            twin._journal = self._journal and Journal(self._journal.store, self._journal.model)
            return twin

    def save(self, path: files.StrPath, *, snapshot: bool = True) -> None:
        """Write the history and settings as versioned JSON, and a snapshot of the cells to Unspool's cache."""
        with self._queue.settled():
            files.write_text(path, saved.dumps(self._document(), self._history))
        if snapshot:
            self._snapshot(snapshots.digest(str(path))[:16])

    def checkpoint(self) -> None:
        """For a stored conversation: make sure that all is stored, and snapshot the cells for a quick resume."""
        with self._queue.settled():
            journal = self._journal
            if journal and (journal.behind or (journal.id and journal.stored == len(self._history))):
                self._store(len(self._history))
        if journal and journal.behind:
            raise StorageError(
                f"The newest messages are not in {journal.store.path}. Free some space, or save to a file."
            )
        if journal and journal.id:
            self._snapshot(journal.store.label(journal.id))

    def attach(self, journal: Journal | None, *, resumed: bool) -> Self:
        """Used by `Model`, right after making a conversation."""
        self._journal = journal
        if resumed and not self._runtime.options(self._defaults).reproducible:
            resuming.restore(self._runtime, self._history, self._views, self._document())
        return self

    def _cast(
        self, speaker: str, messages: list[tuple[int, Message]], *, continuing: bool
    ) -> list[tuple[int, Message]]:
        """The messages in view, by index, as `speaker` is to see them."""
        return messages

    def _refine(self, prompt: Prompt, turn: Turn, options: Options) -> Prompt:
        return prompt

    def _answer(self, turn: Turn, choice: Choice) -> Message:
        extra = {"tool_calls": choice.tool_calls} if choice.tool_calls else None
        return Message(
            "assistant", choice.text, reasoning=choice.reasoning, extra=extra, tokens=array("i", choice.tokens)
        )

    def _speaker_of(self, message: Message) -> str:
        return ""

    def _turn_of(self, index: int) -> range:
        """The messages that are recalled together with this one."""
        return range(index, index + 1)

    def _options(self, turn: Turn | None, given: Mapping[str, Any]) -> Options:
        return self._runtime.options(self._defaults, given)

    def _committed(self) -> None:
        """Called when a reply has entered the history."""

    def _document(self) -> dict[str, Any]:
        return {**self._settings, "options": saved.plain_options(self._defaults)}

    def _snapshot(self, label: str) -> None:
        with self._queue.settled():
            stopped = Preparation(tuple(self._preparing))
            self._stop_preparing()
            stopped.wait()
            if self._runtime.engine.is_open:
                resuming.take(label, self._runtime, self._history, self._views, self._document())

    def _position(self, index: int) -> int:
        count = len(self._history)
        if not isinstance(index, int) or not -count <= index < count:
            raise InputError(f"There is no message {index!r}: the history has {count}, numbered from 0.")
        return index % count

    def _store(self, start: int, pending: Sequence[Message] = ()) -> None:
        if self._journal is not None:
            self._journal.write(self._document(), self._history, start, pending)

    def _replace(self, start: int, messages: Sequence[Message]) -> None:
        for view in self._views.values():
            view.rewind(start)
        self._history[start:] = messages
        self._indexed = min(self._indexed, start)
        self._store(start)

    def _change(self, index: int, **changes: Any) -> None:
        with self._queue.settled():
            index = self._position(index)
            self._history[index] = replace(self._history[index], **changes)
            for view in self._views.values():
                if index not in view.visible(len(self._history)):
                    view.reset()
            if self._index is not None and index < self._indexed:
                self._index.add(self._history, [index])
            self._store(index)

    def _plan(self, view: View, turn: Turn, options: Options) -> Plan:
        def cast(indices: Sequence[int]) -> list[tuple[int, Message]]:
            messages = [(at, self._history[at] if at < turn.kept else turn.added[at - turn.kept]) for at in indices]
            return self._cast(turn.speaker, messages, continuing=turn.continuing)

        return view.plan(cast, turn.kept + len(turn.added), options, continuing=turn.continuing)

    def _plan_with_recall(self, turn: Turn, options: Options) -> tuple[View, Plan, recall.Recalled]:
        view = copy.copy(self._views[turn.speaker])  # it takes the original's place only if the reply succeeds
        view.rewind(turn.kept)
        plan = self._plan(view, turn, options)
        newest = turn.kept + len(turn.added) - 1
        if self._index is None or newest < view.seen or turn.continuing or options.overflow != "slide":
            return view, plan, view.recalled.get(newest, recall.Recalled())
        present = view.staying(plan, self._recall_budget)
        if len(present) > newest:
            return view, plan, recall.Recalled()
        self._index.add(self._history, range(self._indexed, min(turn.kept, newest)))
        self._indexed = max(self._indexed, min(turn.kept, newest))
        present |= {at for carrier in present & view.recalled.keys() for at in view.recalled[carrier].indices}
        question = turn.added[-1] if turn.added else self._history[newest]
        if question.role == "assistant" and self._speaker_of(question) == turn.speaker:  # its own words
            return view, plan, recall.Recalled()
        spare = self._runtime.info.context * 3 // 4 - plan.prompt.window.pinned  # recall must not cut the question
        budget, tokenizer = min(self._recall_budget, spare), self._runtime.tokenizer
        found = recall.recall(
            self._index,
            self._history,
            question.content,
            present=present,
            turn_of=self._turn_of,
            budget=budget,
            tokenizer=tokenizer,
        )
        if found.indices:
            view.recalled = {**view.recalled, newest: found}
            plan = self._plan(view, turn, options)
        return view, plan, found

    def _prepare(self, turns: Callable[[], list[Turn]]) -> Preparation:
        """Evaluate the prompts of turns that may come, in idle time, in place of those prepared before."""
        with self._queue.if_settled() as settled:
            self._stop_preparing()
            for turn in turns() if settled and self._runtime.info.can_rewind else ():
                options, view = self._options(turn, {}), self._views[turn.speaker]
                if options.reproducible or options.overflow != "slide":
                    continue
                room = min(self._runtime.info.context // 8, _ROOM_AHEAD + (options.max_tokens or _ROOM_AHEAD))
                with suppress(InputError):  # it is reported when the message is sent
                    view.make_room(self._plan(view, turn, options), room, exact=options.exact)
                    self._preparing.append(
                        self._runtime.prefill(self._plan_with_recall(turn, options)[1].prompt, options)
                    )
            return Preparation(tuple(self._preparing))

    def _stop_preparing(self) -> None:
        """A step in progress is left to finish, since most of its tokens will be wanted."""
        for job in self._preparing:
            job.cancelled = True
        self._preparing = []

    def _straight_to_answer(self, prompt: Prompt, options: Options) -> Prompt:
        """A constrained reply cannot close a reasoning block that the template has opened, so the prompt does."""
        optional_call = prompt.tools is not None and options.tool_choice == "auto" and options.grammar is not None
        if not prompt.opening or optional_call or all(getattr(options, name) is None for name in CONSTRAINTS):
            return prompt
        closing = self._runtime.tokenizer.encode(reasoning.closing_of(prompt.opening) + "\n\n", after="\n")
        window = replace(prompt.window, parts=(*prompt.window.parts, Part(len(closing), pinned=True)))
        require_room("The prompt's pinned part", window.pinned, self._runtime.info.context)
        return replace(
            prompt, tokens=prompt.tokens + closing, window=window, total=prompt.total + len(closing), opening=""
        )

    def _take_turn(self, next_turn: Callable[[], Turn], given: Mapping[str, Any]) -> Reply:
        """`next_turn` is asked when the replies ahead have ended."""
        given = request_options.checked(given)
        reply = self._runtime.new_reply(self._options(None, given))

        def begin() -> tuple[Prompt, Options, Commit]:
            self._stop_preparing()
            turn = next_turn()
            options = self._options(turn, given)
            view, plan, found = self._plan_with_recall(turn, options)
            reply.speaker, reply.recalled = turn.speaker or None, list(found.indices)
            reply.seed = options.seed if options.seed >= 0 else reply.seed

            def commit(outcome: Outcome | None) -> None:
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
