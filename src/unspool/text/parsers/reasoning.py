"""The reasoning blocks that are recognised under any template, and whether a prompt ends inside one."""

from unspool.text.parsers.base import Frame, ReplyFormat
from unspool.text.parsers.harmony import HARMONY

KNOWN_BLOCKS = (
    Frame("<think>", "</think>"),
    Frame("<thinking>", "</thinking>"),
    Frame("[THINK]", "[/THINK]"),
    Frame("<seed:think>", "</seed:think>"),
    Frame("<|START_THINKING|>", "<|END_THINKING|>"),
    Frame("<|channel>thought", "<channel|>"),
)


def blocks_of(form: ReplyFormat) -> list[Frame]:
    return [block for block in dict.fromkeys([form.reasoning, *KNOWN_BLOCKS, HARMONY.reasoning]) if block]


def left_open(prompt: str, form: ReplyFormat) -> Frame | None:
    """The block that a template has itself begun, at the very end of the prompt."""
    return next((block for block in blocks_of(form) if prompt.rstrip().endswith(block.before)), None)


def may_open(prompt: str, form: ReplyFormat) -> Frame | None:
    """The block that the model may begin, unless the template has closed it to turn reasoning off."""
    block = form.reasoning
    return None if block is None or (not form.answer_openings and prompt.rstrip().endswith(block.after)) else block
