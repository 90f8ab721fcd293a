"""The terminal's loop for a chat or a room: read a line, and run its command or stream the reply."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from unspool._utils.concurrency import caller
from unspool._utils.images import Image
from unspool.api.model import Model
from unspool.chat.chat import Chat
from unspool.chat.room.room import Room
from unspool.chat.storage.store import Store
from unspool.cli import flags, replies, terminal, tools
from unspool.cli.repl import advice, lines, slash
from unspool.config.settings import OF_ONE_MODEL
from unspool.errors import UnspoolError
from unspool.frontend.reply.reply import Reply
from unspool.tools.loop import MAX_STEPS

_LONGEST_PREPARED = 4000  # characters
_SHOWN_ON_RESUME = 4  # messages


class Repl:
    """The terminal's prompt for one chat or room, and what its slash commands act on."""

    def __init__(
        self,
        model: Model,
        conversation: Chat | Room,
        store: Store | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` are those of `load`, for when the model is changed."""
        self.shows_speed, self.shows_markdown = False, True
        self.model = model
        self.conversation = conversation
        self.tools = tools.Tools()
        self.images: list[Image] = []
        """To go with the next message."""
        self.interactive = sys.stdin is not None and sys.stdin.isatty()
        self._store = store
        self._settings = {name: value for name, value in (settings or {}).items() if name not in OF_ONE_MODEL}
        self._dropped = 0
        self._prepared = ""

    def run(self, turns: int | None = None) -> int:
        """Until the input ends; or, in a room, for a number of turns."""
        if line := advice.first_run_line(self.model):
            terminal.note(line)
        if self.interactive or turns is not None:
            self._greet()
        if turns is not None:
            for _ in range(turns):
                if not self._say(""):
                    raise KeyboardInterrupt
            return 0
        failed = False
        reader = (lines.typed, self._meter, self._completions, self._typing) if self.interactive else (lines.piped,)
        for line in caller.call(*reader):
            try:
                if not self._handle(line):
                    break
            except UnspoolError as error:
                terminal.error(error)
                failed = True
        if self.interactive and self.conversation.id:
            command = "room" if isinstance(self.conversation, Room) else "chat"
            terminal.note(f"To go on: unspool {command} --resume {self.conversation.id}")
        return int(failed and not self.interactive)

    def switch_model(self, name: str) -> None:
        """The old one stays until the new one has the conversation, so that a fault loses nothing."""
        old = self.conversation
        options: dict[str, Any] = {"tools": self.tools.sources} if self.tools.sources else {}
        with ExitStack() as on_fault, tempfile.TemporaryDirectory() as folder:
            model = on_fault.enter_context(flags.open_model(name, self._settings))
            if self._store and old.id:
                old.checkpoint()
                self.conversation = model.resume(self._store, old.id, **options)
            else:
                old.save(path := Path(folder, "chat.json"))
                reopen = model.load_room if isinstance(old, Room) else model.load_chat
                self.conversation = reopen(path, store=self._store, **options)
            on_fault.pop_all()
        before = self.model.setup and self.model.setup.system
        if isinstance(chat := self.conversation, Chat) and chat.system in ("", before):  # the user's own stays
            chat.system = (model.setup and model.setup.system) or ""
        self.model.close()
        self.model, self._dropped = model, 0
        self.conversation.set()  # which stores the new model's name

    def show(self, pieces: Iterable[str], speaker: str | None = None) -> None:
        replies.stream(pieces, speaker, as_markdown=self.shows_markdown)

    def show_reply(self, reply: Reply) -> None:
        if pieces := replies.after_prefill(reply):
            self.show(pieces, reply.speaker)

    def with_tools(self, reply: Reply, show: Callable[[Reply], None]) -> Reply:
        """`show` a reply, and each that follows from its tool calls. Returns the last."""
        if not isinstance(chat := self.conversation, Chat) or not chat.tools:
            show(reply)
            return reply
        # A tool_choice that held for every step would never let the model answer.
        reply = chat.tool_loop(self.tools.approve, self.tools.show, tool_choice="auto").run(reply, show)
        if reply.ran_out_of_steps:
            terminal.note(f"[stopped after {MAX_STEPS} rounds of tool calls{'; /continue goes on' * self.interactive}]")
        return reply

    def stream(self, reply: Reply) -> bool:
        """Show a reply, and run its tools. Returns False if Ctrl-C stopped that."""
        try:
            return self.with_tools(reply, self._show_with_notes).finish_reason != "cancelled"
        except KeyboardInterrupt:
            if not self.interactive:
                raise
        finally:
            reply.cancel()
        reply.wait()
        terminal.note("[stopped]")
        return False

    def _show_with_notes(self, reply: Reply) -> None:
        self.show_reply(reply)
        notes = []
        if reply.finish_reason == "length" and self.interactive and isinstance(self.conversation, Chat):
            notes.append("cut short; /continue goes on")
        if reply.recalled:
            notes.append("recalled message " + ", ".join(map(str, reply.recalled)))
        replies.note_sources(reply)
        if (dropped := reply.usage.dropped_tokens) > self._dropped:
            notes.append(f"{dropped} tokens are outside the window; the history keeps them")
        self._dropped = dropped
        if self.shows_speed:
            notes.append(replies.speed(reply))
        if notes:
            terminal.note(f"[{'; '.join(notes)}]")

    def _handle(self, line: str) -> bool:
        if (command := slash.parse(line)) is not None:
            return slash.run(self, *command)
        if line.strip() or isinstance(self.conversation, Room):
            self._say(line[1:] if line.startswith("//") else line)
        return True

    def _say(self, text: str) -> bool:
        conversation = self.conversation
        if isinstance(conversation, Chat):
            images, self.images = self.images, []
            return self.stream(conversation.send(text, images=images))
        if text.strip():
            conversation.say(conversation.user, text)
        return self.stream(conversation.next())

    def _greet(self) -> None:
        if self.interactive:
            hint = " Enter alone lets them talk on." if isinstance(self.conversation, Room) else ""
            terminal.note(f"{self.model.name}. Kernels: {self.model.info.kernels}.")
            terminal.note(f"/help lists commands, Ctrl-C stops a reply, Ctrl-D leaves.{hint}")
            if self.tools.sources and isinstance(self.conversation, Chat):
                terminal.note(f"Tools: {terminal.shorten(', '.join(self.conversation.tools))}. /tools lists them.")
        for message in self.conversation.messages[-_SHOWN_ON_RESUME:]:
            if message["role"] != "system" and message["content"]:
                terminal.note(f"{message.get('name', message['role'])}: {terminal.shorten(message['content'], 300)}")

    def _meter(self) -> str:
        used, context = self.conversation.used, self.model.context
        filled = round(20 * used / context)
        outside = f", {self._dropped} outside" if self._dropped else ""
        return f" context [{'#' * filled}{'.' * (20 - filled)}] {used} of {context} tokens{outside}"

    def _typing(self, line: str) -> None:
        """Only whole words, since the tokens of the last one still change."""
        words = "" if line.startswith("/") or self.images else re.sub(r"\s*[A-Za-z]*$", "", line[:_LONGEST_PREPARED])
        if words != self._prepared or not line:
            self._prepared = words
            self.conversation.prepare(words)

    def _completions(self, line: str) -> list[str]:
        return slash.completions(self, line)
