"""Draw a reply of the history again, token by token, with the prompt and the sampler that it had."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

from unspool.chat.context import Context
from unspool.chat.memory.excerpts import Attachments
from unspool.chat.message import Message
from unspool.chat.notes import PromptNotes
from unspool.chat.planning import TurnRequest
from unspool.chat.prompt.planner import prefill_tokens
from unspool.chat.prompt.preface import Preface
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.chat.transcript import Transcript
from unspool.chat.turn.replies import basis_of, has_name
from unspool.errors import InputError
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt
from unspool.sampling import Force, Sampler
from unspool.sampling.candidates import Floats, Ids
from unspool.sampling.presets import toml

_KEPT_IN_REPLAY = ("keep", "exact", "cache_salt", "contrast_scale", "contrast_alpha")


def plan_replay(
    context: Context, transcript: Transcript, turn: TurnRequest, options: Options, alternatives: int
) -> tuple[Prompt, Options]:
    """For the reply at `turn.kept`. It disturbs no cached state of the conversation."""
    message = transcript.branch[turn.kept]
    options = _replay_options(message, options, alternatives)
    prompt = next((prompt for tokens, prompt in context.recent_prompts if tokens is message.tokens), None)
    if prompt is None:
        attachments = _attachments_of(message, context.attachments_for(transcript, turn.kept))
        window = _window_of(transcript.branch, turn.kept)
        prompt = context.plan(transcript, turn, options, attachments=attachments, window=window).prompt
    tokens = _tokens_of(message, prompt, context.perspectives[turn.speaker].renderer)
    prompt = replace(prompt, stop=(), scope=context.windows[turn.speaker].scope.fork())
    return prompt, replace(options, max_tokens=len(tokens), transform=(StartWith(tokens),))


def holds(transcript: Transcript, index: int, has_tools: bool) -> bool:
    """Whether the reply at `index` can be drawn again as it was: its tokens are known, and its prompt is unchanged."""
    reply = transcript.branch[index]
    if not (reply.tokens and reply.notes and reply.notes.prompt):
        return False
    return reply.notes.basis == basis_of(transcript, index, reply.notes.prompt, has_tools)


def without_bases(transcript: Transcript) -> Transcript:
    """For when something outside the transcript has changed every prompt, as a room's cast does."""

    def unsure(one: Message) -> Message:
        return replace(one, notes=replace(one.notes, basis=0)) if one.notes and one.notes.basis else one

    return transcript.mapped(unsure)


@dataclass(frozen=True)
class StartWith:
    """A transform that writes a reply's first tokens."""

    tokens: Sequence[int]
    prompt_length: int = 0

    def for_reply(self, prompt_length: int, end_tokens: frozenset[int]) -> "StartWith":
        return replace(self, prompt_length=prompt_length)

    def __call__(self, input_ids: Ids, next_probs: Floats, next_token: int) -> int | Force:
        return Force(self.tokens) if len(input_ids) == self.prompt_length else next_token


def _tokens_of(message: Message, prompt: Prompt, renderer: PromptRenderer) -> list[int]:
    """Those that were sampled; or, if they are no longer known, its reasoning and its text, tokenized."""
    if message.tokens:
        return list(message.tokens)
    layout, tokenizer, lead = prompt.layout, renderer.tokenizer, list[int]()
    if layout and layout.reasoning and (message.reasoning or layout.is_open):
        lead += tokenizer.encode("" if layout.is_open else layout.reasoning.before, after="\n")
        lead += tokenizer.encode_text(message.reasoning or "", after="\n")
        lead += tokenizer.encode(layout.reasoning.after + next(iter(layout.format.answer_openings), "\n\n"), after="\n")
    return lead + prefill_tokens(message.content, renderer)


def _replay_options(message: Message, options: Options, alternatives: int) -> Options:
    """The sampler that it was drawn with, where that is known, and nothing that would end or rewrite it."""
    sampler = options.sampler
    with suppress(InputError):
        sampler = Sampler(*toml.rebuild(message.notes and message.notes.stages)).adding(*filterfalse(has_name, sampler))
    kept: dict[str, Any] = {name: getattr(options, name) for name in _KEPT_IN_REPLAY}
    return Options(sampler=sampler, logprobs=alternatives, draft=False, **kept)


def _window_of(history: Sequence[Message], index: int) -> ChatWindow | None:
    """The window that the reply at `index` began with, if its notes tell."""
    if (notes := _notes(history[index])) is None:
        return None
    indices = sorted({at for start, end in notes.spans for at in range(max(0, start), min(end, index))})
    prefaces, summary = {}, ""
    for at in sorted({*notes.prefaced} & {*indices}, reverse=True):
        if own := _notes(history[at + 1]):  # a preface is kept with the reply that it was made for
            summary = summary or own.summary
            prefaces[at] = Preface(own.summary * (own.summary == summary), own.quotes, excerpt=own.excerpt)
        if history[at].role == "tool" and prefaces.get(at, Preface()) == Preface():  # it had a preface, and no text
            prefaces[at] = Preface(is_cut=True)
    if index - 1 not in indices:
        return None
    return ChatWindow(indices=indices, num_seen=index, placeholder_length=notes.placeholder_length, prefaces=prefaces)


def _attachments_of(reply: Message, attachments: Attachments) -> Attachments:
    """Only those that stood whole in its prompt, if its notes tell."""
    if reply.notes is None:
        return attachments
    names = {source.file for source in reply.notes.sources if source.place == "whole"}
    whole = tuple(document for document in attachments.documents if document.name in names)
    return Attachments(whole, (1,) * len(whole))


def _notes(message: Message) -> PromptNotes | None:
    return message.notes.prompt if message.notes else None
