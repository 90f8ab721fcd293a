"""gpt-oss. Each part of a reply is a message, whose header has more forms than its template ever writes."""

from dataclasses import replace

from unspool.text.parsers.base import Frame, ReplyFormat, ToolFormat, json_notation
from unspool.text.parsers.patterns import NAME

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_TYPES = (" <|constrain|>json", " json", " <|constrain|> json", "<|constrain|>json", "")
_RECIPIENT = f" to=functions.{NAME}"
_CALLS = tuple(
    f"{header}{kind}<|message|>"
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for header in (channel + _RECIPIENT, _RECIPIENT + channel)
    for kind in _TYPES
)
HARMONY = ReplyFormat(
    Frame("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    (*(f"<|channel|>final{kind}<|message|>" for kind in _TYPES[::-1]), "<|channel|>commentary<|message|>"),
    (_NEXT_MESSAGE,),
)


def reply_format(source: str) -> ReplyFormat | None:
    return HARMONY if "<|channel|>" in source and "<|message|>" in source else None


def tool_format(source: str, derived: ToolFormat | None) -> ToolFormat | None:
    if reply_format(source) is None:
        return None
    form = ToolFormat(_CALLS, (), ("",), json_notation())
    return (
        replace(form, following=tuple(_NEXT_MESSAGE + call for call in _CALLS))
        if derived and derived.following
        else form
    )
