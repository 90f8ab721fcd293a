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
from unspool.chat.prompt.renderer import PromptRenderer, RenderedPrompt
from unspool.chat.prompt.window import ChatWindow
from unspool.engine.window import SINKS, Window, slide
from unspool.errors import InputError
from unspool.frontend.inputs import with_bos
from unspool.frontend.options import Options
from unspool.frontend.request import Prompt

Indexed = list[tuple[int, Message]]
"""Messages as the model gets them, each with the index in the history that it stands for."""

_PLACEHOLDER_TURN = [Message("user", "a"), Message("assistant", "b")]
_EVICTED = -1  # the index of a message that is only in the KV cache


class EvictableTurn(NamedTuple):
    indices: set[int]
    num_tokens: int


@dataclass(frozen=True)
class PromptPlan:
    prompt: Prompt
    window: ChatWindow
    """The window that the prompt was rendered from."""
    messages: Indexed
    indices: list[int]
    """Those in the window before the reply."""
    turns: list[EvictableTurn]
    """Oldest first."""
    placeholder_lengths: list[int]
    """What the window's `placeholder_length` becomes when each of the leading turns leaves."""
    info: Info

    def window_after(self, final: Window, num_generated: int) -> ChatWindow:
        """The window after a reply, given the layout that the engine left."""
        left = [turn for turn in self.turns[: final.dropped_turns] if _EVICTED not in turn.indices]
        return replace(
            self._without(left),
            num_seen=self.indices[-1] + 1 if self.indices else 0,
            used_tokens=self.prompt.total_tokens + num_generated - final.dropped,
            placeholder_length=[self.window.placeholder_length, *self.placeholder_lengths[: final.dropped_turns]][-1],
            evicted=(),
            rewound=False,
            is_trimmed=False,
        )

    def fitted_window(self) -> ChatWindow:
        """The window as a reply would move it before its first token."""
        return self.window if self.window.evicted or self.window.is_trimmed else self.window_after(self._slid(0), 0)

    def staying(self, extra: int) -> set[int]:
        """The indices that would still be in the window after `extra` more tokens."""
        return set(self._without(self.turns[: self._slid(extra).dropped_turns]).indices)

    def window_with_room(self, extra: int, *, exact: bool) -> ChatWindow:
        """The window with those turns evicted that `extra` more tokens would push out."""
        leaving = self.turns[: self._slid(extra, exact=exact).dropped_turns]
        if self.window.evicted or not 0 < len(leaving) <= min(len(self.placeholder_lengths), len(self.turns) - 1):
            return self.window
        gone = {index for turn in leaving for index in turn.indices}
        window, num_seen = self._without(leaving), max(self.window.num_seen, max(gone) + 1)
        evicted = [message for index, message in self.messages if index in gone]
        return replace(window, indices=[i for i in window.indices if i < num_seen], num_seen=num_seen, evicted=evicted)

    def _slid(self, extra: int, *, exact: bool = False) -> Window:
        length = len(self.prompt.tokens) + extra
        return slide(self.prompt.window, length, self.info.context, shift=self.info.can_shift and not exact)[0]

    def _without(self, turns: Sequence[EvictableTurn]) -> ChatWindow:
        gone = {index for turn in turns for index in turn.indices}
        return replace(
            self.window,
            indices=[index for index in self.indices if index not in gone],
            dropped_tokens=self.window.dropped_tokens + sum(turn.num_tokens for turn in turns),
            recalled={at: text for at, text in self.window.recalled.items() if at not in gone},
        )


def plan_prompt(
    select: Callable[[Sequence[int]], Indexed],
    length: int,
    window: ChatWindow,
    options: Options,
    renderer: PromptRenderer,
    *,
    continuing: bool = False,
) -> PromptPlan:
    """The prompt for a history of `length` messages. `select` gives the messages for the indices in the window."""
    info, indices = renderer.info, window.visible(length)
    indexed = [
        (at, replace(message, content=window.recalled[at].text + message.content) if at in window.recalled else message)
        for at, message in select(indices)
    ]
    first = next((at for at, (_, message) in enumerate(indexed) if message.role == "user"), len(indexed))
    if options.overflow == "slide" and 0 <= options.keep <= SINKS:
        indexed[first:first] = [(_EVICTED, message) for message in window.evicted]
    messages = [message for _, message in indexed]
    rendered = _render(messages, first, window.placeholder_length, renderer, continuing=continuing)
    if window.rewound and window.dropped_tokens and len(rendered.tokens) < info.context // 4:
        # Undoing has emptied the window, so bring older turns back.
        return plan_prompt(select, length, window.reset(), options, renderer, continuing=continuing)

    split = segments.divide(rendered, messages, options.keep, continuing=continuing)
    turns = [EvictableTurn({indexed[at][0] for at in turn.messages}, turn.length) for turn in split.turns]
    stale = [turn.num_tokens for turn in turns if _EVICTED in turn.indices]
    split = replace(split, window=replace(split.window, dropped=window.dropped_tokens, stale=len(stale)))
    if options.overflow == "slide":
        split = segments.shorten_newest(split, rendered, messages, options, info.context, renderer.tokenizer)
    prompt = Prompt(
        split.tokens,
        split.window,
        total_tokens=len(rendered.tokens) + window.dropped_tokens - sum(stale),
        scope=window.scope,
        is_trimmed=window.is_trimmed,
        eog_ids=renderer.template.eog_ids,
        stop=tuple(f"{gap}{label}:" for label in renderer.template.labels for gap in ("\n", "\n\n")),
        reasoning_opening=None if continuing else rendered.reasoning_opening,
        media=rendered.media,
    )
    leading = takewhile(lambda pair: not pair[0].pinned, zip(split.window.segments[1:], split.turns, strict=False))
    return PromptPlan(prompt, window, indexed, indices, turns, [min(2, len(t.messages)) for _, t in leading], info)


def _render(
    messages: list[Message], first_user: int, placeholder_length: int, renderer: PromptRenderer, *, continuing: bool
) -> RenderedPrompt:
    placeholder = _PLACEHOLDER_TURN[:placeholder_length] if first_user < len(messages) else []
    rendered = renderer.render([*messages[:first_user], *placeholder, *messages[first_user:]], continuing=continuing)
    rendered = rendered.without(range(first_user, first_user + len(placeholder)))
    if len(tokens := with_bos(rendered.tokens, renderer.tokenizer)) > len(rendered.tokens):
        rendered = rendered.after_bos(tokens)
    if not rendered.tokens:
        raise InputError("There is nothing to reply to. Send a message first.")
    return rendered
