"""Let a list of messages that continues a recent chat take over that chat's window, sampled ids and KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unspool.chat.message import Message
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow
from unspool.frontend.continuations import MIN_EVIDENCE, ContinuationIndex, Entry, Match

_PROBE = 2  # messages


class _Details(NamedTuple):
    messages: list[Message]
    """One for each unit of the entry's `recent`."""
    greeting: list[tuple[Any, ...]]
    """The messages in the window between the system prompt and the user's first."""
    dropped_tokens: int
    placeholder_length: int


def remember(index: ContinuationIndex, history: Sequence[Message], window: ChatWindow, salt: str) -> bool:
    """Index a chat that has just been replied to, unless its window is more than the end of its history."""
    first = _head_length(history)
    num_system, indices = _num_system(history), window.visible(len(history))
    greeting = [essence(history[at]) for at in indices if num_system <= at < first]
    visible = [at for at in indices if at >= first]
    if not visible or visible[0] + len(visible) != len(history) or window.prefaces:
        return False
    start = visible[0]
    while start > first and _size(history[start : visible[0]]) < MIN_EVIDENCE:
        start -= 1
    recent = list(history[start:])
    if is_plain := not any(message.pinned for message in recent):
        key, details = _key(history, salt), _Details(recent, greeting, window.dropped_tokens, window.placeholder_length)
        size = sum(len(message.content) + sum(len(image.data) for image in message.images) + 200 for message in recent)
        index.add(Entry(key, window.scope, "", start - first, _units(recent), visible[0] - start, 1, details, size))
    return is_plain


def recognise(
    index: ContinuationIndex, history: list[Message], renderer: PromptRenderer, salt: str
) -> tuple[list[Message], ChatWindow]:
    """The history with the ids that were sampled for its replies, and the window to go on from."""
    first = _head_length(history)
    if len(history) - first < 2 or any(message.pinned for message in history):
        return history, ChatWindow()
    for match in index.find(_key(history, salt), _units(history[first:]), probe=_PROBE):
        start = first + match.new_start
        shared, ours = history[start : start + match.length], match.entry.details.messages[match.old_start :]
        if any(essence(old) != essence(new) for old, new in zip(ours, shared, strict=False)):  # hashes collide
            continue
        same_greeting = match.entry.details.greeting == list(map(essence, history[_num_system(history) : first]))
        whole = match.is_whole and same_greeting
        proven = _size(shared) >= MIN_EVIDENCE or (whole and match.entry.num_hidden > 0)
        if proven or whole:
            # An altered reply gets its ids too: as many are used as spell the start of its text.
            history = history.copy()
            for at, old in zip(range(start, len(history)), ours[: match.length + 1], strict=False):
                history[at] = replace(history[at], tokens=old.tokens)
            if not same_greeting:
                return _trimmed_within_a_turn(match, history, first, renderer)
            return history, _window(match, history, first, renderer) if proven else ChatWindow()
    return history, ChatWindow()


def _window(match: Match, history: list[Message], first: int, renderer: PromptRenderer) -> ChatWindow:
    entry, num_seen = match.entry, first + match.num_skipped
    details: _Details = entry.details
    dropped = details.dropped_tokens if match.num_skipped else 0
    if 0 < match.num_skipped != entry.num_older + entry.num_hidden:  # the caller has trimmed part of what had left
        starts = renderer.render(history[: num_seen + 1]).starts
        dropped = starts.get(num_seen, 0) - starts.get(first, 0)
    evicted = details.messages[match.trimmed.start : match.trimmed.stop]
    return ChatWindow(
        match.scope, range(first), num_seen, dropped, placeholder_length=details.placeholder_length, evicted=evicted
    )


def _trimmed_within_a_turn(
    match: Match, history: list[Message], first: int, renderer: PromptRenderer
) -> tuple[list[Message], ChatWindow]:
    """A client that trims by count can leave a reply in front. The engine finds the stretch that it has cut."""
    details: _Details = match.entry.details
    num_system, num_seen = _num_system(history), first + match.num_skipped
    for at, old in zip(range(first - 1, num_system - 1, -1), details.messages[: match.old_start][::-1], strict=False):
        history[at] = replace(history[at], tokens=old.tokens)
    window = ChatWindow(match.scope, placeholder_length=details.placeholder_length, is_trimmed=True)
    if not match.num_skipped:
        return history, window
    kept = [*history[:num_system], history[num_seen]]
    dropped = len(renderer.render(history[: num_seen + 1]).tokens) - len(renderer.render(kept).tokens)
    return history, replace(window, indices=range(num_system), num_seen=num_seen, dropped_tokens=dropped)


def _num_system(history: Sequence[Message]) -> int:
    return next((at for at, message in enumerate(history) if message.role != "system"), len(history))


def _head_length(history: Sequence[Message]) -> int:
    """The messages before the user's first, which never leave: the system prompt, and perhaps a greeting."""
    return next((at for at, message in enumerate(history) if message.role == "user"), len(history))


def essence(message: Message) -> tuple[Any, ...]:
    """Clients strip what they send back, and seldom return the reasoning."""
    has_calls = bool(message.extra and "tool_calls" in message.extra)
    return message.role, message.content.strip(), message.images, has_calls


def _key(history: Sequence[Message], salt: str) -> tuple[str, str, int]:
    return "chat", salt, hash(tuple(map(essence, history[: _num_system(history)])))


def _units(messages: Sequence[Message]) -> str:
    return "".join([chr(hash(essence(message)) % 0x110000) for message in messages])


def _size(messages: Sequence[Message]) -> int:
    """Roughly, in tokens."""
    return sum(len(message.content[:1000].encode(errors="replace")) // 4 + 2 for message in messages)
