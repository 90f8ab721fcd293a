"""How a template writes a tool loop: where a round starts, and what becomes of a message in mid-loop.

Agents send reminders between a tool's result and the next call. Many templates refuse those, move them to the top, or
take them for a new question and strip all earlier reasoning. The last two would cost the KV cache at every step.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from unspool.families.base.formats import Frame
from unspool.text import marks
from unspool.text.jinja import Refusal
from unspool.text.parsers.patterns import atoms, common_end, common_start
from unspool.text.parsers.probe import IDS, KEYS, NAMES
from unspool.text.reshaping import Entry

_LONGEST_TURN = 200  # characters around a reminder. Some templates list the tools again with each system message.

_CALL = {"id": IDS[0], "type": "function", "function": {"name": NAMES[0], "arguments": {KEYS[0]: "a"}}}
_START: list[Entry] = [{"role": "system", "content": "zqsystem"}, {"role": "user", "content": "zqtask"}]
_CALLING: Entry = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_THOUGHT = dict.fromkeys(("reasoning_content", "thinking"), "zqthought")
_RESULT, _REMINDER = "zqresult", "zqreminder"
_ANSWERING: Entry = {"role": "tool", "content": _RESULT, "tool_call_id": IDS[0]}


@dataclass(frozen=True)
class LoopFormat:
    """What a template does between the rounds of a tool loop."""

    sign: str = ""
    """The text with which a round starts, whatever message it follows. Empty if there is none."""
    keeps_system: bool = True
    """Whether it writes a later system message in its place, and changes nothing before it."""
    keeps_user: bool = True
    """The same for a user's message after a tool's result."""
    closing: str = ""
    user_turn: Frame | None = None
    """If it takes such a message at all, what it puts around one, after the result's `closing`."""
    leaves_cleanly: bool = True
    """Whether it writes a round alike however many precede it. Some count their calls, or mark the first result."""

    @classmethod
    def probe(cls, render: Callable[[Sequence[Entry]], str]) -> "LoopFormat":
        """`render` gives the prompt for some messages."""

        def written(*between: Entry, calling: Entry = _CALLING) -> str:
            try:
                return render([*_START, calling, _ANSWERING, *between, calling, _ANSWERING])
            except Refusal:
                return ""

        def is_kept(role: str) -> bool:
            calling, reminder = _CALLING | _THOUGHT, {"role": role, "content": _REMINDER}
            before = written(calling, _ANSWERING, calling=calling)
            after = written(reminder, calling, _ANSWERING, reminder, calling=calling)
            is_in_place = after.startswith(before.partition(_RESULT)[0] + _RESULT)
            return is_in_place and after.count(_REMINDER) == 2 and len(after) - len(before) < 2 * _LONGEST_TURN

        kept = {role: is_kept(role) for role in ("system", "user")}
        plain, reminded = written(), {role: written({"role": role, "content": _REMINDER}) for role in kept}
        first, gap = _between(plain, "zqtask", NAMES[0]), _between(plain, _RESULT, NAMES[0])
        sign = _sign([first, gap, *(_between(reminded[role], _REMINDER, NAMES[0]) for role in kept if kept[role])])

        lead, rest = _between(reminded["user"], _RESULT, _REMINDER), _between(reminded["user"], _REMINDER, NAMES[0])
        closing = common_start(gap, lead, plain.rpartition(_RESULT)[2])
        turn = Frame(lead.removeprefix(closing), rest.removesuffix(gap.removeprefix(closing)))
        has_turn = closing.strip() and rest.endswith(gap.removeprefix(closing))

        longer = written(_CALLING, _ANSWERING)
        start, end = (longer.find(sign, longer.find(text) + len(text)) for text in ("zqtask", _RESULT))
        is_clean = bool(sign) and longer[:start] + longer[end:] == plain
        return cls(sign, kept["system"], kept["user"], closing, turn if has_turn else None, is_clean)

    def set_aside(self, entries: list[Entry]) -> tuple[list[Entry], list[list[str]]]:
        """The entries without the reminders that the template would mishandle, and the texts for `put_back`."""
        found: list[Entry] = []
        texts: dict[int, list[str]] = {}  # by the place of the result that they follow
        is_leading = True
        for entry in entries:
            is_leading = is_leading and entry["role"] == "system"
            if entry["role"] == "system" and not (is_leading or self.keeps_system):
                entry = {**entry, "role": "user", "was_system": True}
            if entry["role"] == "user" and not self.keeps_user and found and found[-1]["role"] == "tool":
                texts.setdefault(len(found) - 1, []).append(entry["content"].strip())
            else:
                found.append(entry)
        for number, at in enumerate(texts):
            content = found[at]["content"]
            end = len(content.rstrip())
            found[at] = {**found[at], "content": content[:end] + marks.place(number) + content[end:]}
        return found, list(texts.values())

    def put_back(self, text: str, reminders: list[list[str]]) -> str:
        """Each as a turn of the user's, as the template would write it; or else at the end of its result."""

        def written(found: re.Match[str]) -> str:
            own, closing = reminders[int(found[1])], found[2]
            if self.user_turn is None or closing is None:
                return "\n\n".join(["", *own]) + (closing or "")
            return closing + "".join(reminder.join(self.user_turn) for reminder in own)

        pattern = rf"{marks.PLACE.pattern}(\s*?{re.escape(self.closing)})?"
        return re.sub(pattern, written, text) if reminders else text


def _between(text: str, after: str, before: str) -> str:
    return text.partition(after)[2].partition(before)[0]


def _sign(gaps: Sequence[str]) -> str:
    """The start of what all gaps between a message and a call end with, as far as is needed to find it in each."""
    numbered = [re.sub(r"\d", "0", gap) for gap in gaps]  # some templates count their calls
    shared = gaps[0][len(gaps[0]) - len(common_end(*numbered)) :].lstrip()
    starts = accumulate(atoms(shared))
    return next((sign for sign in starts if all(gap.find(sign) == len(gap) - len(shared) for gap in gaps)), "")
