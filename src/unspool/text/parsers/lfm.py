"""LFM2, whose first templates list the tools and never write a call. Its calls are a Python list."""

from unspool.text.parsers.base import KINDS, Frame, Notation, ToolFormat
from unspool.text.parsers.patterns import KEY, NAME

_KEYWORDS = Notation(dict.fromkeys(KINDS, Frame(f"{KEY}=", "")), ", ", "python", "python")


def tool_format(source: str, derived: ToolFormat | None) -> ToolFormat | None:
    if derived is None and "List of tools: " in source:
        return ToolFormat((f"<|tool_call_start|>[{NAME}(",), (f"), {NAME}(",), (")]<|tool_call_end|>",), _KEYWORDS)
    return None
