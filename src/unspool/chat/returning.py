"""Chats as sessions: a list of messages that continues a recent chat takes over that chat's window and KV cache.

Until its window has had to move, it gets nothing that could make its answer differ from a fresh model's: no shifted
cells, and not the ids that were sampled for its replies, which may spell their text in another way.
"""

from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from unspool._utils.tokens import common_prefix
from unspool.chat.memory.memory import Memory, RecallBudget
from unspool.chat.memory.summary import Summarizer
from unspool.chat.message import Message
from unspool.chat.prompt.planner import render_window
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.chat.prompt.window import ChatWindow, find_trim
from unspool.engine.window import Trim
from unspool.frontend.request.options import Options
from unspool.frontend.sessions.alignment import Match, Session, align
from unspool.frontend.sessions.index import MIN_EVIDENCE, History, Lookup, Resume, SessionIndex, is_forced_trim

_PROBE = 2  # messages
_MARKERS = 4  # tokens that a template puts around a message, roughly
_TRIED_REPLIES = 3  # a client may add a few messages of its own after ours

Sampled = Mapping[int, Sequence[int]]
"""By message, the ids that the KV cache holds for it."""


class State(NamedTuple):
    """All that a chat has worked out from its messages."""

    window: ChatWindow
    memory: Memory
    summarizer: Summarizer | None


class _Whole(NamedTuple):
    """What a session keeps for a caller who sends all of its messages."""

    state: State
    sampled: Sampled
    length: int
    """The messages before the reply."""
    ending: list[int]
    """The hashes of the last messages, which its key does not cover, with the reply's."""
    num_calling_tokens: int
    """The length of the whole prompt, if the reply calls tools; else 0."""


class _Recent(NamedTuple):
    """What a session keeps for a caller who may have trimmed its oldest messages."""

    messages: list[Message]
    """One for each unit of its `recent`."""
    greeting: list[Message]
    """The messages in the window between the system prompt and the user's first."""
    window: ChatWindow
    max_tokens: int | None


def message_hash(message: Message) -> int:
    calls = ["".join(f"{call['function']['name']}{call['function']['arguments']}".split()) for call in message.calls]
    return hash((_essence(message), message.speaker, message.pinned, *calls))


def remember(
    index: SessionIndex,
    history: Sequence[Message],
    hashes: "array[int]",
    own: State,
    recall: RecallBudget,
    options: Options,
) -> None:
    """Index a chat that has just been replied to."""
    window, memory, summarizer = own
    if recent := _recent_session(history, hashes, window, options, _head_length(history)):
        index.add(_recent_key(history[: _num_system(history)], options), recent)
    first = 0 if window.num_outside else _first_round(history[:-1])
    if first > _num_system(history) and (in_loop := _recent_session(history, hashes, window, options, first)):
        index.add(_recent_key(history[:first], options), in_loop)
    if not recent or recall or summarizer:
        sampled = {at: history[at].tokens for at in window.visible(len(history)) if history[at].tokens}
        length, reply = len(history) - 1, history[-1]
        keyed = _through_newest_call(history, length) if window.has_moved else length
        num_tokens = window.num_outside + window.used_tokens - len(reply.tokens) if reply.calls else 0
        whole = _Whole(own._replace(memory=memory.fork()), sampled, length, hashes[keyed:].tolist(), num_tokens)
        size = memory.retriever.index.num_bytes // 2 + 16 * len(memory.messages) + 8 * window.used_tokens
        key = _whole_key(_kind(own, recall, options), hashes, keyed)
        index.add(key, Session(window.scope, window.has_moved, whole, size))


