"""Find phrases in text that is still growing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

_MAX_TRANSITIONS = 2**16  # beyond it they are forgotten, and worked out again as they are needed


@dataclass(slots=True, eq=False, repr=False)
class State:
    """A node of the trie: the longest end of the text that some phrases start with. It never changes."""

    low: int
    high: int
    """Those phrases, as a range of the sorted list."""
    depth: int
    """The length of that end of the text."""
    fail: "State | None"
    """The next shorter such end."""
    match: int
    """The length of the longest whole phrase that the text ends in, or 0."""


class PhraseAutomaton:
    """An Aho-Corasick automaton. Only the states that a text reaches are built, so a long list costs just its sort."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = sorted(phrases)
        self._transitions: dict[tuple[State, str], State] = {}
        self.start = State(0, len(self._phrases), 0, None, 0)

    def scan(self, state: State, text: str) -> tuple[State, int | None]:
        """The state after more text, and how far before its end the first phrase that it completes starts."""
        found = None
        for left, character in zip(range(len(text) - 1, -1, -1), text if self._phrases else "", strict=False):
            state = self._transitions.get((state, character)) or self._follow(state, character)
            if state.match:
                found = max(found or 0, left + state.match)
        return state, found

    def _follow(self, state: State | None, character: str) -> State:
        if len(self._transitions) > _MAX_TRANSITIONS:
            self._transitions.clear()
        unknown = []
        while state is not None and (state, character) not in self._transitions:
            unknown.append(state)
            state = state.fail
        reached = self.start if state is None else self._transitions[state, character]
        for source in reversed(unknown):
            depth, key = source.depth + 1, itemgetter(slice(source.depth, source.depth + 1))
            low = bisect_left(self._phrases, character, source.low, source.high, key=key)
            high = bisect_right(self._phrases, character, low, source.high, key=key)
            if low < high:
                reached = State(low, high, depth, reached, depth if len(self._phrases[low]) == depth else reached.match)
            self._transitions[source, character] = reached
        return reached
