"""Plan one turn: a function from a history and a window to a prompt and the next window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from unspool.chat.memory import excerpts
from unspool.chat.memory.excerpts import Attachments
from unspool.chat.memory.memory import Memory, RecallBudget
from unspool.chat.memory.recall import recall
from unspool.chat.message import Message
from unspool.chat.prompt.planner import Indexed, PromptPlan, plan_prompt
from unspool.chat.prompt.preface import Preface
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.transcript import Transcript
from unspool.frontend.request.options import Options
from unspool.retrieval.document import Document

FIXED = -2
"""The index of a message that is in the prompt, but not in the history."""

_MOST_FROM_DOCUMENTS = 1536  # tokens
_MARGIN = 16  # tokens, since passages that are joined may tokenize differently


@dataclass(frozen=True)
class TurnRequest:
    """A reply to come: it follows the first `kept` messages of the history, then those `added`."""

    kept: int
    added: Sequence[Message] = ()
    speaker: str = ""
    """The character who replies, in a room."""
    continuing: bool = False
    """Whether it extends the last message."""
    documents: Sequence[Document] = ()
    """Those that come with the newest message."""

    @property
    def length(self) -> int:
        """The number of messages that the reply follows."""
        return self.kept + len(self.added)


@dataclass(frozen=True)
class TurnPlan:
    """All that committing a turn needs, beside its result."""

    transcript: Transcript
    """With the messages and the documents that the turn adds."""
    turn: TurnRequest
    options: Options
    attachments: Attachments
    prompt: PromptPlan
    negative: PromptPlan | None

    @property
    def preface(self) -> Preface:
        """What stands before the newest message."""
        return self.prompt.window.prefaces.get(self.turn.length - 1, Preface())

    @property
    def old_reply(self) -> Message | None:
        """The one that the turn continues, or writes another version of."""
        branch, turn = self.transcript.branch, self.turn
        return branch[-1] if turn.continuing or turn.length < len(branch) else None

    def answered(self, reply: Message) -> Transcript:
        if self.turn.continuing:
            return self.transcript.amended(self.turn.kept - 1, reply)
        return self.transcript.branched(self.turn.length, reply)


@dataclass(frozen=True)
class Perspective:
    """How one speaker sees a history. Chats and rooms differ in this."""

    renderer: PromptRenderer
    present: Callable[[Indexed, TurnRequest], Indexed] = lambda messages, turn: messages
    """From the messages in the window to those that the model gets."""
    notes: Callable[[Sequence[Message], TurnRequest, str], str] | None = None
    """Text to stand before the newest message, such as lore, given the like that is in the window already."""


@dataclass(frozen=True)
class Knowledge:
    """What a turn may draw on beside the messages in its window."""

    attachments: Attachments
    memory: Memory | None = None
    """None if nothing is to be added to the newest message."""
    recall_budget: RecallBudget = RecallBudget()
    summary: str = ""


def plan_turn(
    history: Sequence[Message],
    window: ChatWindow,
    turn: TurnRequest,
    options: Options,
    perspective: Perspective,
    knowledge: Knowledge,
) -> PromptPlan:
    return _TurnPlanner(history, turn, options, perspective, knowledge).plan(window.rewind(turn.kept))


def plan_negative(
    history: Sequence[Message],
    window: ChatWindow,
    turn: TurnRequest,
    options: Options,
    perspective: Perspective,
    positive: PromptPlan,
) -> PromptPlan:
    """For guidance: the same turn with `negative_prompt` as the system prompt, in a window of its own."""

    def present(messages: Indexed, turn: TurnRequest) -> Indexed:
        seen = perspective.present(messages, turn)
        at, rest = (seen[0][0], seen[1:]) if seen and seen[0][1].role == "system" else (FIXED, seen)
        return [(at, Message("system", options.negative_prompt or "")), *rest]

    window = window.rewind(turn.kept)
    visible = set(window.visible(turn.length))
    window = replace(window, prefaces={at: one for at, one in positive.window.prefaces.items() if at in visible})
    negative = replace(perspective, present=present)
    return _TurnPlanner(history, turn, options, negative, Knowledge(Attachments())).plan(window)


@dataclass(frozen=True)
class _TurnPlanner:
    """The arguments of `plan_turn`, and its steps."""

    history: Sequence[Message]
    turn: TurnRequest
    options: Options
    perspective: Perspective
    knowledge: Knowledge

    @property
    def _newest(self) -> int:
        return self.turn.length - 1

    def plan(self, window: ChatWindow) -> PromptPlan:
        plan, memory = self._prompt(window), self.knowledge.memory
        if memory is None or self._newest < 0 or self.turn.continuing:
            return plan
        question = self._message(self._newest)
        if question.role == "assistant" and self.turn.speaker in ("", question.name):
            return plan
        old, context = plan.window.prefaces.get(self._newest, Preface()), plan.info.context
        # A reply that is written again gets the passages that it had. A tool's result asks nothing.
        searches = question.role != "tool" and (self._newest >= plan.window.num_seen or not old.passages)
        if searches and plan.num_cut and self.knowledge.recall_budget:
            return self._with_excerpt(plan, memory, question)

        spare = context * 3 // 4 - plan.prompt.window.pinned  # nothing that is added may cut the question
        for_documents = (
            min(_MOST_FROM_DOCUMENTS, context * 3 // 8, spare) if self.knowledge.attachments.is_searched else 0
        )
        for_recall = min(self.knowledge.recall_budget.tokens, spare - for_documents)
        staying = plan.staying(max(context // 8, max(0, for_documents) + for_recall)) | {self._newest}
        shown = [preface for at, preface in plan.window.prefaces.items() if at in staying]
        found = []
        if self.perspective.notes is not None:
            found.append(
                Preface(quotes=self.perspective.notes(self.history, self.turn, "".join(p.quotes for p in shown)))
            )
        if searches and for_documents > 0:
            found.append(self._from_documents(memory, question, shown, for_documents))
        if searches and self.options.overflow == "slide" and for_recall > 0:
            found.append(self._recalled(memory, question, plan.window, staying, shown, for_recall))
        window = self._with_summary(plan.window.with_preface(self._newest, old.joined(*found)), shown, spare)
        return plan if window == plan.window else self._prompt(window).following(plan)

    def _message(self, index: int) -> Message:
        return self.history[index] if index < self.turn.kept else self.turn.added[index - self.turn.kept]

    def _select(self, indices: Sequence[int], window: ChatWindow) -> Indexed:
        shortened = {at: preface.excerpt for at, preface in window.prefaces.items() if preface.excerpt is not None}
        messages = [(at, self._message(at)) for at in indices]
        messages = [(at, replace(one, content=shortened[at]) if at in shortened else one) for at, one in messages]
        seen, documents = self.perspective.present(messages, self.turn), self.knowledge.attachments.whole_text
        if not documents:
            return seen
        if not seen or seen[0][1].role != "system":
            return [(FIXED, Message("system", documents)), *seen]
        return [(seen[0][0], replace(seen[0][1], content=f"{seen[0][1].content}\n\n{documents}")), *seen[1:]]

    def _prompt(self, window: ChatWindow) -> PromptPlan:
        renderer, continuing = self.perspective.renderer, self.turn.continuing
        return plan_prompt(self._select, self._newest + 1, window, self.options, renderer, continuing=continuing)

    def _with_excerpt(self, plan: PromptPlan, memory: Memory, question: Message) -> PromptPlan:
        tokenizer = self.perspective.renderer.tokenizer
        size = len(tokenizer.encode_text(question.content))
        budget = size - plan.num_cut - _MARGIN
        found = excerpts.from_message(memory, self._newest, question.content, budget=budget, tokenizer=tokenizer)
        if not found.excerpt:
            return plan
        omitted = size - len(tokenizer.encode_text(found.excerpt))
        return self._prompt(plan.window.with_preface(self._newest, replace(found, num_omitted=omitted)))

    def _recalled(
        self,
        memory: Memory,
        question: Message,
        window: ChatWindow,
        staying: set[int],
        shown: list[Preface],
        budget: int,
    ) -> Preface:
        present = staying - {at for at, one in window.prefaces.items() if one.excerpt is not None or one.is_cut}
        if len(present - {FIXED}) > self._newest:
            return Preface()
        return recall(
            memory,
            self.history,
            min(self.turn.kept, self._newest),
            question,
            present=present,
            quoted={key for preface in shown for key in preface.passages},
            budget=self.knowledge.recall_budget._replace(tokens=budget),
            tokenizer=self.perspective.renderer.tokenizer,
        )

    def _from_documents(self, memory: Memory, question: Message, shown: list[Preface], budget: int) -> Preface:
        earlier = (self._message(at) for at in reversed(range(self._newest)))
        return excerpts.for_question(
            memory,
            self.knowledge.attachments,
            question.content,
            earlier=(message.content for message in earlier if message.role == "user"),
            shown=shown,
            brings_documents=bool(self.turn.documents),
            budget=budget,
            tokenizer=self.perspective.renderer.tokenizer,
        )

    def _with_summary(self, window: ChatWindow, shown: list[Preface], spare: int) -> ChatWindow:
        """A new summary goes before the newest message and the old one is shifted out, which spares the KV cache."""
        summary = self.knowledge.summary
        for at, preface in window.prefaces.items():
            if preface.summary not in ("", summary):
                window = window.with_preface(at, replace(preface, summary=""))
        if not summary or spare <= 0 or any(preface.summary == summary for preface in shown):
            return window
        return window.with_preface(self._newest, replace(window.prefaces.get(self._newest, Preface()), summary=summary))