def recognise(
    index: SessionIndex,
    history: Sequence[Message],
    hashes: "array[int]",
    own: State,
    recall: RecallBudget,
    renderer: PromptRenderer,
    options: Options,
) -> tuple[Sampled, State]:
    """What a new chat goes on from: a recent one's state, or else its `own`."""
    whole = _WholeHistory(history, hashes, _kind(own, recall, options), renderer, options.cache_salt)
    if taken := index.resume(whole):
        return whole.taken_over(taken, own)
    if (first := _first_round(history)) > _num_system(history):
        loop = _LoopHistory(history, hashes, _recent_key(history[:first], options), renderer, options.cache_salt)
        if (resume := index.resume(loop)) and resume.takes_window:
            return loop.sampled(resume.match), own._replace(window=loop.window(resume))
    key = _recent_key(history[: _num_system(history)], options)
    recent = _RecentHistory(history, hashes, key, renderer, options.cache_salt)
    if (resume := index.resume(recent)) is None:
        return {}, own
    if not resume.takes_window:
        return {}, own._replace(window=ChatWindow(resume.scope))
    return recent.sampled(resume.match), own._replace(window=recent.window(resume))


class _Messages(History[Any]):
    """A chat's messages, with their hashes, and a key that its sessions have."""

    def __init__(
        self, history: Sequence[Message], hashes: "array[int]", key: Hashable, renderer: PromptRenderer, salt: str
    ) -> None:
        self._history, self._hashes, self._key, self._renderer = history, hashes, key, renderer
        self._salt = salt
        self._num_system, self._first = _num_system(history), self._head_length(history)

    @staticmethod
    def _head_length(history: Sequence[Message]) -> int:
        return _head_length(history)

    def _fits(self, window: ChatWindow) -> bool:
        context = self._renderer.info.context
        return window.num_outside < context and len(self._tokens(self._history)) < context

    def _tokens(self, messages: Sequence[Message], placeholder_length: int = 0) -> list[int]:
        return render_window(messages, placeholder_length, self._renderer, self._salt).tokens


class _WholeHistory(_Messages):
    """All of a session's messages. Only they are evidence for a window with gaps or quotations, or for a summary."""

    def matches(self, lookup: Lookup) -> list[Match[_Whole]]:
        history = self._history
        replies = (at for at in reversed(range(len(history))) if history[at].role == "assistant")
        lengths = [length for at in islice(replies, _TRIED_REPLIES) for length in (at + 1, at)]
        for length in dict.fromkeys([len(history), *lengths] if len(history) > 1 else ()):
            for session in lookup(_whole_key(self._key, self._hashes, length)):
                summarizer = session.details.state.summarizer
                return [] if summarizer is not None and summarizer.is_altered else [Match(session)]
        return []

    def fits_after_all(self, match: Match[_Whole]) -> bool:
        old = match.session.details
        has_grown = old.num_calling_tokens >= self._renderer.info.context and self._num_shared(old) > old.length
        return not has_grown and self._fits(old.state.window)

    def _num_shared(self, old: _Whole) -> int:
        """The messages that it has in common with a session that it matches, perhaps with the reply."""
        keyed = old.length + 1 - len(old.ending)
        return keyed + common_prefix(old.ending, self._hashes[keyed : old.length + 1].tolist())

    def taken_over(self, resume: Resume[_Whole], own: State) -> tuple[Sampled, State]:
        old = resume.match.session.details
        (window, memory, summarizer), num_shared = old.state, self._num_shared(old)
        length = min(num_shared, old.length)
        if length < old.length:  # the newest round has changed, and stays in the window like the rest
            window = window.rewind(length) if resume.takes_window else ChatWindow(window.scope)
        memory, summarizer = memory.fork(), summarizer and summarizer.fork()
        memory.messages.truncate(length)
        memory.retriever.stored = None
        if summarizer is not None:
            summarizer.truncate(length)
            summarizer.is_altered = False
        if num_shared <= old.length and not window.num_outside:
            window = window.fork()  # a short history with another reply may be a stranger's, so it overwrites nothing
        memory = memory if own.memory.retriever.embedder.is_same(memory.retriever.embedder) else own.memory
        known = {at: ids for at, ids in old.sampled.items() if resume.takes_window and at < len(self._history)}
        return known, State(window, memory, summarizer)


