"""Quote the passages of earlier messages that bear on a new one, in the order in which they were said."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from itertools import groupby

import numpy as np

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory.memory import Memory
from unspool.chat.memory.passages import Passage, PassageList
from unspool.chat.memory.ranking import CONVERSATION
from unspool.chat.memory.selection import runs, select
from unspool.chat.message import Message
from unspool.chat.prompt.preface import PassageKey, Preface

_SPEAKERS = {"user": "I", "assistant": "You", "tool": "A tool"}  # the quotations stand in the user's turn
_TIME_OF_DAY = re.compile(r"(?i)(\bat )?\b\d{1,2}:\d\d(:\d\d)?( ?[ap]\.?m\b\.?)?( on\b)?")


def recall(
    memory: Memory,
    history: Sequence[Message],
    length: int,
    question: str,
    *,
    present: Collection[int],
    quoted: Collection[PassageKey],
    budget: int,
    tokenizer: Tokenizer,
) -> Preface:
    """From the first `length` messages, less those `present`. Passages that are `quoted` already use the budget up."""
    passages = memory.catch_up(history, length)
    absent = ~np.isin(np.array(passages.sources), list(present))
    order, is_relevant = memory.search(passages, question, CONVERSATION, absent)
    if not is_relevant:
        return Preface()

    def size(text: str) -> int:
        return len(tokenizer.encode_text(text))

    def cost(passage: Passage, chosen: Sequence[Passage]) -> int:
        message, text = history[passage.source], _plain(history[passage.source].content[passage.start : passage.end])
        if any(other.source == passage.source for other in chosen):
            return size(f" ... {text}")
        heading = _heading(message)
        is_new = all(_heading(history[other.source]) != heading for other in chosen)
        return size(heading * is_new + _line(message, text))

    places = select(passages, order[absent[order]].tolist(), budget - 1, cost)
    places = [place for place in places if passages[place][:2] not in quoted]
    while size(text := _quotes(history, passages, places)) > budget and places:
        places.pop()
    chosen = [passages[place] for place in sorted(places)]
    indices = tuple(dict.fromkeys(passage.source for passage in chosen))
    return Preface(quotes=text, indices=indices, passages=tuple((passage.source, passage.start) for passage in chosen))


def _quotes(history: Sequence[Message], passages: PassageList, places: list[int]) -> str:
    lines, last_heading = [], ""
    for source, own in groupby(runs(passages, places), key=lambda run: run.source):
        message = history[source]
        text = " ... ".join(_plain(message.content[run.start : run.end]) for run in own)
        heading = _heading(message)
        lines.append(heading * (heading != last_heading) + _line(message, text))
        last_heading = heading
    return "".join(lines) + "\n" * bool(lines)


def _plain(text: str) -> str:
    """On one line, so that it cannot pass for another quotation."""
    return " ".join(text.split())


def _line(message: Message, text: str) -> str:
    speaker = _plain(message.name)[:64] if message.role != "tool" else ""
    return f'{speaker or _SPEAKERS[message.role]} said: "{text}"\n'


def _heading(message: Message) -> str:
    day = _day(message.time or message.created)
    return f"On {day}:\n" if day else "Earlier:\n"


@lru_cache(maxsize=256)
def _parsed_day(when: str | float) -> date | str:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(when, str):
            return datetime.fromisoformat(when).date()
        return date.fromtimestamp(when / 1000 if when > 1e11 else when)  # JavaScript counts milliseconds
    return _plain(_TIME_OF_DAY.sub("", when)).strip(" ,") if isinstance(when, str) else ""


def _day(when: str | float | None) -> str:
    """Empty if it is unknown, or today."""
    day = _parsed_day(when) if when else ""
    return day if isinstance(day, str) else "" if day == date.today() else f"{day.day} {day:%B %Y}"
