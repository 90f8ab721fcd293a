"""From a history and a window to a prompt and the next window. Nothing here changes its arguments.

Only the messages in the window are rendered, so a turn costs the same however long the history is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from unspool.backends.base import Info
from unspool.chat.message import Message
from unspool.chat.prompt import segments
from unspool.chat.prompt.preface import Preface
from unspool.chat.prompt.renderer import PromptRenderer, RenderedPrompt
from unspool.chat.prompt.rounds import without_middle
from unspool.chat.prompt.shortening import Shortener, with_short_arguments
from unspool.chat.prompt.window import ChatWindow, find_trim
from unspool.engine.window import Cut, Trim, Window, slide
from unspool.errors import InputError
from unspool.frontend.request.inputs import with_bos
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt, ReplyLayout

Indexed = list[tuple[int, Message]]
"""Messages as the model gets them, each with the index in the history that it stands for."""

_ROOM_FOR_A_CALL = 1024  # tokens
_PLACEHOLDER_TURN = [Message("user", "a"), Message("assistant", "b")]


class EvictableUnit(NamedTuple):
    """A turn or a round of tool calls, by its indices in the history."""

    indices: set[int]
    num_tokens: int
    is_tail: bool
    """Whether it is only what follows the first lines of one result."""


@dataclass(frozen=True)
class PromptPlan:
    """A chat's prompt, with what it takes to tell its window after a reply."""

    prompt: Prompt
    window: ChatWindow
    """The window that the prompt was rendered from."""
    indices: list[int]
    """Those in the window before the reply."""
    units: list[EvictableUnit]
    """In the order in which they leave."""
    placeholder_lengths: list[int | None]
    """For each unit that is a leading turn, what the window's `placeholder_length` becomes when it leaves."""
    num_cut: int
    """Tokens that were cut out of the newest messages."""
    info: Info

    def window_after(self, final: Window, num_generated: int) -> ChatWindow:
        """The window after a reply, given the layout that the engine left."""
        return replace(
            self._without(final.dropped_turns),
            num_seen=self.indices[-1] + 1 if self.indices else 0,
            used_tokens=self.prompt.total_tokens + num_generated - final.dropped,
            trims=(),
            rewound=False,
            removed=final.removed,
        )

    def fitted_window(self) -> ChatWindow:
        """The window as a reply would move it before its first token."""
        return self.window if self.window.trims else self.window_after(self.slid(0)[0], 0)

    def staying(self, extra: int) -> set[int]:
        """The indices that would still be in the window after `extra` more tokens."""
        return set(self._without(self.slid(extra)[0].dropped_turns).indices)

    def window_with_room(self, extra: int, *, exact: bool) -> ChatWindow:
        """The window with those turns evicted that `extra` more tokens would push out."""
        slid, cuts = self.slid(extra, exact=exact)
        count = slid.dropped_turns
        if self.window.trims or not 0 < count < len(self.units) or None in self.placeholder_lengths[:count]:
            return self.window
        window, num_seen = self._without(count), max(self.window.num_seen, max(self.units[count - 1].indices) + 1)
        for start, end in cuts:
            window = window.trimmed((Trim(start, self.prompt.tokens[start:end], window.removed),))
        return replace(window, indices=[at for at in window.indices if at < num_seen], num_seen=num_seen)

    def following(self, earlier: "PromptPlan") -> "PromptPlan":
        """This plan, with the summary shifted out of the KV cache that an `earlier` plan of the same turn still had."""
        kept = {at: preface.summary for at, preface in self.window.prefaces.items()}
        if all(preface.summary in ("", kept.get(at)) for at, preface in earlier.window.prefaces.items()):
            return self
        window = self.window.trimmed(find_trim(earlier.prompt.tokens, self.prompt.tokens, self.window.removed))
        layout = replace(self.prompt.window, trims=window.trims, removed=window.removed)
        return replace(self, window=window, prompt=replace(self.prompt, window=layout))

    def slid(self, extra: int, *, exact: bool = False) -> tuple[Window, list[Cut]]:
        length = len(self.prompt.tokens) + extra
        return slide(self.prompt.window, length, self.info.context, shift=self.info.can_shift and not exact)

    def _without(self, count: int) -> ChatWindow:
        """The window once its first `count` units have left."""
        turns, prefaces = [unit for unit in self.units[:count] if not unit.is_tail], dict(self.window.prefaces)
        for (at,), num_tokens, _ in (unit for unit in self.units[:count] if unit.is_tail):
            prefaces[at] = replace(prefaces.get(at, Preface()), is_cut=True, num_omitted=num_tokens)
        gone, lengths = {index for turn in turns for index in turn.indices}, self.placeholder_lengths[:count]
        omitted = sum(preface.num_omitted for at, preface in prefaces.items() if at in gone)
        return replace(
            self.window,
            indices=[index for index in self.indices if index not in gone],
            dropped_tokens=self.window.dropped_tokens + omitted + sum(turn.num_tokens for turn in turns),
            placeholder_length=next(filter(None, reversed(lengths)), self.window.placeholder_length),
            prefaces={at: preface for at, preface in prefaces.items() if at not in gone},
        )


