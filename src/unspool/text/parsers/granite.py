"""Granite 3, whose template asks for a JSON list after <|tool_call|> and never writes one."""

from unspool.text.parsers.base import ToolFormat, json_notation
from unspool.text.parsers.patterns import NAME

_HEAD = f'{{"name": "{NAME}", "arguments": '


def tool_format(source: str, derived: ToolFormat | None) -> ToolFormat | None:
    if derived is None and "<|tool_call|>" in source:
        return ToolFormat((f"<|tool_call|>[{_HEAD}",), (f"}}, {_HEAD}",), ("}]",), json_notation())
    return None
