"""What a model holds of a conversation's current branch. All but the summary can be worked out again."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from unspool.chat.memory.excerpts import Attachments
from unspool.chat.memory.memory import Memory, passage_size, recall_budget
from unspool.chat.memory.summary import Summarizer
from unspool.chat.message import Message
from unspool.chat.planning import Knowledge, Perspective, TurnPlan, TurnRequest, plan_negative, plan_turn
from unspool.chat.prompt.planner import PromptPlan
from unspool.chat.prompt.preface import Preface
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.transcript import Transcript
from unspool.engine.jobs.generation import GenerationResult
from unspool.engine.jobs.prefill import PrefillJob
from unspool.engine.kv_cache.slot import CacheScope
from unspool.errors import InputError, ModelClosed
from unspool.frontend.client import EngineClient
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.retrieval import embedders
from unspool.retrieval.collection import Collection

_GUIDE = "guide:"  # before a speaker's name, which has no colon, the key of its negative prompt's window
_KEPT_PROMPTS = 4  # so that the newest replies are explained from the KV cache that they were drawn with
_PREVIEWED = 32  # messages, at first
_ROOM_AHEAD = 128  # tokens that `prepare` keeps free for the rest of a message, and for a reply of unknown length


class Context:
    """Each speaker's window on a transcript, the index that recall searches, the summary, and the documents as read.

    It names messages by their places on the current branch, so it must be told of every change to that.
    """

    def __init__(self, client: EngineClient, settings: Mapping[str, Any]) -> None:
        self._client = client
        self.recall_budget = budget = recall_budget(settings.get("recall", False), client.info.context)
        embedder = embedders.EmbedderChoice(settings.get("embedder", embedders.DEFAULT), client.info.threads)
        self.memory = Memory(embedder, passage_size(budget.tokens, client.tokenizer) if budget else 0)
        self.summarizer = Summarizer(client, settings.get("summary", ())) if settings.get("summarize") else None
        given = settings.get("collections") or ()
        given = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        collections = {one.path: one for one in map(self.collection_of, given)}
        self.attachments = Attachments(
            (), (), (*collections.values(),), embedders.reranker_of(settings.get("reranker"))
        )
        self.perspectives: Mapping[str, Perspective] = {}
        """By speaker. A chat has only ""."""
        self.windows: dict[str, ChatWindow] = {}
        self.speaker = ""
        """Who replied last."""
        self.prefills: tuple[PrefillJob, ...] = ()
        self._standing_text = ""
        self.recent_prompts: tuple[tuple[Sequence[int], Prompt], ...] = ()  # each with its reply's tokens
        self._preview: tuple[Transcript, ChatWindow, ChatWindow] | None = None  # what it was made from, and the result

    @property
    def window(self) -> ChatWindow:
        """The last speaker's."""
        return self.windows[self.speaker]

    def seated(self, perspectives: Mapping[str, Perspective], standing_text: str) -> "Context":
        """A copy for these speakers. `standing_text` is roughly what every prompt has beside the messages."""
        clone = copy.copy(self)
        clone.perspectives, clone._standing_text = perspectives, standing_text
        clone.windows = {name: ChatWindow() for name in perspectives}
        return clone

    def fork(self) -> "Context":
        clone = copy.copy(self)
        clone.memory, clone.prefills = self.memory.fork(), ()
        clone.summarizer = self.summarizer and self.summarizer.fork()
        clone.perspectives = {
            name: replace(one, renderer=copy.copy(one.renderer)) for name, one in self.perspectives.items()
        }
        clone.fork_windows()
        return clone

    def collection_of(self, given: Any) -> Collection:
        """One that is given by name uses the embedder that it remembers, unless the conversation is to use none."""
        return Collection.of(given, embedder=self.memory.retriever.embedder.name and embedders.DEFAULT)

    def settings(self) -> dict[str, Any]:
        """What a saved conversation keeps of it."""
        name, summarizer = self.memory.retriever.embedder.name, self.summarizer
        settings: dict[str, Any] = {} if name == embedders.DEFAULT else {"embedder": name}
        if collections := self.attachments.collections:
            settings["collections"] = [one.reference for one in collections]
        if reranker := self.attachments.reranker:
            settings["reranker"] = getattr(reranker, "name", None)
        return settings | ({"summary": list(map(asdict, summarizer.checkpoints))} if summarizer else {})

    # Following the transcript

    def rewind(self, transcript: Transcript, start: int) -> None:
        """The messages from `start` on are other ones, or gone."""
        self.windows = {name: window.rewind(start) for name, window in self.windows.items()}
        if self.summarizer is not None:
            self.summarizer.truncate(start)
        self.memory.messages.truncate(start)
        self.hold(self.attachments_for(transcript))

    def revise(self, transcript: Transcript, index: int, *, is_reworded: bool = True) -> None:
        """One message has changed, and the later ones are as they were."""
        for name, window in self.windows.items():
            if index not in window.visible(len(transcript.branch)):
                self.windows[name] = window.reset()
            elif is_reworded and index in window.prefaces:
                self.windows[name] = window.with_preface(index, Preface())
        if self.summarizer is not None and is_reworded:
            self.summarizer.revise(index)
        self.memory.messages.truncate(index)

    def renumber(self, by: int) -> None:
        """A system prompt has been put before the messages, or taken away."""
        if self.summarizer is not None:
            self.summarizer.renumber(by)
        self.reset_windows()
        self.memory.messages.truncate(0)

    def attachments_for(self, transcript: Transcript, length: int | None = None) -> Attachments:
        """Whole documents and the rest of the system prompt may take five eighths of the context."""
        documents, tokenizer = tuple(transcript.documents(length)), self._client.tokenizer
        if documents == self.attachments.documents:
            return self.attachments
        standing = self._standing_text + (transcript.system.content if transcript.system else "")
        room = self._client.info.context * 5 // 8 - len(tokenizer.encode_text(standing))
        return self.attachments.changed_to(documents, room, tokenizer)

    def hold(self, attachments: Attachments) -> bool:
        """Returns whether what was quoted from the documents is out of date."""
        is_outdated, self.attachments = self.attachments.differs_within(attachments), attachments
        if is_outdated:
            self.reset_windows()
        return is_outdated

    def reread(self, transcript: Transcript) -> None:
        """A document has been taken away, and the others may take its room."""
        self.attachments = replace(self.attachments, documents=(), whole_sizes=())
        self.attachments = self.attachments_for(transcript)
        self.reset_windows()

    def reset_windows(self) -> None:
        self.windows = {name: window.reset() for name, window in self.windows.items()}

    def fork_windows(self) -> None:
        self.windows = {name: window.fork() for name, window in self.windows.items()}

    def forget_shifted_cells(self) -> None:
        """A summary that the user has changed must leave no trace, so it is not shifted out like any other."""
        self.windows = {name: replace(window, scope=CacheScope()) for name, window in self.windows.items()}

    # Turns

    def plan(
        self,
        transcript: Transcript,
        turn: TurnRequest,
        options: Options | None = None,
        *,
        search: bool = False,
        attachments: Attachments | None = None,
        window: ChatWindow | None = None,
    ) -> PromptPlan:
        """With `search`, recalled passages, lore and the summary are added. It changes no window."""
        summary, memory = self.summarizer.text if self.summarizer else "", self.memory if search else None
        knowledge = Knowledge(attachments or self.attachments, memory, self.recall_budget, summary)
        options, window = options or self._client.options({"overflow": "slide"}), window or self.windows[turn.speaker]
        return plan_turn(transcript.branch, window, turn, options, self.perspectives[turn.speaker], knowledge)

    def begin(self, transcript: Transcript, turn: TurnRequest, options: Options) -> TurnPlan:
        """Plan a turn that is to be taken."""
        asked = transcript.appended(turn.added, turn.documents)
        attachments, windows = self.attachments_for(asked, turn.length), self.windows
        if self.attachments.differs_within(attachments):
            windows = {name: window.reset() for name, window in windows.items()}
        plan = self.plan(transcript, turn, options, search=True, attachments=attachments, window=windows[turn.speaker])
        negative = None
        if options.negative_prompt is not None and options.guidance != 1:
            window, perspective = windows.get(_GUIDE + turn.speaker, ChatWindow()), self.perspectives[turn.speaker]
            negative = plan_negative(transcript.branch, window, turn, options, perspective, plan)
        return TurnPlan(asked, turn, options, attachments, plan, negative)

    def commit(self, transcript: Transcript, planned: TurnPlan, result: GenerationResult) -> None:
        """`transcript` ends with the reply."""
        turn, plan, end = planned.turn, planned.prompt, result.ends[0]
        if not turn.continuing and not plan.prompt.prefill and len(plan.prompt.tokens) <= 2 * plan.info.context:
            newest = transcript.branch[-1].tokens, plan.prompt
            self.recent_prompts = (*self.recent_prompts[1 - _KEPT_PROMPTS :], newest)
        self.hold(planned.attachments)
        self.rewind(transcript, turn.kept - turn.continuing)
        added = len(result.choices[0].tokens) - end.num_replaced
        self.windows[turn.speaker], self.speaker = plan.window_after(end.window, added), turn.speaker
        if planned.negative and end.guide_window:
            self.windows[_GUIDE + turn.speaker] = planned.negative.window_after(end.guide_window, added)

    def fit(self, transcript: Transcript) -> None:
        """Move a window that has seen no reply to where the next one would."""
        with suppress(InputError):
            if not self.window.num_seen and transcript.branch:
                turn = TurnRequest(len(transcript.branch), speaker=self.speaker)
                self.windows[self.speaker] = self.plan(transcript, turn).fitted_window()

    def preview(self, transcript: Transcript) -> ChatWindow:
        """The window as `fit` would leave it, from the newest messages alone where they fill it."""
        window = self.window
        if window.num_seen or not transcript.branch:
            return window
        if self._preview is None or self._preview[0] is not transcript or self._preview[1] is not window:
            self._preview = transcript, window, self._fitted_end(transcript)
        return self._preview[2]

    def _fitted_end(self, transcript: Transcript) -> ChatWindow:
        branch, count = transcript.branch, _PREVIEWED
        turn, is_plain = TurnRequest(len(branch), speaker=self.speaker), not any(one.pinned for one in branch)
        while is_plain and count < len(branch):
            tail = range(len(branch) - count, len(branch))
            start, count = next((at for at in tail if branch[at].role == "user"), tail[0]), 2 * count
            with suppress(InputError):
                window = ChatWindow(indices=[0] if transcript.system else [], num_seen=start)
                if (fitted := self.plan(transcript, turn, window=window).fitted_window()).dropped_tokens:
                    return fitted
        with suppress(InputError, ModelClosed):
            return self.plan(transcript, turn).fitted_window()
        return self.window

    # Work for idle time

    def prefill(self, transcript: Transcript, turn: TurnRequest, options: Options) -> None:
        """Make room for a turn that may come, and evaluate its prompt."""
        if options.reproducible or options.overflow != "slide":
            return
        room = min(self._client.info.context // 8, _ROOM_AHEAD + (options.max_tokens or _ROOM_AHEAD))
        with suppress(InputError):  # it is reported when the message is sent
            plan = self.plan(transcript, turn, options)
            self.windows[turn.speaker] = plan.window_with_room(room, exact=options.exact)
            self.prefills += (self._client.prefill(self.plan(transcript, turn, options, search=True).prompt, options),)

    def move_window_ahead(self, transcript: Transcript, options: Options) -> None:
        """Where a move means recomputing the window, and the next turn would need one, make it now."""
        context = self._client.info.context
        room = min(context // 4, 2 * _ROOM_AHEAD + len(transcript.branch[-1].tokens))
        if options.reproducible or options.overflow != "slide" or self.window.used_tokens + room < context:
            return
        turn, options = TurnRequest(len(transcript.branch), [Message("user", "")]), replace(options, prefill="")
        with suppress(InputError, ModelClosed):
            plan = self.plan(transcript, turn, options)
            if (moved := plan.window_with_room(room, exact=True)) is not plan.window:
                self.windows[self.speaker] = moved
                self.prefills += (self._client.prefill(self.plan(transcript, turn, options).prompt, options),)

    def cancel_prefills(self) -> tuple[PrefillJob, ...]:
        """A step in progress is left to finish, since most of its tokens will be wanted."""
        jobs, self.prefills = self.prefills, ()
        for job in jobs:
            self._client.engine.cancel(job, interrupt=False)
        return jobs

    def advance_summary(self, transcript: Transcript, salt: str) -> bool:
        """Returns whether a newer one is being written."""
        return self.summarizer is not None and self.summarizer.advance(transcript.branch, self.window, salt)
