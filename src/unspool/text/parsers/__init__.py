"""Tool call formats. Each file here with a `detect(template)` is a family, and is found without being listed."""

from functools import lru_cache

from unspool._utils.discovery import submodules
from unspool.text.parsers.base import ToolFormat


@lru_cache(maxsize=16)
def format_of(template: str) -> ToolFormat | None:
    """How a chat template writes calls; None if no family knows it. Of several, the longest opening tag wins."""
    found: list[ToolFormat] = [
        form for family in submodules(__name__) if hasattr(family, "detect") and (form := family.detect(template))
    ]
    return max(found, key=lambda form: len(form.opening), default=None)
