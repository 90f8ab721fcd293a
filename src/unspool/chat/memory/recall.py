"""Retrieve turns that have left the window and share rare words with a new message, scored by IDF."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from unspool.backends.tokenizer import Tokenizer
from unspool.chat.memory.index import MAX_POSTINGS, MessageIndex
from unspool.chat.message import Message
from unspool.text.terms import terms

_TERMS = 48
_MOST_TURNS = 5
_NEAR_THE_BEST = 0.75
_LEAST_SHARE = 0.15  # of the new message's weight that a turn must match
_REPLY_WEIGHT = 0.6  # a reply only repeats or guesses at what the user has said
_SENTENCE = re.compile(r"[^.!?。！？\n]+(?:[.!?。！？]+(?=\S)[^.!?。！？\n]+)*[.!?。！？]*")
_SPEAKERS = {"user": "I", "assistant": "you"}  # the quotations stand in the user's turn


class Recalled(NamedTuple):
    text: str = ""
    """To stand before the new message."""
    indices: tuple[int, ...] = ()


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
        for at in index.search(term, history):
            turn = turn_of(at)
            matches[turn] = max(matches.get(turn, 0), _weight(history[at], first=at == turn.start))
        weights[term] = math.log((MAX_POSTINGS + 1) / max(1, len(matches)))
        for turn, weight in matches.items():
            scores[turn] += weights[term] * weight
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


def _weight(message: Message, *, first: bool) -> float:
    """A question about a thing says less about it than a statement does."""
    return 1.0 if first and not message.content.rstrip().endswith(("?", "？")) else _REPLY_WEIGHT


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
