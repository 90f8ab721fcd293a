"""Who speaks next in a room."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unspool.chat.message import Message


@dataclass(frozen=True)
class SpeakerContext:
    """What a rule for the next speaker may know."""

    names: Sequence[str]
    last_speaker: str | None
    """The last of the characters to speak."""
    last_line: Message | None
    rng: random.Random
    logprobs: Callable[[Sequence[str]], list[float]]
    """The model's log-probability that each name starts the next line."""

    @property
    def others(self) -> Sequence[str]:
        return [name for name in self.names if name != self.last_speaker] or self.names


def _random(context: SpeakerContext) -> str:
    return context.rng.choice(context.others)


def _round_robin(context: SpeakerContext) -> str:
    place = -1 if context.last_speaker is None else context.names.index(context.last_speaker)
    return context.names[(place + 1) % len(context.names)]


def _mention(context: SpeakerContext) -> str:
    """Someone spoken to ("Bo, ...", "..., Bo?", "@Bo") comes before someone spoken of."""
    line = context.last_line
    found = []
    for name in context.names if line else ():
        assert line is not None
        forms = "|".join(re.escape(form) for form in dict.fromkeys([name, name.split()[0]]))
        edge = "" if "\u2e80" <= name[0] <= "\ud7af" else r"\w"  # Chinese and Japanese have no spaces
        pattern = rf"(?<![{edge}\0])(?:{forms})(?![{edge}\0])"
        for match in re.finditer(pattern, line.content, re.IGNORECASE) if name != line.name else ():
            before, after = line.content[: match.start()].rstrip()[-1:], line.content[match.end() :].lstrip()[:1]
            addressed = before == "@" or (before in ",.!?，。" and after in ",:.!?，。？")
            found.append((not addressed, match.start(), -len(match[0]), name))
    return min(found)[-1] if found else _random(context)


def _model(context: SpeakerContext) -> str:
    if len(context.others) == 1:
        return context.others[0]
    logprobs = context.logprobs(context.others)
    return context.rng.choices(context.others, [math.exp(one - max(logprobs)) for one in logprobs])[0]


ORDERS: dict[str, Callable[[SpeakerContext], str]] = {
    "random": _random,
    "round-robin": _round_robin,
    "mention": _mention,
    "model": _model,
}
