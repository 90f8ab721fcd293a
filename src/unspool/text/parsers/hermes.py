"""Hermes and Qwen: a JSON object in <tool_call> tags. It is also the fallback for templates without tools."""

import json
from typing import Any

from unspool.text.parsers.base import ToolFormat

HERMES = ToolFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n<tool_call>")


def detect(template: str) -> ToolFormat | None:
    writes_xml = "<function=" in template or "<arg_key>" in template
    return HERMES if "<tool_call>" in template and not writes_xml else None


def write_call(name: str, arguments: Any) -> str:
    """One call in the Hermes form."""
    text = json.dumps(arguments, ensure_ascii=False)
    return HERMES.opening + HERMES.before_name + name + HERMES.before_arguments + text + HERMES.after_arguments
