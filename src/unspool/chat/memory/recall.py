"""Quote the passages of earlier messages that bear on a new one, in the order in which they were said."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from itertools import groupby

import numpy as np

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory.index import Floats
from unspool.chat.memory.memory import Memory, RecallBudget
from unspool.chat.memory.passages import Passage, PassageList
from unspool.chat.memory.ranking import CONVERSATION
from unspool.chat.memory.selection import runs, select
from unspool.chat.message import Message
from unspool.chat.prompt.preface import PassageKey, Preface
from unspool.text.terms import terms

_SPEAKERS = {"user": "I", "assistant": "You", "tool": "A tool"}  # the quotations stand in the user's turn
_FIRST_PERSON = frozenset(terms("I me my mine myself я меня мне мой моя моего моей 我"))
_TIME_OF_DAY = re.compile(r"(?i)(\bat )?\b\d{1,2}:\d\d(:\d\d)?( ?[ap]\.?m\b\.?)?( on\b)?")


def recall(
    memory: Memory,
    history: Sequence[Message],
    length: int,
    question: Message,
    *,
    present: Collection[int],
    quoted: Collection[PassageKey],
    budget: RecallBudget,
    tokenizer: Tokenizer,
) -> Preface:
    """From the first `length` messages, less those `present`. Passages that are `quoted` already use the budget up."""
    passages = memory.catch_up(history, length)
    absent = ~np.isin(np.array(passages.sources), list(present))
    order, is_relevant = memory.search(passages, question.content, CONVERSATION, absent, _priors(passages, question))
    if not is_relevant:
        return Preface()

    def size(text: str) -> int:
        return len(tokenizer.encode_text(text))

    def cost(passage: Passage, chosen: Sequence[Passage]) -> int:
        message, text = history[passage.source], _plain(history[passage.source].content[passage.start : passage.end])
        if any(other.source == passage.source for other in chosen):
            return size(f" ... {text}")
        day, days = _day(message), {_day(history[other.source]) for other in chosen}
        heading = (
            "" if day in days else min((_heading(day, other) for other in days), key=len, default=_heading(day, ""))
        )
        return size(heading + _line(message, text))

    places = select(passages, order[absent[order]].tolist(), budget.tokens - 1, cost, budget.passages)
    places = [place for place in places if passages[place][:2] not in quoted]
    while size(text := _quotes(history, passages, places)) > budget.tokens and places:
        places.pop()
    chosen = [passages[place] for place in sorted(places)]
    indices = tuple(dict.fromkeys(passage.source for passage in chosen))
    return Preface(quotes=text, indices=indices, passages=tuple((passage.source, passage.start) for passage in chosen))


def _priors(passages: PassageList, question: Message) -> Floats | float:
    """What is asked about someone was most likely said by them: one who is named, or the asker, for "I" and "my"."""
    words = set(terms(question.content[:2000]))
    asker = question.name or question.role
    named = [
        number for voice, number in passages.voice_numbers.items() if voice not in _SPEAKERS and words & {*terms(voice)}
    ]
    if not named and words & _FIRST_PERSON and asker in passages.voice_numbers:
        named = [passages.voice_numbers[asker]]
    if not named:
        return 1.0
    return np.where(np.isin(np.array(passages.voices), named), 1, CONVERSATION.other_speaker).astype(np.float32)


def _quotes(history: Sequence[Message], passages: PassageList, places: list[int]) -> str:
    lines, last_day = list[str](), ""
    for source, own in groupby(runs(passages, places), key=lambda run: run.source):
        message = history[source]
        text = " ... ".join(_plain(message.content[run.start : run.end]) for run in own)
        day = _day(message)
        lines.append(_heading(day, last_day) * (day != last_day or not lines) + _line(message, text))
        last_day = day
    return "".join(lines) + "\n" * bool(lines)


def _plain(text: str) -> str:
    """On one line, so that it cannot pass for another quotation."""
    return " ".join(text.split())


def _line(message: Message, text: str) -> str:
    speaker = _plain(message.name)[:64] if message.role != "tool" else ""
    return f'{speaker or _SPEAKERS[message.role]} said: "{text}"\n'


def _heading(day: str, previous: str) -> str:
    """A year takes five tokens, so it is given only where it changes."""
    if day and previous and day.rpartition(" ")[2] == previous.rpartition(" ")[2] and day[-4:].isdigit():
        day = day.rpartition(" ")[0].rstrip(",") or day
    return f"{day}:\n" if day else "Earlier:\n"


@lru_cache(maxsize=256)
def _parsed_day(when: str | float) -> date | str:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(when, str):
            return datetime.fromisoformat(when).date()
        return date.fromtimestamp(when / 1000 if when > 1e11 else when)  # JavaScript counts milliseconds
    return _plain(_TIME_OF_DAY.sub("", when)).strip(" ,") if isinstance(when, str) else ""


def _day(message: Message) -> str:
    """Empty if it is unknown, or today."""
    day = _parsed_day(when) if (when := message.time or message.created) else ""
    return day if isinstance(day, str) else "" if day == date.today() else f"{day.day} {day:%B %Y}"
