"""One reader's window on a history: which messages it still sees, and whose cells hold them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from unspool.chat.memory.recall import Recalled
from unspool.chat.message import Message
from unspool.chat.prompt import segments
from unspool.chat.prompt.renderer import PromptRenderer
from unspool.engine.kv_cache.manager import CacheScope
from unspool.engine.window import Window, slide
from unspool.errors import InputError
from unspool.frontend.client import EngineClient, Prompt
from unspool.frontend.options import Options

Cast = Callable[[Sequence[int]], list[tuple[int, Message]]]
"""From the indices that are in view to the messages that the model gets, each with the index it stands for."""

_STAND_IN = [Message("user", "a"), Message("assistant", "b")]
GHOST = -1
"""The index of a message that is no part of the history."""


@dataclass(frozen=True)
class Plan:
    prompt: Prompt
    messages: list[tuple[int, Message]]
    """As the model sees them, each with its index."""
    indices: list[int]
    """Those in view before the reply."""
    turns: list[tuple[set[int], int]]
    """For each turn that may leave, its indices and its tokens."""
    dropped: int
    stand_ins: list[int]
    """What `View.stand_in` becomes when each of the leading turns leaves."""


class View:
    """Only what is in view is ever rendered, so a turn costs the same however long the history is."""

    def __init__(self, client: EngineClient, renderer: PromptRenderer) -> None:
        self.renderer = renderer
        self.owner = CacheScope()
        self.indices: list[int] = []
        self.seen = 0
        """The messages from here on are new."""
        self.dropped = 0
        """Tokens of the turns that have left."""
        self.used = 0
        """Tokens in the window when the last reply ended."""
        self.stand_in = 0
        """Messages in a dummy first turn that is rendered and then taken out, once the real first turn has left.

        Templates write a first turn differently, and the cells hold the next one as it was written then.
        """
        self.ghosts: list[Message] = []
        """Turns that the history no longer has but the cells do. They are shifted out when the next reply starts."""
        self.recalled: dict[int, Recalled] = {}
        """What stands before a message in view, for as long as that stays."""
        self._client = client
        self._rewound = False

    def fork(self) -> "View":
        clone = copy.copy(self)
        clone.owner, clone.renderer = self.owner.fork(), copy.copy(self.renderer)
        return clone

    def visible(self, length: int) -> list[int]:
        """The indices in view, of a history of `length` messages."""
        return [*self.indices, *range(self.seen, length)]

    def rewind(self, length: int) -> None:
        """The history has changed from message `length` on."""
        self.recalled = {at: quoted for at, quoted in self.recalled.items() if at < length}
        if length < self.seen:
            kept = [index for index in self.indices if index < length]
            if len(self.indices) - len(kept) < self.seen - length:  # it reaches into what had left
                self.reset()
            else:
                self.indices, self.seen, self._rewound = kept, length, True

    def reset(self) -> None:
        """Fit the whole history afresh."""
        self.indices, self.seen, self.dropped, self.ghosts, self._rewound = [], 0, 0, [], False
        self.recalled, self.stand_in = {}, 0

    def plan(self, cast: Cast, length: int, options: Options, *, continuing: bool = False) -> Plan:
        client, indices = self._client, self.visible(length)
        pairs = cast(indices)
        first = next((at for at, (_, message) in enumerate(pairs) if message.role == "user"), len(pairs))
        ghosts = self.ghosts if options.overflow == "slide" and 0 <= options.keep <= 4 else []
        pairs[first:first] = [(GHOST, ghost) for ghost in ghosts]
        messages = [
            replace(message, content=self.recalled[at].text + message.content) if at in self.recalled else message
            for at, message in pairs
        ]
        stand_in = _STAND_IN[: self.stand_in] if first < len(messages) else []
        layout = self.renderer.render([*messages[:first], *stand_in, *messages[first:]], continuing=continuing)
        layout = layout.without(range(first, first + len(stand_in)))
        if len(started := client.with_bos(layout.tokens)) > len(layout.tokens):
            layout = layout.after_one_more(started)
        if not layout.tokens:
            raise InputError("There is nothing to reply to. Send a message first.")
        if self._rewound and self.dropped and len(layout.tokens) < client.info.context // 4:
            self.reset()  # undoing has emptied the window, so bring older turns back
            return self.plan(cast, length, options, continuing=continuing)
        division = segments.divide(layout, messages, options.keep, continuing=continuing)
        groups = [({pairs[at][0] for at in turn.messages}, turn.length) for turn in division.turns]
        stale = [tokens for group, tokens in groups if GHOST in group]
        division = replace(division, window=replace(division.window, dropped=self.dropped, stale=len(stale)))
        if options.overflow == "slide":
            division = segments.shorten_newest(
                division, layout, messages, options, client.info.context, client.tokenizer
            )
        template = self.renderer.template
        prompt = Prompt(
            division.tokens,
            division.window,
            total=len(layout.tokens) + self.dropped - sum(stale),
            owner=self.owner,
            eog_ids=template.eog_ids,
            stop=tuple(f"{gap}{label}:" for label in template.labels for gap in ("\n", "\n\n")),
            opening=layout.opening,
            media=layout.media,
        )
        leading = takewhile(
            lambda pair: not pair[0].pinned, zip(division.window.parts[1:], division.turns, strict=False)
        )
        seen = [(at, message) for (at, _), message in zip(pairs, messages, strict=True)]
        return Plan(prompt, seen, indices, groups, self.dropped, [min(2, len(turn.messages)) for _, turn in leading])

    def staying(self, plan: Plan, extra: int) -> set[int]:
        """The indices that would still be in view after `extra` more tokens."""
        prompt, info = plan.prompt, self._client.info
        window, _ = slide(prompt.window, len(prompt.tokens) + extra, info.context, shift=info.can_shift)
        return set(plan.indices).difference(*(group for group, _ in plan.turns[: window.dropped_turns]))

    def settle(self, plan: Plan) -> None:
        """Move the window as a reply would before its first token."""
        prompt, info = plan.prompt, self._client.info
        if not self.ghosts:
            self.commit(plan, slide(prompt.window, len(prompt.tokens), info.context, shift=info.can_shift)[0], 0)

    def make_room(self, plan: Plan, extra: int, *, exact: bool) -> bool:
        """Give up the turns that `extra` more tokens would push out. They linger as ghosts, to find their cells."""
        prompt, info = plan.prompt, self._client.info
        window, _ = slide(prompt.window, len(prompt.tokens) + extra, info.context, shift=info.can_shift and not exact)
        leaving = plan.turns[: window.dropped_turns]
        if self.ghosts or not 0 < len(leaving) <= min(len(plan.stand_ins), len(plan.turns) - 1):
            return False
        gone = {index for group, _ in leaving for index in group}
        self.ghosts = [message for index, message in plan.messages if index in gone]
        self.indices = [index for index in plan.indices if index not in gone and index < max(self.seen, max(gone) + 1)]
        self.seen, self.dropped = max(self.seen, max(gone) + 1), self.dropped + sum(tokens for _, tokens in leaving)
        self.recalled = {at: quoted for at, quoted in self.recalled.items() if at not in gone}
        return True

    def commit(self, plan: Plan, window: Window, written: int) -> None:
        """Follow the window as a reply of `written` tokens left it."""
        left = [(group, tokens) for group, tokens in plan.turns[: window.dropped_turns] if GHOST not in group]
        gone = {index for group, _ in left for index in group}
        self.indices = [index for index in plan.indices if index not in gone]
        self.seen = plan.indices[-1] + 1 if plan.indices else 0
        self.dropped = plan.dropped + sum(tokens for _, tokens in left)
        self.used = plan.prompt.total + written - window.dropped
        self.recalled = {at: quoted for at, quoted in self.recalled.items() if at not in gone}
        self.stand_in = [self.stand_in, *plan.stand_ins[: window.dropped_turns]][-1]
        self.ghosts, self._rewound = [], False
