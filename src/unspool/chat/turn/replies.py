"""From a planned turn to its request, and from its reply to a message."""

import json
import time
from array import array
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.message import Message
from unspool.chat.notes import PromptNotes, ReplyNotes, SourceSpan, checksum
from unspool.chat.planning import TurnPlan
from unspool.chat.prompt.planner import prefill_tokens
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.transcript import Transcript
from unspool.chat.turn.queue import TurnQueue
from unspool.engine.jobs.generation import GenerationResult
from unspool.errors import InputError
from unspool.frontend.reply.events import ReasoningDelta
from unspool.frontend.reply.reply import Reply, Source
from unspool.frontend.request.request import Prompt, Request
from unspool.sampling import Sampler
from unspool.sampling.presets import toml
from unspool.sampling.stage import STAGES, Stage


def request_for(planned: TurnPlan, prompt: Prompt, reply: Reply, queue: TurnQueue) -> Request:
    """It also tells the reply who speaks, and what was recalled and read for it."""
    options = planned.options
    reply.speaker, reply.recalled = planned.turn.speaker or None, list(planned.preface.indices)
    reply.sources = _sources_of(planned)
    reply.seed = options.seed if options.seed >= 0 else reply.seed
    # Whichever thread reads the reply first runs these two.
    judges: dict[str, Any] = {name: getattr(options, name) for name in ("scorer", "vote")}
    judges = {name: queue.calling_back()(one) for name, one in judges.items() if callable(one)}
    prompt = replace(prompt, negative=planned.negative.prompt if planned.negative else None)
    return Request(prompt, replace(options, **judges) if judges else options, reply.seed)


def _sources_of(planned: TurnPlan) -> list[Source]:
    whole = [Source(document.name, "whole", document.text, 0) for document in planned.attachments.whole]
    return [*whole, *planned.preface.sources]


def message_of(planned: TurnPlan, result: GenerationResult, renderer: PromptRenderer, model: str) -> Message:
    turn, choice, notes = planned.turn, result.choices[0], _notes(planned, result, renderer, model)
    if turn.continuing and (old := planned.old_reply):
        if old.notes:
            total = old.notes.num_tokens + notes.num_tokens
            drawn_on = {name: getattr(old.notes, name) for name in ("recalled", "sources", "checksums")}
            notes = replace(notes, num_tokens=total, **drawn_on)
        basis = old.notes.basis if old.notes and old.notes.model == model else 0
        notes = replace(notes, prompt=old.notes.prompt if old.notes else None, basis=basis)
        tokens = array("i", [*old.tokens, *choice.tokens] if old.tokens or not old.content else [])
        return replace(old, content=old.content + choice.text, tokens=tokens, notes=notes)
    extra = {key: value for key, value in (("name", turn.speaker), ("tool_calls", choice.tool_calls)) if value}
    start = prefill_tokens(planned.prompt.prompt.prefill, renderer)
    return Message(
        "assistant",
        choice.text,
        reasoning=choice.reasoning,
        extra=extra or None,
        tokens=array("i", start[: len(start) - result.ends[0].num_replaced] + choice.tokens),
        created=time.time(),
        notes=notes,
    )


def message_so_far(planned: TurnPlan, reply: Reply, tokenizer: Tokenizer, model: str) -> Message | None:
    """A running reply, as it would stand in the history if it were cancelled now. None if it has not begun."""
    text, reasoning = reply.output.text_so_far(), reply.output.text_so_far(ReasoningDelta)
    if not text and not reasoning:
        return None
    turn, size = planned.turn, len(tokenizer.encode_text(reasoning + text))
    notes = ReplyNotes(size, 0.0, "cancelled", planned.preface.indices, (), None, model=model)
    notes = _with_sources(notes, planned)
    if turn.continuing and (old := planned.old_reply):
        notes = (
            replace(old.notes, num_tokens=old.notes.num_tokens + size, finish_reason="cancelled")
            if old.notes
            else notes
        )
        return replace(old, content=old.content + text, tokens=(), notes=notes)
    extra = {"name": turn.speaker} if turn.speaker else None
    return Message("assistant", text, reasoning=reasoning or None, extra=extra, created=time.time(), notes=notes)


def vocabulary_of(tokenizer: Tokenizer) -> int:
    """The same for one vocabulary in any process."""
    return checksum(repr([tokenizer.size, *map(tokenizer.piece, range(0, tokenizer.size, 1 + tokenizer.size // 16))]))


def with_usable_tokens(transcript: Transcript, tokenizer: Tokenizer) -> Transcript:
    """For one that was saved, perhaps with another model: without ids that are not this vocabulary's."""
    if not any(message.tokens for message in chain(transcript.branch, transcript.others)):
        return transcript
    vocabulary = vocabulary_of(tokenizer)

    def usable(message: Message) -> Message:
        tokens, is_ours = message.tokens, message.notes and message.notes.vocabulary == vocabulary
        if not tokens or (is_ours and min(tokens) >= 0 and max(tokens) < tokenizer.size):
            return message
        return replace(message, tokens=())

    return transcript.mapped(usable)


def _notes(planned: TurnPlan, result: GenerationResult, renderer: PromptRenderer, model: str) -> ReplyNotes:
    choice, stages, tokenizer = result.choices[0], None, renderer.tokenizer
    with suppress(InputError, TypeError):
        stages = json.loads(json.dumps(toml.describe(Sampler(*filter(has_name, planned.options.sampler)))))
    figures, prompt = (len(choice.tokens), round(result.decode_rate, 1), choice.finish_reason), _prompt_notes(planned)
    basis = basis_of(planned.transcript, planned.turn.length, prompt, renderer.tools is not None)
    notes = ReplyNotes(
        *figures, planned.preface.indices, (), stages, (), vocabulary_of(tokenizer), prompt, model, basis
    )
    return _with_sources(notes, planned)


def _with_sources(notes: ReplyNotes, planned: TurnPlan) -> ReplyNotes:
    sources = _sources_of(planned)
    spans = tuple(SourceSpan(one.file, one.place, one.start, one.start + len(one.body)) for one in sources)
    return replace(notes, sources=spans, checksums=tuple(checksum(one.body) for one in sources))


def basis_of(transcript: Transcript, index: int, prompt: PromptNotes, has_tools: bool) -> int:
    """A checksum of what a transcript gives the prompt of its reply at `index`."""
    said = [one.content for start, end in prompt.spans for one in transcript.branch[start : min(end, index)]]
    read = [(one.name, len(one.text)) for one in transcript.documents(index)]
    added = prompt.summary, prompt.quotes, prompt.excerpt, has_tools
    return checksum(repr([transcript.system and transcript.system.content, said, read, added]))


def has_name(stage: Stage) -> bool:
    """Whether a file can hold it. The others, such as functions, are taken from the conversation as it is now."""
    return type(stage).__name__ in STAGES


def _prompt_notes(planned: TurnPlan) -> PromptNotes:
    """Which messages and quotations its prompt held, so that the prompt can be made again."""
    plan, preface, window = planned.prompt, planned.preface, planned.prompt.fitted_window()
    staying = sorted(at for at in plan.staying(0) if at >= 0)
    runs = [[at for _, at in run] for _, run in groupby(enumerate(staying), lambda pair: pair[1] - pair[0])]
    return PromptNotes(
        tuple((run[0], run[-1] + 1) for run in runs),
        tuple(at for at in staying if at in window.prefaces),
        window.placeholder_length,
        preface.summary,
        preface.quotes,
        preface.excerpt,
    )
