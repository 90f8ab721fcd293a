"""Quote the passages of earlier messages that bear on a new one, in the order in which they were said."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory.dates import day_of
from unspool.chat.memory.memory import Memory, RecallBudget
from unspool.chat.message import Message
from unspool.chat.prompt.preface import PassageKey, Preface
from unspool.retrieval.index import Floats
from unspool.retrieval.passages import Passage, PassageList
from unspool.retrieval.ranking import Ranking, Weights, similarities
from unspool.retrieval.selection import runs, select, spread
from unspool.text.terms import terms

CONVERSATION = Weights(1.5, {-2: 0.25, -1: 0.5, 1: 0.2, 2: 0.2}, is_dialogue=True, feedback=0.3)
"""An answer seldom repeats the words of its question, which comes just before."""

_SPEAKERS = {"user": "I", "assistant": "You", "tool": "A tool"}  # the quotations stand in the user's turn
_UNDATED = "Earlier:\n"
# Where the budget allows. Without these, a small model goes on quoting and does not answer.
_OPENING, _BRIDGE = "From earlier in our conversation:\n", "With that in mind: "
_OTHER_SPEAKER = 0.7  # what a passage counts for if the question is about someone other than its speaker
_DATE_GAIN = 0.3  # for each of the day, the month and the year that the question names
_CHANGE = re.compile(
    r"(?i)\b(my new|our new|now|no longer|any ?more|instead|actually|quit|resigned|retired|fired|left|moved|changed"
    r"|switched|stopped|sold|cancell?ed|postponed|renamed|correction"
    r"|теперь|больше не|переехал\w*|уволил\w*|сменил\w*)\b|现在|不再|搬|辞|换"
)
_FIRST_PERSON = frozenset(terms("I me my mine myself я меня мне мой моя моего моей 我"))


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
    words = set(terms(question.content[:2000]))
    named = {speaker for speaker, _ in passages.group_numbers if speaker not in _SPEAKERS and words & _words(speaker)}
    # A name is in every passage of its speaker, so it would drown the rest of the question's meaning.
    priors, limit = _priors(passages, question, words, named), 256 + budget.tokens // 4
    ranking = memory.retriever.search(passages, question.content, CONVERSATION, limit, absent, priors, named)
    if not ranking.is_relevant:
        return Preface()

    def size(text: str) -> int:
        return len(tokenizer.encode_text(text))

    def cost(passage: Passage, chosen: Sequence[Passage]) -> int:
        message, text = history[passage.source], _plain(history[passage.source].content[passage.start : passage.end])
        if any(other.source == passage.source for other in chosen):
            return size(f" ... {text}")
        day, days = day_of(message), {day_of(history[other.source]) for other in chosen}
        heading = (
            "" if day in days else min((_heading(day, other) for other in days), key=len, default=_heading(day, ""))
        )
        return size(heading + _line(message, text))

    order = ranking.places[spread(ranking.scores, np.array(passages.sources)[ranking.places])].tolist()
    order[1:1] = _correction(passages, ranking)
    bridge = "" if question.name or size(_BRIDGE) > budget.tokens // 8 else _BRIDGE
    room = budget.tokens - size(bridge)
    places = select(passages, order, room - 1, cost, budget.passages)
    places = [place for place in places if passages[place][:2] not in quoted]
    while size(text := _quotes(history, passages, places)) > room and places:
        places.pop()
    if bridge and text.startswith(_UNDATED) and size(fuller := _OPENING + text.removeprefix(_UNDATED)) <= room:
        text = fuller
    chosen = [passages[place] for place in sorted(places)]
    indices = tuple(dict.fromkeys(passage.source for passage in chosen))
    return Preface(
        quotes=text and text + bridge,
        indices=indices,
        passages=tuple((passage.source, passage.start) for passage in chosen),
    )


def _correction(passages: PassageList, ranking: Ranking) -> list[int]:
    """A later passage in which the best one's speaker tells of a change, if one is near it and the question.

    A change is seldom told in the same words: "I quit, my new job is at the hospital" after "I work at the bakery".
    """
    index, best, speakers = passages.index, int(ranking.places[0]), [speaker for speaker, _ in passages.group_numbers]
    found = [
        (place, evidence)
        for place, evidence in zip(ranking.places.tolist(), ranking.evidence.tolist(), strict=True)
        if evidence >= 1
        and passages.sources[place] > passages.sources[best]
        and speakers[passages.groups[place]] == speakers[passages.groups[best]]
        and _CHANGE.search(index.texts[passages.rows[place]])
    ]
    rows = np.array([passages.rows[place] for place, _ in [(best, 0), *found]], np.int32)
    if not found or not index.are_embedded(rows).all():
        return [place for place, _ in found[:1]]
    vectors = index.vectors(rows)
    return [found[int(similarities(vectors[1:], vectors[0]).argmax())][0]]


def _priors(passages: PassageList, question: Message, words: set[str], named: set[str]) -> Floats:
    """What is asked about someone was most likely said by them, and what is asked about a date near that date."""
    if not named and words & _FIRST_PERSON:
        named = {question.name or question.role}

    def prior(speaker: str, day: str) -> float:
        shared = words & _words(day)
        has_month = any(not word.isdigit() for word in shared)
        by_speaker = _OTHER_SPEAKER if named and speaker not in named else 1
        return by_speaker * (1 + _DATE_GAIN * len(shared) * has_month)

    return np.array([prior(*group) for group in passages.group_numbers], np.float32)[np.array(passages.groups, np.intp)]


@lru_cache(maxsize=4096)
def _words(label: str) -> frozenset[str]:
    return frozenset(terms(label[:100]))


def _quotes(history: Sequence[Message], passages: PassageList, places: list[int]) -> str:
    lines, last_day = list[str](), ""
    for source, own in groupby(runs(passages, places), key=lambda run: run.source):
        message = history[source]
        text = " ... ".join(_plain(message.content[run.start : run.end]) for run in own)
        day = day_of(message)
        lines.append(_heading(day, last_day) * (day != last_day or not lines) + _line(message, text))
        last_day = day
    return "".join(lines) + "\n" * bool(lines)


def _plain(text: str) -> str:
    """On one line, so that it cannot pass for another quotation."""
    return " ".join(text.split())


def _line(message: Message, text: str) -> str:
    return f'{_plain(message.speaker)[:64] or _SPEAKERS[message.role]} said: "{text}"\n'


def _heading(day: str, previous: str) -> str:
    """A year takes five tokens, so it is given only where it changes."""
    if day and previous and day.rpartition(" ")[2] == previous.rpartition(" ")[2] and day[-4:].isdigit():
        day = day.rpartition(" ")[0].rstrip(",") or day
    return f"{day}:\n" if day else _UNDATED