def plan_prompt(
    select: Callable[[Sequence[int], ChatWindow], Indexed],
    length: int,
    window: ChatWindow,
    options: Options,
    renderer: PromptRenderer,
    *,
    continuing: bool = False,
) -> PromptPlan:
    """The prompt for a history of `length` messages. `select` gives the messages for the indices in the window."""
    info, indices = renderer.info, window.visible(length)
    indexed = select(indices, window)
    for at, _ in takewhile(lambda pair: pair[1].role != "assistant", reversed(indexed)):
        if at in window.prefaces and window.prefaces[at].is_cut:  # undoing has made it the newest again
            window = window.with_preface(at, replace(window.prefaces[at], is_cut=False, num_omitted=0))
    indexed = [(at, _prefaced(one, window.prefaces[at]) if at in window.prefaces else one) for at, one in indexed]
    cut = {place for place, (at, _) in enumerate(indexed) if at in window.prefaces and window.prefaces[at].is_cut}
    prefill = "" if continuing else options.prefill

    def render(messages: Sequence[Message]) -> RenderedPrompt:
        own = render_window(messages, window.placeholder_length, renderer, options.cache_salt, continuing=continuing)
        own = own.without_tokens(own.tails[at] for at in cut & own.tails.keys()) if cut else own
        return _with_prefill(own, prefill, renderer) if prefill else own

    def divide(rendered: RenderedPrompt, messages: Sequence[Message]) -> segments.SegmentedPrompt:
        end = rendered.starts.get(len(messages) - 1, len(rendered.tokens)) if continuing else len(rendered.tokens)
        shift = info.can_shift and not options.exact
        return segments.divide(rendered, messages, options.keep, end, context=info.context, shift=shift)

    messages = [message for _, message in indexed]
    renderer.check_images(messages)
    rendered = render(messages)
    if window.rewound and (window.dropped_tokens or cut) and len(rendered.tokens) < info.context // 4:
        # Undoing has emptied the window, so bring older turns back.
        return plan_prompt(select, length, window.reset(), options, renderer, continuing=continuing)

    num_tokens = len(rendered.tokens)
    if options.overflow == "slide" and (opening := segments.long_opening(rendered, messages, info.context)):
        gone = {indexed[at][0] for at in opening} & {*indices}
        rest = [message for at, message in indexed if at not in gone]
        dropped = num_tokens - len(render_window(rest, 0, renderer, options.cache_salt, continuing=continuing).tokens)
        if gone:
            kept = [at for at in indices if at not in gone]
            window = replace(window, indices=kept, num_seen=length, dropped_tokens=window.dropped_tokens + dropped)
            return plan_prompt(select, length, window, options, renderer, continuing=continuing)
    split = divide(rendered, messages)
    if options.overflow == "slide":
        if (shorter := _with_short_calls(split, rendered, messages, info.context)) is not None:
            messages, rendered = shorter, render(shorter)
            split = divide(rendered, messages)
        shortener = Shortener(rendered, messages, renderer.tokenizer, info.context, renderer.tools is not None)
        split = shortener.fitted(split, None if options.max_tokens == -1 else options.max_tokens)
    num_cut = split.window.dropped + max(0, num_tokens - len(rendered.tokens))
    units = [
        EvictableUnit({indexed[at][0] for at in unit.messages}, unit.length, unit.kind == "tail")
        for unit in split.units
    ]
    outside = window.num_outside
    trims = window.trims if options.overflow == "slide" else ()
    prompt = Prompt(
        split.tokens,
        replace(split.window, dropped=outside + num_cut, trims=trims, removed=window.removed),
        total_tokens=num_tokens + outside,
        scope=window.scope,
        eog_ids=renderer.template.eog_ids,
        stop=tuple(f"{gap}{label}:" for label in renderer.template.labels for gap in ("\n", "\n\n")),
        layout=None if continuing else rendered.layout,
        media=rendered.media,
        prefill=prefill,
        num_healable=len(prefill_tokens(prefill, renderer)) if prefill else 0,
    )
    lengths = [min(2, len(unit.messages)) if unit.kind == "leading turn" else None for unit in split.units]
    plan = PromptPlan(prompt, window, indices, units, lengths, num_cut, info)
    if rendered.rounds and options.overflow == "slide" and not renderer.template.loop_format.leaves_cleanly:
        # What stays must be written and evaluated again, so the window moves before the reply, and in a large step.
        slid, _ = plan.slid(min(_ROOM_FOR_A_CALL, (info.context - prompt.window.pinned) // 8), exact=True)
        if slid.dropped_turns:
            moved = replace(plan.window_after(slid, 0), used_tokens=window.used_tokens)
            return plan_prompt(select, length, moved, options, renderer, continuing=continuing)
    return plan


def prefill_tokens(text: str, renderer: PromptRenderer) -> list[int]:
    """In a plain transcript, a space follows the speaker's label."""
    spaced = " " + text.lstrip() if renderer.template.labels and text else text
    return renderer.tokenizer.encode_text(spaced, after="\n")


def _prefaced(message: Message, preface: Preface) -> Message:
    content = preface.text + message.content
    return replace(message, content=without_middle(content) if preface.is_cut else content)


def _with_prefill(rendered: RenderedPrompt, text: str, renderer: PromptRenderer) -> RenderedPrompt:
    """It starts the answer, so a reasoning block that the template has opened is closed first."""
    layout = rendered.layout
    closing = layout.reasoning.after if layout.reasoning and layout.is_open else ""
    lead = closing + next(iter(layout.format.answer_openings), "\n\n" if closing else "")
    tokens = rendered.tokens + renderer.tokenizer.encode(lead, after="\n") + prefill_tokens(text, renderer)
    return replace(rendered, tokens=tokens, layout=ReplyLayout(layout.format))


def _with_short_calls(
    split: segments.SegmentedPrompt, rendered: RenderedPrompt, messages: list[Message], context: int
) -> list[Message] | None:
    """None unless the newest round's calls are themselves what leaves no room."""
    at = max(rendered.rounds, default=0)
    if split.task is None or not messages[at].calls or split.window.pinned < context * 7 // 8:
        return None
    if rendered.starts.get(at + 1, 0) - rendered.rounds[at] <= context // 3:
        return None
    return [*messages[:at], with_short_arguments(messages[at], context // 8), *messages[at + 1 :]]


def render_window(
    messages: Sequence[Message],
    placeholder_length: int,
    renderer: PromptRenderer,
    salt: str,
    *,
    continuing: bool = False,
) -> RenderedPrompt:
    """The messages as the KV cache holds them, in a window with this `ChatWindow.placeholder_length`."""
    first_user = next((at for at, message in enumerate(messages) if message.role == "user"), len(messages))
    placeholder = _PLACEHOLDER_TURN[:placeholder_length] if first_user < len(messages) else []
    padded = [*messages[:first_user], *placeholder, *messages[first_user:]]
    rendered = renderer.render(padded, continuing=continuing, salt=salt)
    rendered = rendered.without(range(first_user, first_user + len(placeholder)))
    if len(tokens := with_bos(rendered.tokens, renderer.tokenizer)) > len(rendered.tokens):
        rendered = rendered.after_bos(tokens)
    if not rendered.tokens:
        raise InputError("There is nothing to reply to. Send a message first.")
    return rendered
