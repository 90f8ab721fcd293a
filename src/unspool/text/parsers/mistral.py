"""Mistral: [TOOL_CALLS], and then a JSON list, or a name and [ARGS]."""

from unspool.text.parsers.base import ToolFormat

AS_LIST = ToolFormat("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', "}", None, "]")
WITH_ARGS = ToolFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]")


def detect(template: str) -> ToolFormat | None:
    if "[TOOL_CALLS]" not in template or "[CALL_ID]" in template:
        return None
    return WITH_ARGS if "[ARGS]" in template else AS_LIST
