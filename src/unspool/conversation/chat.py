"""A conversation with one assistant, of any length."""

import copy
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from unspool import options as request_options
from unspool.conversation import saved
from unspool.conversation.bookmarks import Bookmark, Bookmarks
from unspool.conversation.layout import Typesetter
from unspool.conversation.message import Message, checked_text
from unspool.conversation.queue import Commit, TurnQueue
from unspool.conversation.view import View
from unspool.engine.generation import Outcome
from unspool.errors import InputError
from unspool.files import StrPath
from unspool.options import Options
from unspool.reply import Reply
from unspool.runtime import Prompt, Runtime


class Chat:
    """Made by `Model.chat`. A reply enters the history when it ends; one that fails leaves the history as it was."""

    def __init__(
        self,
        runtime: Runtime,
        bookmarks: Bookmarks,
        history: list[Message],
        template_options: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        self._runtime = runtime
        self._bookmarks = bookmarks
        self._history = history
        self._template_options = dict(template_options)
        self._defaults = dict(defaults)
        self._queue = TurnQueue(runtime)
        self._view = View(runtime, Typesetter(runtime.template, runtime.tokenizer, self._template_options))
        if not runtime.options(defaults).reproducible:
            self._recognise()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the whole history, with the turns that left the window. Waits for a running reply."""
        with self._queue.settled():
            return [message.as_dict() for message in self._history]

    @property
    def visible(self) -> list[int]:
        """The indices of the messages that are in the window."""
        with self._queue.settled():
            return self._view.visible(len(self._history))

    @property
    def used(self) -> int:
        """Tokens in the window when the last reply ended."""
        return self._view.used

    def send(self, text: str, **options: Any) -> Reply:
        """Add the user's message, and start the reply."""
        message = Message("user", checked_text(text, "A message"))
        return self._turn(options, lambda: (len(self._history), [message]))

    def respond(self, **options: Any) -> Reply:
        """Reply to the history as it stands."""
        return self._turn(options, lambda: (len(self._history), []))

    def regenerate(self, **options: Any) -> Reply:
        """Replace the last reply with a new one."""
        return self._turn(options, lambda: (self._last(("user", "tool"), "regenerate") + 1, []))

    def continue_reply(self, **options: Any) -> Reply:
        """Let the last reply go on. The new text is added to it."""

        def last_reply() -> tuple[int, list[Message]]:
            if not self._history or self._history[-1].role != "assistant":
                raise InputError("There is no reply to continue. Send a message first.")
            return len(self._history), []

        return self._turn(options, last_reply, continuing=True)

    def undo(self) -> list[dict[str, Any]]:
        """Remove the user's last message and all after it, and return them."""
        with self._queue.settled():
            start = self._last(("user",), "undo")
            removed = [message.as_dict() for message in self._history[start:]]
            self._replace(start, [])
            return removed

    def edit(self, index: int, text: str) -> None:
        """Change the text of `messages[index]`. Later messages stay."""
        with self._queue.settled():
            index = self._index(index)
            old = self._history[index]
            self._change(index, replace(old, content=checked_text(text, "A message"), tokens=(), recalled=""))

    def pin(self, index: int, pinned: bool = True) -> None:
        """Keep the turn of `messages[index]` in the window for good, or let it go again."""
        with self._queue.settled():
            index = self._index(index)
            self._change(index, replace(self._history[index], pinned=pinned))

    def set(self, **options: Any) -> None:
        """Change the chat's default options. None takes one back."""
        gone = request_options.canonical(dict.fromkeys(options, True))
        kept = {name: value for name, value in self._defaults.items() if name not in gone}
        defaults = {**kept, **request_options.checked(options)}
        self._runtime.options(defaults)
        self._defaults = defaults

    def fork(self) -> "Chat":
        """An independent copy, which starts from the same cells."""
        with self._queue.settled():
            twin = copy.copy(self)
            twin._history, twin._view, twin._queue = self._history.copy(), self._view.fork(), TurnQueue(self._runtime)
            return twin

    def save(self, path: StrPath) -> None:
        """Write the history and the chat's settings, as versioned JSON."""
        with self._queue.settled():
            saved.write(path, saved.SavedChat(self._history, self._template_options, self._defaults))

    def _index(self, index: int) -> int:
        count = len(self._history)
        if not isinstance(index, int) or not -count <= index < count:
            raise InputError(f"There is no message {index!r}: the chat has {count}, numbered from 0.")
        return index % count

    def _last(self, roles: tuple[str, ...], action: str) -> int:
        for index in reversed(range(len(self._history))):
            if self._history[index].role in roles:
                return index
        raise InputError(f"There is nothing to {action}: no message has been sent yet.")

    def _replace(self, start: int, messages: Sequence[Message]) -> None:
        self._view.rewind(start)
        self._history[start:] = messages

    def _change(self, index: int, message: Message) -> None:
        self._history[index] = message
        if index not in self._view.visible(len(self._history)):
            self._view.reset()

    def _turn(self, given: Mapping[str, Any], tail: Any, *, continuing: bool = False) -> Reply:
        """`tail` gives how much of the history stays, and the messages that follow it."""
        options = self._runtime.options(self._defaults, request_options.checked(given))

        def begin(reply: Reply) -> tuple[Prompt, Options, Commit]:
            kept, added = tail()
            view = copy.copy(self._view)
            view.rewind(kept)

            def cast(indices: Sequence[int]) -> list[tuple[int, Message]]:
                return [(at, self._history[at] if at < kept else added[at - kept]) for at in indices]

            plan = view.plan(cast, kept + len(added), options, continuing=continuing)

            def commit(outcome: Outcome) -> None:
                choice = outcome.choices[0]
                answer = Message("assistant", choice.text, reasoning=choice.reasoning, tokens=array("i", choice.tokens))
                if continuing:
                    old = self._history[-1]
                    tokens = array("i", [*old.tokens, *choice.tokens])
                    answer = replace(old, content=old.content + choice.text, tokens=tokens)
                self._replace(kept - continuing, [*added, answer])
                view.commit(plan, outcome.window, len(choice.tokens))
                self._view = view
                self._leave_bookmark()

            return replace(plan.prompt, opening=None) if continuing else plan.prompt, options, commit

        return self._queue.add(self._runtime.new_reply(options), begin)

    def _system_count(self) -> int:
        return next((at for at, message in enumerate(self._history) if message.role != "system"), len(self._history))

    def _leave_bookmark(self) -> None:
        first, view = self._system_count(), self._view
        in_view = tuple(self._history[at] for at in view.visible(len(self._history))[first:])
        if not any(message.pinned or message.recalled for message in in_view):
            left_behind = len(self._history) - first - len(in_view)
            self._bookmarks.add(self._history[:first], Bookmark(view.owner, in_view, left_behind, view.dropped))

    def _recognise(self) -> None:
        """If this history continues a recent conversation, take over its window, its drawn ids and its cells."""
        history, first, view = self._history, self._system_count(), self._view
        end = next((at + 1 for at in reversed(range(len(history))) if history[at].role == "assistant"), first)
        if end == first or history[first].role != "user" or any(message.pinned for message in history):
            return
        bookmark = self._bookmarks.find(history[:first], history[first:end])
        if bookmark is None:
            return
        shared = min(len(bookmark.in_view), end - first)
        for at, ours in zip(range(end - shared, end), bookmark.in_view[-shared:], strict=True):
            history[at] = replace(history[at], tokens=ours.tokens)
        view.owner, view.ghosts = bookmark.owner, list(bookmark.in_view[:-shared])
        view.indices, view.seen = list(range(first)), end - shared
        if view.seen - first == bookmark.left_behind:
            view.dropped = bookmark.dropped
        elif view.seen > first:
            layout = view.typesetter.lay_out(history[: view.seen + 1])
            view.dropped = layout.starts.get(view.seen, 0) - layout.starts.get(first, 0)
