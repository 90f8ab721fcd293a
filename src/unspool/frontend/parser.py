"""From a reply's raw text to events: its reasoning and its tool calls are set apart while it streams."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unspool.engine.jobs.branch import Choice
from unspool.errors import OptionError
from unspool.frontend.events import Event, ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart
from unspool.frontend.request import ReplyLayout, ToolChoice
from unspool.sampling.constraints.normalize import normalize
from unspool.sampling.logprobs import TokenReport
from unspool.text.parsers.reader import ReplyReader


class ReplyParser:
    def __init__(self, layout: ReplyLayout, tools: ToolChoice | None) -> None:
        def schema_of(name: str) -> Any:
            with suppress(KeyError, OptionError):
                return normalize(tools.schemas[name]).schema if tools else {}
            return {}

        opened = layout.reasoning if layout.is_open else None
        self._reader = ReplyReader(layout.format, opened, tools.format if tools else None, schema_of)
        self._text: list[str] = []

    def push(self, raw: str, logprobs: Sequence[TokenReport] = (), *, last: bool = False) -> list[Event]:
        new = self._reader.push(raw, last=last)
        self._text += new.text
        events: list[Event] = [ReasoningDelta(reasoning)] if (reasoning := "".join(new.reasoning)) else []
        if (text := "".join(new.text)) or logprobs:
            events.append(TextDelta(text, logprobs))
        for piece in new.calls:
            if piece.id and piece.name:
                events.append(ToolCallStart(piece.number, piece.id, piece.name))
            else:
                events.append(ToolCallArguments(piece.number, piece.arguments))
        return events

    def parsed(self, choice: Choice) -> Choice:
        """The choice whose whole text has been pushed, with its parts set apart."""
        reader = self._reader
        return replace(choice, text="".join(self._text), reasoning=reader.reasoning, tool_calls=reader.calls or None)
