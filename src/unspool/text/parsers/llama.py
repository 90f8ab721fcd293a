"""Llama 3: a reply that is one bare JSON object."""

from unspool.text.parsers.base import ToolFormat

LLAMA = ToolFormat("", '{"name": "', '", "parameters": ', "}", None)


def detect(template: str) -> ToolFormat | None:
    return LLAMA if "ipython" in template and '"parameters"' in template else None
