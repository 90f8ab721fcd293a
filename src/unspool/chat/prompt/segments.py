"""Divide a rendered prompt into the window's segments: the pinned ones, and the turns that may be evicted.

A turn runs from the start of a user's text to the start of the next one, so it ends with the markers that open
that next turn. Whichever turns leave, what stays is what the template would have written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.message import Message
from unspool.chat.prompt.renderer import RenderedPrompt
from unspool.engine.window import SINKS, Segment, Window, fit_message, require_room
from unspool.frontend.options import Options

_ELISION = "\n[...]\n"
_LEAST_OF_A_MESSAGE = 4  # tokens, with some of the reply


@dataclass(frozen=True)
class TurnSpan:
    messages: range
    length: int


@dataclass(frozen=True)
class SegmentedPrompt:
    tokens: list[int]
    window: Window
    turns: list[TurnSpan]
    """Those that may leave, oldest first."""


def divide(rendered: RenderedPrompt, messages: Sequence[Message], keep: int, *, continuing: bool) -> SegmentedPrompt:
    starts = rendered.starts
    users = sorted(index for index in starts if messages[index].role == "user")
    end = starts.get(len(messages) - 1, len(rendered.tokens)) if continuing else len(rendered.tokens)
    edges = [starts[index] for index in users]
    if not edges or edges != sorted(edges):
        return SegmentedPrompt(rendered.tokens, Window((Segment(end, pinned=True),)), [])
    # Some templates write the system prompt just before the newest message.
    edges[-1] = min([edges[-1], *(starts[i] for i in range(users[0]) if starts.get(i, 0) > edges[-2:][0])])
    segments, turns = [Segment(edges[0], pinned=True)], []
    for first, after, start, stop in zip(users, users[1:], edges, edges[1:], strict=False):
        pinned = keep < 0 or (keep > SINKS and start < keep) or any(m.pinned for m in messages[first:after])
        segments.append(Segment(stop - start, pinned))
        if not pinned:
            turns.append(TurnSpan(range(first, after), stop - start))
    return SegmentedPrompt(rendered.tokens, Window((*segments, Segment(end - edges[-1], pinned=True))), turns)


def shorten_newest(
    split: SegmentedPrompt,
    rendered: RenderedPrompt,
    messages: Sequence[Message],
    options: Options,
    context: int,
    tokenizer: Tokenizer,
) -> SegmentedPrompt:
    """If the newest turn leaves no room for a reply, cut the middle out of its longest messages."""
    window, tokens = split.window, split.tokens
    *earlier, newest = window.segments
    end = window.tail_start
    bodies = [
        _text_only(tokens, start, rendered.ends[index])
        for index, start in rendered.starts.items()
        if end - newest.length <= start < end and (messages[index].role != "system" or index > 0)
    ]
    length = sum(map(len, bodies))
    fixed = window.pinned - length
    require_room(_what_is_pinned(messages), fixed, context, 2 + min(length, _LEAST_OF_A_MESSAGE))
    asked = options.max_tokens if options.max_tokens != -1 else None
    allowed = fit_message(length, fixed, context, asked)
    if allowed == length:
        return split
    elision = tokenizer.encode(_ELISION, after="a")
    tokens, removed = tokens.copy(), 0
    for body, share in sorted(_shares(bodies, allowed), key=lambda pair: -pair[0].start):
        mark = elision if share >= 4 * len(elision) else []
        start, stop = body.start + (share - len(mark)) // 2, body.stop - (share - len(mark) + 1) // 2
        while start > body.start and _is_within_character(tokens[start], tokenizer):
            start -= 1
        while stop < body.stop and _is_within_character(tokens[stop], tokenizer):
            stop += 1
        tokens[start:stop] = mark
        removed += stop - start
    newest = Segment(newest.length - len(split.tokens) + len(tokens), pinned=True)
    return SegmentedPrompt(
        tokens, replace(window, segments=(*earlier, newest), dropped=window.dropped + removed), split.turns
    )


def _shares(bodies: list[range], allowed: int) -> list[tuple[range, int]]:
    """Short messages stay whole, and the long ones, which are returned, share the rest equally."""
    waiting = sorted(bodies, key=len)
    while len(waiting[0]) <= allowed // len(waiting):
        allowed -= len(waiting.pop(0))
    return [(body, allowed // len(waiting)) for body in waiting]


def _text_only(tokens: list[int], start: int, end: int) -> range:
    """A message's images come first, and are never cut. The tokens just after one close it."""
    last_image = next((at for at in range(end - 1, start - 1, -1) if tokens[at] < 0), None)
    return range(start if last_image is None else last_image + 3, end)


def _is_within_character(token: int, tokenizer: Tokenizer) -> bool:
    return b"\x80" <= tokenizer.piece(token)[:1] < b"\xc0"


def _what_is_pinned(messages: Sequence[Message]) -> str:
    pins = " and the pinned messages" if any(message.pinned for message in messages) else ""
    images = " and the newest images" if any(message.images for message in messages[-2:]) else ""
    return f"The system prompt, with the template's own text{pins}{images},"
