"""A JSON object in <tool_call> tags, as Hermes and Qwen write it. A template that knows no tools gets this form."""

from unspool.text.parsers.base import ToolFormat, json_notation
from unspool.text.parsers.patterns import NAME

_HEAD, _TAIL = f'<tool_call>\n{{"name": "{NAME}", "arguments": ', "}\n</tool_call>"
HERMES = ToolFormat((_HEAD,), (f"{_TAIL}\n{_HEAD}",), (_TAIL,), json_notation())