class _RecentHistory(_Messages):
    """Messages that end as a session's do. Each after the head is a unit."""

    def matches(self, lookup: Lookup) -> Iterator[Match[_Recent]]:
        history, first = self._history, self._first
        if len(history) - first < 2 or any(message.pinned for message in history):
            return
        for match in align(lookup(self._key), _units(self._hashes[first:]), probe=_PROBE):
            start = first + match.new_start
            shared, ours = history[start : start + match.length], match.session.details.messages[match.old_start :]
            if any(_essence(old) != _essence(new) for old, new in zip(ours, shared, strict=False)):  # hashes collide
                continue
            is_whole = match.is_whole and self._has_greeting(match)
            if _size(shared) >= MIN_EVIDENCE or (is_whole and match.session.num_hidden):
                yield match

    def fits_after_all(self, match: Match[_Recent]) -> bool:
        return match.num_skipped > 0 and self._fits(match.session.details.window)

    def lacks_text(self, match: Match[_Recent]) -> bool:
        return match.num_omitted > 0 or not self._has_greeting(match)

    def had_to_trim(self, match: Match[_Recent]) -> bool:
        old, history, start = match.session.details, self._history, self._first + match.new_start
        if len(history) - start < len(old.messages) - match.old_start:
            return False
        if match.num_skipped:  # it still has more than the window
            return True
        added = self._count(history[start + match.length :])
        used = old.window.used_tokens + added - self._count(old.messages[match.old_start + match.length :])
        cut = self._count([*old.greeting, *old.messages[match.trimmed]])
        kept = used - cut + self._count(history[self._num_system : self._first])
        return is_forced_trim(used + old.window.dropped_tokens, kept, self._renderer.info.context, old.max_tokens)

    def trims(self, match: Match[_Recent]) -> tuple[Trim, ...]:
        """The difference between the two prompts, as far as the first message that both have."""
        old, head = match.session.details, range(self._head_in_window(match))
        if self._has_greeting(match) and not old.messages[match.trimmed]:
            return ()
        sampled, seen = self.sampled(match), self._first + match.num_skipped
        kept = [replace(self._history[at], tokens=sampled.get(at, ())) for at in head]
        cached = kept if self._has_greeting(match) else [*kept[: self._num_system], *old.greeting]
        shared = self._history[seen : seen + 1]
        before = [*cached, *old.messages[match.trimmed], *shared]
        return find_trim(
            self._tokens(before, old.window.placeholder_length),
            self._tokens([*kept, *shared], self._placeholder_length(match)),
            old.window.removed,
        )

    def sampled(self, match: Match[_Recent]) -> Sampled:
        """An altered reply gets its ids too: as many are used as spell the start of its text."""
        ours, start = match.session.details.messages, self._first + match.new_start
        places = range(start, min(len(self._history), start + match.length + 1))
        pairs = list(zip(places, ours[match.old_start :], strict=False))
        if not self._has_greeting(match):  # a client that trims by count can leave a reply in front
            pairs += zip(reversed(range(self._num_system, self._first)), ours[: match.old_start][::-1], strict=False)
        return {at: old.tokens for at, old in pairs if old.tokens}

    def window(self, resume: Resume[_Recent]) -> ChatWindow:
        match, history, session = resume.match, self._history, resume.match.session
        head, num_seen = self._head_in_window(match), self._first + match.num_skipped
        dropped = session.details.window.dropped_tokens if match.num_skipped else 0
        is_all_that_left = match.num_skipped == len(session.older) + session.num_hidden and self._has_greeting(match)
        if match.num_skipped and not is_all_that_left:
            whole, kept = history[: num_seen + 1], [*history[:head], *history[num_seen : num_seen + 1]]
            dropped = len(self._tokens(whole)) - len(self._tokens(kept))
        window = ChatWindow(resume.scope, range(head), num_seen, dropped, removed=session.details.window.removed)
        return replace(window, placeholder_length=self._placeholder_length(match)).trimmed(resume.trims)

    def _has_greeting(self, match: Match[_Recent]) -> bool:
        """Whether it has the session's own messages before the user's first."""
        ours, theirs = match.session.details.greeting, self._history[self._num_system : self._first]
        return list(map(_essence, ours)) == list(map(_essence, theirs))

    def _head_in_window(self, match: Match[_Recent]) -> int:
        """A reply that trimming has left in front stays out, if the messages after it do."""
        return self._num_system if match.num_skipped and not self._has_greeting(match) else self._first

    def _placeholder_length(self, match: Match[_Recent]) -> int:
        old = match.session.details
        if not (gone := old.messages[match.trimmed]) or not self._has_greeting(match):
            return old.window.placeholder_length
        return 1 if gone[-1].role == "user" else 2

    def _count(self, messages: Sequence[Message]) -> int:
        texts = (one.content + "".join(str(call["function"]["arguments"]) for call in one.calls) for one in messages)
        return sum(len(self._renderer.tokenizer.encode_text(text)) + _MARKERS for text in texts)


