"""Bring back what has left the window, when a new message bears on it."""

import math
import re
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.message import Message
from unspool.errors import OptionError
from unspool.text.terms import terms

_USUAL_BUDGET = 192  # tokens
_POSTINGS = 32  # the newest messages read for each term, which bounds the work however long the history is
_TERMS = 48
_MOST_TURNS = 5
_NEAR_THE_BEST = 0.75
_LEAST_SHARE = 0.15  # of the new message's weight that a turn must match
_HEARSAY = 0.6  # a reply only repeats or guesses at what the user has said
_SENTENCE = re.compile(r"[^.!?。！？\n]+(?:[.!?。！？]+(?=\S)[^.!?。！？\n]+)*[.!?。！？]*")
_SPEAKERS = {"user": "I", "assistant": "you"}  # the quotations stand in the user's turn


class Recalled(NamedTuple):
    text: str = ""
    """To stand before the new message."""
    indices: tuple[int, ...] = ()


class MessageIndex:
    """Only ever added to, so forks share it: an entry counts for a history that still holds that very message."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[int, Message]] = []
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._db.execute("CREATE VIRTUAL TABLE said USING fts5(terms, content='', detail=none, columnsize=0)")

    def add(self, history: Sequence[Message], indices: Sequence[int]) -> None:
        rows = [" ".join(terms(history[index].content, common=False)) for index in indices]
        with self._lock:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO said(rowid, terms) VALUES (?, ?)", enumerate(rows, len(self._entries)))
            self._db.execute("COMMIT")
            self._entries += [(index, history[index]) for index in indices]

    def holding(self, term: str, history: Sequence[Message]) -> list[int]:
        query = "SELECT rowid FROM said WHERE said MATCH ? ORDER BY rowid DESC LIMIT ?"
        with self._lock:
            entries = [self._entries[row] for (row,) in self._db.execute(query, (f'"{term}"', _POSTINGS))]
        return [index for index, message in entries if index < len(history) and history[index] is message]


@dataclass
class RecallMemory:
    """One history's share of an index. A fork takes a shallow copy."""

    budget: int
    index: MessageIndex
    indexed: int = 0
    """How many leading messages are in the index."""

    @classmethod
    def of(cls, setting: object, context: int) -> "RecallMemory | None":
        if not isinstance(setting, int) or setting < 0:
            raise OptionError(f"recall must be True, False or a budget in tokens, not {setting!r:.40}.")
        budget = min(_USUAL_BUDGET, context // 4) if setting is True else min(setting, context // 2)
        return cls(budget, MessageIndex()) if setting else None

    def catch_up(self, history: Sequence[Message], length: int) -> None:
        self.index.add(history, range(self.indexed, length))
        self.indexed = max(self.indexed, length)

    def revise(self, history: Sequence[Message], at: int) -> None:
        if at < self.indexed:
            self.index.add(history, [at])

    def rewind(self, length: int) -> None:
        self.indexed = min(self.indexed, length)


def recall(
    index: MessageIndex,
    history: Sequence[Message],
    question: str,
    *,
    present: Container[int],
    turn_of: Callable[[int], range],
    budget: int,
    tokenizer: Tokenizer,
) -> Recalled:
    """The turns that share the rarest words with `question` and are not `present`, within `budget` tokens."""
    wanted = [term for term in terms(question, common=False) if len(term) > 1 or not term.isascii()]
    wanted = wanted if len(wanted) <= _TERMS else wanted[: _TERMS // 2] + wanted[-_TERMS // 2 :]
    scores: dict[range, float] = defaultdict(float)
    weights: dict[str, float] = {}
    for term in wanted:
        matches: dict[range, float] = {}
        for at in index.holding(term, history):
            turn = turn_of(at)
            matches[turn] = max(matches.get(turn, 0), _worth(history[at], first=at == turn.start))
        weights[term] = math.log((_POSTINGS + 1) / max(1, len(matches)))
        for turn, worth in matches.items():
            scores[turn] += weights[term] * worth
    ranking = sorted(scores, key=lambda turn: (-scores[turn], -turn.start))
    floor = max(_NEAR_THE_BEST * max(scores.values(), default=0), _LEAST_SHARE * sum(weights.values()), 0.7)
    chosen = [turn for turn in ranking if scores[turn] >= floor and turn.start not in present][:_MOST_TURNS]
    left = budget - 1
    lines: dict[int, str] = {}
    for at in [turn.start for turn in chosen] + [at for turn in chosen[:2] for at in turn[1:]]:  # replies come last
        opens = turn_of(at).start
        if (at == opens or opens in lines) and (line := _excerpt(history[at], weights, left, tokenizer)):
            lines[at] = line
            left -= len(tokenizer.encode_text(line))
    order = tuple(sorted(lines))
    return Recalled("".join(lines[at] for at in order) + "\n", order) if lines else Recalled()


def _worth(message: Message, *, first: bool) -> float:
    """A question about a thing says less about it than a statement does."""
    return 1.0 if first and not message.content.rstrip().endswith(("?", "？")) else _HEARSAY


def _excerpt(message: Message, weights: dict[str, float], budget: int, tokenizer: Tokenizer) -> str:
    """One line: a short message whole, or else its sentences that match best."""
    speaker = message.name or _SPEAKERS.get(message.role, f"the {message.role}")

    def line(sentences: Sequence[str]) -> str:
        return f'Earlier {speaker} said: "{" ".join(" ".join(sentences).split())}"\n'

    def fits(sentences: Sequence[str], limit: int) -> bool:
        return len(tokenizer.encode_text(line(sentences))) <= limit

    if len(message.content) < 400 and fits([message.content], min(budget, 64)):
        return line([message.content])
    sentences = [sentence[:400] for sentence in _SENTENCE.findall(message.content)]
    relevance = [sum(weights.get(term, 0) for term in terms(sentence)) for sentence in sentences]
    kept: list[int] = []
    for at in sorted(range(len(sentences)), key=lambda at: -relevance[at])[:3]:
        if (relevance[at] or not kept) and fits([sentences[one] for one in [*kept, at]], budget):
            kept.append(at)
    return line([sentences[at] for at in sorted(kept)]) if kept else ""
