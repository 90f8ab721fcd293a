"""Reasoning and tool call formats. `probe.py` derives them from a template.

A family whose template does not show its format has a file here, which is found without being listed. It defines
`reply_format(source)`, `tool_format(source, derived)` or both, and these return None for other templates.
"""

from typing import Any

from unspool._utils.discovery import submodules


def from_family(function: str, *arguments: Any) -> Any:
    found = (getattr(family, function)(*arguments) for family in submodules(__name__) if hasattr(family, function))
    return next(filter(None, found), None)
