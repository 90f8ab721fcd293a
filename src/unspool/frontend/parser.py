"""From a reply's raw text to events: its reasoning and its tool calls are set apart while it streams."""

from collections.abc import Sequence
from dataclasses import replace

from unspool.engine.jobs.branch import Choice
from unspool.frontend.events import Event, ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart
from unspool.sampling.logprobs import TokenReport
from unspool.text.parsers.base import ToolCallParser, ToolFormat
from unspool.text.reasoning import ReasoningParser


class ReplyParser:
    def __init__(self, reasoning_opening: str, tool_format: ToolFormat | None) -> None:
        self._reasoning = ReasoningParser(reasoning_opening)
        self._calls = tool_format and ToolCallParser(tool_format)
        self._text: list[str] = []

    def push(self, raw: str, logprobs: Sequence[TokenReport] = (), *, last: bool = False) -> list[Event]:
        known = len(self._reasoning.reasoning or "")
        text = self._reasoning.push(raw)
        reasoning = (self._reasoning.reasoning or "")[known:]
        text += self._reasoning.finish() if last else ""
        text, pieces = self._calls.push(text, last=last) if self._calls else (text, [])
        self._text.append(text)

        events: list[Event] = [ReasoningDelta(reasoning)] if reasoning else []
        if text or logprobs:
            events.append(TextDelta(text, logprobs))
        for piece in pieces:
            if piece.id and piece.name:
                events.append(ToolCallStart(piece.number, piece.id, piece.name))
            else:
                events.append(ToolCallArguments(piece.number, piece.arguments))
        return events

    def parsed(self, choice: Choice) -> Choice:
        """The choice whose whole text has been pushed, with its parts set apart."""
        calls = self._calls.calls if self._calls else []
        return replace(choice, text="".join(self._text), reasoning=self._reasoning.reasoning, tool_calls=calls or None)
