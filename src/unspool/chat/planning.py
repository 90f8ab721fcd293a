"""Plan one turn: a function from a history and a window to a prompt and the next window, with recall."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from unspool.chat.memory.index import RecallMemory
from unspool.chat.memory.recall import Recalled, recall
from unspool.chat.message import Message
from unspool.chat.prompt.planner import Indexed, PromptPlan, plan_prompt
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.engine.window import Segment, require_room
from unspool.frontend.options import Options
from unspool.frontend.request import Prompt
from unspool.text import reasoning


@dataclass(frozen=True)
class TurnRequest:
    """A reply to come: it follows the first `kept` messages of the history, then those `added`."""

    kept: int
    added: Sequence[Message] = ()
    speaker: str = ""
    """The character who replies, in a room."""
    continuing: bool = False
    """Whether it extends the last message."""


@dataclass(frozen=True)
class Perspective:
    """How one speaker sees a history. Chats and rooms differ in this."""

    renderer: PromptRenderer
    present: Callable[[Indexed, TurnRequest], Indexed] = lambda messages, turn: messages
    """From the messages in the window to those that the model gets."""
    recall_unit: Callable[[Sequence[Message], int], range] = lambda history, index: range(index, index + 1)
    """The messages that are recalled together with the one at an index."""
    notes: Callable[[Sequence[Message], TurnRequest, str], str] | None = None
    """Text to stand before the newest message, such as lore, given the like that is in the window already."""


def plan_turn(
    history: Sequence[Message],
    window: ChatWindow,
    turn: TurnRequest,
    options: Options,
    perspective: Perspective,
    memory: RecallMemory | None = None,
) -> PromptPlan:
    renderer, newest = perspective.renderer, turn.kept + len(turn.added) - 1

    def select(indices: Sequence[int]) -> Indexed:
        messages = [(at, history[at] if at < turn.kept else turn.added[at - turn.kept]) for at in indices]
        return perspective.present(messages, turn)

    plan = plan_prompt(select, newest + 1, window.rewind(turn.kept), options, renderer, continuing=turn.continuing)
    if newest < 0 or turn.continuing:
        return plan
    question = turn.added[-1] if turn.added else history[newest]
    if question.role == "assistant" and turn.speaker in ("", question.name):
        return plan

    def with_preface(plan: PromptPlan, new: Recalled) -> PromptPlan:
        old = plan.window.recalled.get(newest, Recalled())
        prefaces = {**plan.window.recalled, newest: Recalled(old.text + new.text, old.indices + new.indices)}
        return plan_prompt(select, newest + 1, replace(plan.window, recalled=prefaces), options, renderer)

    if perspective.notes is not None:
        staying = plan.staying(renderer.info.context // 8) | {newest}
        shown = "".join(preface.text for at, preface in plan.window.recalled.items() if at in staying)
        if text := perspective.notes(history, turn, shown):
            plan = with_preface(plan, Recalled(text))

    window = plan.window
    if memory is None or newest < window.num_seen or options.overflow != "slide":
        return plan
    staying = plan.staying(memory.budget)
    if len(staying) > newest:
        return plan
    memory.catch_up(history, min(turn.kept, newest))
    quoted = {at for carrier in staying & window.recalled.keys() for at in window.recalled[carrier].indices}
    spare = renderer.info.context * 3 // 4 - plan.prompt.window.pinned  # recall must not cut the question
    found = recall(
        memory.index,
        history,
        question.content,
        present=staying | quoted,
        turn_of=lambda index: perspective.recall_unit(history, index),
        budget=min(memory.budget, spare),
        tokenizer=renderer.tokenizer,
    )
    return with_preface(plan, found) if found.indices else plan


def skip_reasoning(prompt: Prompt, options: Options, renderer: PromptRenderer) -> Prompt:
    """A constrained reply cannot close a reasoning block that the template has opened, so the prompt does."""
    optional_call = prompt.tool_format is not None and options.tool_choice == "auto" and options.grammar is not None
    if not prompt.reasoning_opening or optional_call or options.constraint is None:
        return prompt
    closing = renderer.tokenizer.encode(reasoning.closing_of(prompt.reasoning_opening) + "\n\n", after="\n")
    window = replace(prompt.window, segments=(*prompt.window.segments, Segment(len(closing), pinned=True)))
    require_room("The prompt's pinned part", window.pinned, renderer.info.context)
    tokens, total = prompt.tokens + closing, prompt.total_tokens + len(closing)
    return replace(prompt, tokens=tokens, window=window, total_tokens=total, reasoning_opening="")