class _LoopHistory(_RecentHistory):
    """An agent's, which keeps its task and may have trimmed its oldest rounds. All before the rounds is its head."""

    @staticmethod
    def _head_length(history: Sequence[Message]) -> int:
        return _first_round(history)

    def _placeholder_length(self, match: Match[_Recent]) -> int:
        return match.session.details.window.placeholder_length


def _recent_session(
    history: Sequence[Message], hashes: "array[int]", window: ChatWindow, options: Options, first: int
) -> Session[_Recent] | None:
    """None if the window is more than the `first` messages and the end of the history."""
    num_system, indices = _num_system(history), window.visible(len(history))
    visible = [at for at in indices if at >= first]
    if not visible or visible[0] + len(visible) != len(history) or window.prefaces:
        return None
    start = visible[0]
    while start > first and _size(history[start : visible[0]]) < MIN_EVIDENCE:
        start -= 1
    messages, greeting = list(history[start:]), [history[at] for at in indices if num_system <= at < first]
    if any(message.pinned for message in messages):
        return None
    size = sum(len(message.content) + sum(len(image.data) for image in message.images) + 200 for message in messages)
    details = _Recent(messages, greeting, window, options.max_tokens)
    older, recent = _units(hashes[first:start]), _units(hashes[start:])
    return Session(window.scope, window.has_moved, details, size, "", older, recent, visible[0] - start, reply_length=1)


def _through_newest_call(history: Sequence[Message], length: int) -> int:
    """The messages that an agent is sure to send again. It may take back a reminder that follows its newest call."""
    at = next((at for at in reversed(range(length)) if history[at].role == "assistant"), None)
    return at + 1 if at is not None and history[at].calls else length


def _num_system(history: Sequence[Message]) -> int:
    return next((at for at, message in enumerate(history) if message.role != "system"), len(history))


def _head_length(history: Sequence[Message]) -> int:
    """The messages before the user's first, which never leave: the system prompt, and perhaps a greeting."""
    return next((at for at, message in enumerate(history) if message.role == "user"), len(history))


def _first_round(history: Sequence[Message]) -> int:
    """Where the calls start that the assistant has yet to follow with an answer. 0 if there are none."""
    replies = (at for at in reversed(range(len(history))) if history[at].role == "assistant")
    return min(takewhile(lambda at: history[at].calls, replies), default=0)


def _essence(message: Message) -> tuple[Any, ...]:
    """Clients strip what they send back, and seldom return the reasoning."""
    has_calls = bool(message.extra and "tool_calls" in message.extra)
    return message.role, message.content.strip(), message.images, has_calls


def _kind(own: State, recall: RecallBudget, options: Options) -> Hashable:
    return options.cache_salt, recall, own.summarizer is not None


def _whole_key(kind: Hashable, hashes: "array[int]", length: int) -> Hashable:
    return "whole", kind, length, hash(hashes[:length].tobytes())


def _recent_key(head: Sequence[Message], options: Options) -> Hashable:
    return "chat", options.cache_salt, hash(tuple(map(_essence, head)))


def _units(hashes: "array[int]") -> str:
    """One character for each, from above the surrogates."""
    return str((np.array(hashes) % 0x100000 + 0x10000).astype("<u4").tobytes(), "utf-32-le")


def _size(messages: Sequence[Message]) -> int:
    """Roughly, in tokens."""
    return sum(len(message.content[:1000].encode(errors="replace")) // 4 + 2 for message in messages)
