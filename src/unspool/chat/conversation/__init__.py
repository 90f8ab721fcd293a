"""What chats and rooms share: a transcript, the ways to read and change it, and taking a turn in it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from unspool._utils import files
from unspool._utils.strings import checked_text
from unspool.chat.context import Context
from unspool.chat.conversation import turns
from unspool.chat.conversation.defaults import Defaults
from unspool.chat.conversation.state import ConversationState
from unspool.chat.memory.summary import Summarizer
from unspool.chat.message import Message
from unspool.chat.planning import TurnPlan, TurnRequest
from unspool.chat.storage import saved
from unspool.chat.storage.journal import Journal
from unspool.chat.transcript import Transcript
from unspool.chat.turn import replay
from unspool.chat.turn.queue import PlannedTurn
from unspool.engine.jobs.prefill import PrefillJob
from unspool.errors import InputError, OptionError, suggest
from unspool.frontend.client import EngineClient
from unspool.frontend.reply.reply import Reply
from unspool.frontend.request import options as request_options
from unspool.frontend.request.keywords import GenerateOptions
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt, Request
from unspool.retrieval.collection import Collection
from unspool.retrieval.readers import read_documents
from unspool.sampling.logprobs import TokenReport


@dataclass(frozen=True)
class Preparation:
    """The prefills that `prepare` started."""

    jobs: tuple[PrefillJob, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        """Until they are done or replaced, or for `timeout` seconds for each speaker."""
        for job in self.jobs:
            job.done.wait(timeout)


class Conversation(ABC):
    """The methods of both a chat and a room, on the `ConversationState` that each holds.

    A reply enters the transcript when it ends, cancelled or not. One that fails leaves the transcript as it was.
    """

    def __init__(self, client: EngineClient, found: saved.SavedChat, defaults: Mapping[str, Any]) -> None:
        self._client, self._settings = client, found.settings  # as it was opened
        self._state = ConversationState(client, found, defaults)

    # Reading

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the current branch, with the turns that left the window. Waits for a running reply."""
        with self._state.queue.reading():
            return [message.as_dict() for message in self._transcript.branch]

    @property
    def num_messages(self) -> int:
        """How long `messages` is."""
        with self._state.queue.reading():
            return len(self._transcript.branch)

    def message(self, index: int = -1) -> dict[str, Any]:
        """`messages[index]`, without a copy of the others."""
        with self._state.queue.reading():
            return self._transcript.branch[self._position(index)].as_dict()

    def versions(self, index: int = -1) -> list[str]:
        """The texts that a message has had, oldest first: editing and regenerating keep the last 100."""
        with self._state.queue.reading():
            return [one.content for one in self._transcript.versions(self._position(index))]

    @property
    def visible(self) -> list[int]:
        """The indices of the messages that are in the window; in a room, the last speaker's."""
        with self._state.queue.reading():
            return self._context.preview(self._transcript).visible(len(self._transcript.branch))

    @property
    def recalled(self) -> list[int]:
        """The indices of the messages that are outside the window, but quoted in it by recall."""
        with self._state.queue.reading():
            return sorted({at for quoted in self._context.window.prefaces.values() for at in quoted.indices})

    @property
    def used(self) -> int:
        """Tokens in the window when the last reply ended; before any, those that the history would put there."""
        if self._context.window.num_seen or self._state.queue.is_waiting_for_caller:
            return self._context.window.used_tokens
        with self._state.queue.if_settled() as settled:
            return (self._context.preview(self._transcript) if settled else self._context.window).used_tokens

    @property
    def documents(self) -> list[str]:
        """The names of the attached documents."""
        with self._state.queue.reading():
            return [document.name for document in self._transcript.documents()]

    @property
    def collections(self) -> list[str]:
        """The names of the collections that are searched for each message."""
        return [one.name for one in self._context.attachments.collections]

    @property
    def options(self) -> dict[str, Any]:
        """The defaults that were given to this conversation."""
        return dict(self._state.defaults.options)

    @property
    def id(self) -> int | None:
        """Its number in the store, once a message is there."""
        if (journal := self._state.journal) and journal.id is None:
            self._state.queue.question_stored.wait()
        return journal.id if journal else None

    @property
    def summary(self) -> str | None:
        """With `summarize`, a summary of what has left the window. Reading waits until it is current; it can be set."""
        if (summarizer := self._context.summarizer) is None or self._state.queue.is_waiting_for_caller:
            return summarizer.text if summarizer else None
        with self._state.queue.settled():
            before = summarizer.checkpoints
            if self._client.engine.is_open:
                self._context.fit(self._transcript)
                summarizer.finish(self._transcript.branch, self._context.window, self._state.salt)
            if summarizer.checkpoints != before:
                self._state.store()
            return summarizer.text

    @summary.setter
    def summary(self, text: str) -> None:
        if self._context.summarizer is None:
            raise OptionError("This conversation keeps no summary. Start it with summarize=True (--summarize).")
        with self._state.changing():
            self._context.summarizer.set_text(checked_text(text, "The summary"))
            self._context.forget_shifted_cells()

    def explain(self, index: int = -1, *, alternatives: int = 8) -> list[TokenReport]:
        """The `logprobs` of any reply in the history, worked out now, with the sampler that drew it."""
        with self._state.queue.settled():
            if (message := self._transcript.branch[index := self._position(index)]).role != "assistant":
                raise InputError(f"Message {index} is not a reply, so no token of it was drawn.")
            turn = TurnRequest(index, speaker=self._speaker_of(message))
            usual = self._options(turn, {})
            prompt, options = replay.plan_replay(self._context, self._transcript, turn, usual, alternatives)
        reply = self._client.new_reply(options)
        self._client.submit([(Request(prompt, options, reply.seed), reply.output)])
        return reply.logprobs or []

    # Changing

    def edit(self, index: int, text: str) -> None:
        """Change the text of `messages[index]`. Later messages stay, and the original is among its `versions`."""
        checked_text(text, "A message")
        with self._state.changing():
            if self._transcript.branch[index := self._position(index)].content != text:
                self._state.revise(self._transcript.edited(index, text), index)

    def choose_version(self, number: int, index: int = -1) -> None:
        """Go to `versions(index)[number]`, with what followed it. Later messages stay after a regenerated reply."""
        with self._state.changing():
            versions = self._transcript.versions(index := self._position(index))
            if not isinstance(number, int) or not -len(versions) <= number < len(versions):
                raise InputError(f"That message has {len(versions)} versions, and none with that number.")
            self._state.revise(self._transcript.switched(index, versions[number]), index)

    def pin(self, index: int, pinned: bool = True) -> None:
        """Keep the turn of `messages[index]` in the window for good, or let it go again."""
        with self._state.changing():
            message = self._transcript.branch[index := self._position(index)]
            self._state.transcript = self._transcript.amended(index, replace(message, pinned=pinned))
            self._context.revise(self._transcript, index, is_reworded=False)

    def truncate(self, length: int) -> list[dict[str, Any]]:
        """Keep the first `length` messages. The others are returned, and deleted with all their versions."""
        with self._state.changing():
            branch = self._transcript.branch
            start = length if length == len(branch) else self._position(length)
            self._state.rewind(self._transcript.truncated(start), start)
            return [message.as_dict() for message in branch[start:]]

    def attach_document(self, document: files.StrPath, *, name: str | None = None) -> None:
        """Add a file or a folder, given as a `Path`, or a string of text, for every later message to draw on.

        A file may be text, code, HTML, PDF, a table, an office file, an e-book or mail. One that fits joins the system
        prompt. A longer one is indexed now, and searched for each message. It replaces what was read from the same
        file, or text of the same `name`.
        """
        read, context = read_documents(document, name), self._context
        with self._state.queue.settled():
            for one in read:
                self._state.transcript = self._transcript.with_document(one)
            if context.hold(context.attachments_for(self._transcript)):
                self._state.transcript = self._transcript.without_quotations()
            if context.attachments.searched:
                context.memory.index_documents(context.attachments.searched)
            self._state.store()
            self._state.store_vectors()

    def detach_document(self, name: str) -> None:
        """Take away the document that `documents` lists under this name, from every branch."""
        with self._state.changing():
            if name not in self.documents:
                raise InputError(f"No document is named {name!r:.80}.{suggest(str(name), self.documents)}")
            self._state.transcript = self._transcript.without_document(name).without_quotations()
            self._context.reread(self._transcript)

    def attach_collection(self, collection: Collection | files.StrPath) -> None:
        """Search a `Collection`, or the one with that name, for every later message."""
        new = self._context.collection_of(collection).checked()
        with self._state.changing():
            kept = self._context.attachments
            others = [one for one in kept.collections if one.path != new.path]
            self._context.attachments = replace(kept, collections=(*others, new))

    def detach_collection(self, name: str) -> None:
        """Stop searching it. What was quoted from it leaves the window."""
        with self._state.changing():
            if name not in self.collections:
                raise InputError(f"No collection named {name!r:.80} is attached.{suggest(str(name), self.collections)}")
            kept = self._context.attachments
            others = [one for one in kept.collections if one.name != name]
            self._context.attachments = replace(kept, collections=tuple(others))
            self._state.transcript = self._transcript.without_quotations()
            self._context.reset_windows()

    def keep_summary(self, on: bool = True) -> None:
        """Turn `summarize` on or off. Off, the summary is forgotten."""
        with self._state.changing():
            context = self._context
            if context.summarizer and not on:
                context.forget_shifted_cells()
            context.summarizer = (context.summarizer or Summarizer(self._client)) if on else None
            self._state.settings = self._state.settings | {"summarize": bool(on)}

    def set(self, **options: Unpack[GenerateOptions]) -> None:
        """Change the default options. None takes one back. A stored conversation is written at once."""
        defaults = self._state.defaults.changed(options)
        self._check(self._client.options(defaults.options))
        self._set_defaults(defaults)
        with self._state.queue.if_settled() as settled:
            if settled:  # or else the running turn's end does it
                self._state.store()

    def continue_reply(self, **options: Unpack[GenerateOptions]) -> Reply:
        """Let the last reply go on. The new text is added to it."""

        def turn() -> TurnRequest:
            if not (branch := self._transcript.branch) or branch[-1].role != "assistant":
                raise InputError("There is no reply to continue. Send a message first.")
            return TurnRequest(len(branch), speaker=self._speaker_of(branch[-1]), continuing=True)

        return self._take_turn(turn, options)

    # Copying and storing

    def fork(self) -> Self:
        """An independent copy, which starts from the same KV cache. That of a stored chat is stored under a new id."""
        with self._state.queue.reading():
            clone = copy.copy(self)
            clone._state = self._state.fork()
            return clone

    def save(self, path: files.StrPath, *, snapshot: bool = False) -> None:
        """Write all branches and settings as versioned JSON; with `snapshot`, also the KV cache, to `PATH.cells`."""
        self._state.save(path, snapshot=snapshot)

    def rename(self, title: str) -> None:
        """Give a stored conversation a title, in place of how it begins."""
        if (journal := self._state.journal) is None or (id := self.id) is None:
            raise InputError("Only a stored conversation has a title. Send a message first, with storing on.")
        journal.store.rename(id, title)
        journal.title = title

    def checkpoint(self) -> None:
        """For a stored conversation: make sure that all is stored, and snapshot the KV cache for a quick resume."""
        self._state.checkpoint()

    # What a chat and a room each decide

    @abstractmethod
    def _options(self, turn: TurnRequest, given: Mapping[str, Any]) -> Options:
        """The options for one turn: those `given`, over the defaults."""

    @abstractmethod
    def _refine(self, prompt: Prompt, turn: TurnRequest, options: Options) -> Prompt:
        """Add what this kind of conversation knows about the reply, such as its stop strings."""

    def _check(self, options: Options) -> None:
        """Refuse what this kind of conversation would ignore."""
        if options.suffix is not None:
            raise OptionError("suffix is for a raw prompt, whose middle it fills in. Use model.generate.")

    def _set_defaults(self, defaults: Defaults) -> None:
        self._state.defaults = defaults

    def _speaker_of(self, message: Message) -> str:
        """The key of the perspective from which a reply was written."""
        return ""

    def _after_reply(self, planned: TurnPlan) -> None:  # noqa: B027
        """Runs once a reply has been committed and stored."""

    # Inner workings

    @property
    def _transcript(self) -> Transcript:
        return self._state.transcript

    @property
    def _context(self) -> Context:
        return self._state.context

    def _position(self, index: int) -> int:
        count = len(self._transcript.branch)
        if not isinstance(index, int) or not -count <= index < count:
            raise InputError(f"There is no message {index!r}: the history has {count}, numbered from 0.")
        return index % count

    def _prepare(self, likely: Callable[[], list[TurnRequest]]) -> Preparation:
        """Prefill the prompts of turns that may come, in idle time, in place of those prepared before."""
        info = self._client.info
        with self._state.queue.if_settled() as settled:
            self._context.cancel_prefills()
            for turn in likely() if settled and (info.can_rewind or info.needs_checkpoints) else ():
                self._context.prefill(self._transcript, turn, self._options(turn, {}))
            return Preparation(self._context.prefills)

    def _take_turn(self, next_turn: Callable[[], TurnRequest], given: Mapping[str, Any]) -> Reply:
        """`next_turn` is asked when the turns ahead have been committed."""
        given = request_options.checked(given)
        reply = self._client.new_reply(self._client.options(self._state.defaults.options, given), held=True)

        def plan() -> PlannedTurn:
            turn = next_turn()
            self._check(options := self._options(turn, given))
            return turns.begin(self._state, turn, options, reply, self._refine, self._after_reply)

        return self._state.queue.add(reply, plan)


# For the page.


def transcript_of(conversation: Conversation) -> Transcript:
    with conversation._state.queue.reading():
        return conversation._transcript


def journal_of(conversation: Conversation) -> Journal | None:
    return conversation._state.journal


def summary_so_far(conversation: Conversation) -> tuple[str | None, bool]:
    """The summary without waiting, and whether a newer one is being written."""
    with conversation._state.queue.settled():
        context, transcript = conversation._context, conversation._transcript
        if context.summarizer is None:
            return None, False
        context.fit(transcript)
        is_behind = context.advance_summary(transcript, conversation._state.salt)
        return context.summarizer.text, is_behind
