"""The description of a tool call format, and the parser that reads calls out of a reply while it streams."""

import re
import secrets
import string
from dataclasses import dataclass
from typing import Any, NamedTuple

from unspool.text.phrases import partial_match


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opening`, `before_name`, its name, `before_arguments`, a JSON object, then `after_arguments`."""

    opening: str
    """What tells calls from text. If empty, a reply that starts like a call is one."""
    before_name: str
    before_arguments: str
    after_arguments: str
    between: str | None
    """What stands between two calls, in place of `opening`; None if a reply holds only one."""
    closing: str = ""


class CallPiece(NamedTuple):
    number: int
    """Which of the reply's calls."""
    arguments: str
    id: str | None = None
    """With the name, only in a call's first piece."""
    name: str | None = None


class ToolCallParser:
    """Relies on the grammar that shaped the reply: it finds the edges, and does not validate."""

    def __init__(self, form: ToolFormat) -> None:
        self.calls: list[dict[str, Any]] = []
        """In OpenAI's form. If the reply is cut short, so are the last one's arguments."""
        self._form = form
        self._opening = form.opening or form.before_name
        self._head = re.compile(rf"{re.escape(form.before_name)}([\w.-]+){re.escape(form.before_arguments)}")
        self._held = ""
        self._has_text = self._calling = False
        self._depth: int | None = None  # within arguments
        self._quoted = self._escaped = False

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallPiece]]:
        """Returns the new text before any call, and the new pieces of calls."""
        self._held += text
        shown = "" if self._calling else self._text(last)
        pieces = []
        while self._calling and self._held:
            if self._depth is not None:
                pieces.append(CallPiece(len(self.calls) - 1, self._arguments()))
                self.calls[-1]["function"]["arguments"] += pieces[-1].arguments
            elif head := self._head.search(self._held):
                id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))  # Mistral's templates want nine
                pieces.append(CallPiece(len(self.calls), "", id, head[1]))
                self.calls.append({"id": id, "type": "function", "function": {"name": head[1], "arguments": ""}})
                self._held, self._depth = self._held[head.end() :], 0
            else:
                break
        return shown, pieces

    def _text(self, last: bool) -> str:
        held = self._held
        start = held.index(self._opening) if self._opening in held else None
        if not self._form.opening and (self._has_text or not (start == 0 or partial_match(held, self._opening) == 0)):
            start, safe = None, len(held)
        else:
            safe = len(held) if last else len(held[: partial_match(held, self._opening)].rstrip())
        self._calling = start is not None
        shown = held[:safe] if start is None else held[:start].rstrip()
        self._held = held[safe:] if start is None else held[start + len(self._form.opening) :]
        self._has_text = self._has_text or bool(shown)
        return shown

    def _arguments(self) -> str:
        """Take what is held, as far as the end of the JSON object."""
        assert self._depth is not None
        end = len(self._held)
        for at, character in enumerate(self._held):
            if self._quoted:
                self._quoted = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            else:
                self._quoted = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                if not self._depth:
                    end, self._depth = at + 1, None
                    break
        taken, self._held = self._held[:end], self._held[end:]
        return taken
