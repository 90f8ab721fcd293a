"""GBNF, as llama.cpp reads it, rewritten in llguidance's Lark.

GBNF has no lexer, and Lark's is greedy: `[a-z]+ "s"` as two lexemes could never end. So a grammar without recursion
becomes one regular expression, and in any other each character is a lexeme of its own. That is slow where most tokens
are allowed, as inside a string. There a run of one class becomes a lexeme, if no other rule could want its characters.

`preflight.py` runs this in its child process, so it imports nothing of Unspool's.
"""

import graphlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NoReturn, TypeVar

T = TypeVar("T")
Ranges = tuple[tuple[int, int], ...]

_LAST = 0x10FFFF
_CHARACTER = r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\"\[\]-]|[^\\]'
_TOKEN = re.compile(
    r"""(?:\s|\#[^\r\n]*)*+(?:(?P<rule>[\w-]+)\s*::=|(?P<name>[\w-]+)|"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]|(?P<token>!?<(?:\[[^\]]*\]|[^>]*)>)|\{\s*(?P<count>\d+\s*(?:,\s*\d*\s*)?)\}
    |(?P<sign>[()|*+?.])|(?P<end>\Z))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_LARGEST_COUNT = 2000  # llama.cpp reads a higher upper bound as none
_MOST_PAIRS = 200_000


@dataclass(eq=False)
class Node:
    """A part of a GBNF rule, as a syntax tree."""

    kind: str
    """set, token, rule, sequence, choice or repeat."""
    children: list["Node"] = field(default_factory=list)
    ranges: Ranges = ()
    text: str = ""
    """A rule's name, or a token in Lark."""
    low: int = 0
    high: int | None = None

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def to_lark(source: str, token_ids: Mapping[str, int]) -> str:
    """`token_ids` has the texts in angle brackets that are one token. Raises ValueError."""
    every = _Parser(source, token_ids).rules()
    uses = {name: {node.text for node in rule.walk() if node.kind == "rule"} for name, rule in every.items()}
    if missing := {"root"}.union(*uses.values()) - every.keys():
        raise ValueError(f"the rule {min(missing)} is not defined")
    used = _reached("root", uses)
    rules = {name: rule for name, rule in every.items() if name in used}
    try:
        graphlib.TopologicalSorter({name: uses[name] for name in used}).prepare()
        is_regular = not any(node.kind == "token" for rule in rules.values() for node in rule.walk())
    except graphlib.CycleError:
        is_regular = False
    names = {name: f"{'R' if is_regular else 'r'}{at}" for at, name in enumerate(rules)}
    runs = set() if is_regular else _Runs(rules).found()
    lines = [f"{names[name]}: {_written(rule, names, runs)}" for name, rule in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _reached(start: T, edges: Mapping[T, Iterable[T]]) -> set[T]:
    seen, waiting = {start}, [start]
    while waiting:
        waiting += (new := set(edges.get(waiting.pop(), ())) - seen)
        seen |= new
    return seen


def _written(node: Node, names: Mapping[str, str], runs: set[Node]) -> str:
    parts = [_written(child, names, runs) for child in node.children]
    match node.kind:
        case "set":
            ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{ranges or r'a&&b'}]{'+' * (node in runs)}/"
        case "rule":
            return names[node.text]
        case "token":
            return node.text
        case "repeat":
            return f"({parts[0]}){{{node.low},{'' if node.high is None else node.high}}}" if node.high != 0 else '""'
    return f"({' | '.join(parts)})" if node.kind == "choice" else " ".join(parts) or '""'


class _Parser:
    """Reads GBNF by recursive descent."""

    def __init__(self, source: str, token_ids: Mapping[str, int]) -> None:
        self._source, self._token_ids, self._at = source, token_ids, 0
        self._kind = self._text = ""
        self._advance()

    def rules(self) -> dict[str, Node]:
        found = {}
        while self._kind != "end":
            if self._kind != "rule":
                self._fail("a rule such as `root ::= ...`")
            name = self._advance()
            found[name] = self._choice()
        return found

    def _advance(self) -> str:
        token, before = _TOKEN.match(self._source, self._at), self._text
        if token is None or token.lastgroup is None:
            self._fail("a name, a string, a class or an operator")
        self._kind, self._text, self._at = token.lastgroup, token[token.lastgroup], token.end()
        self._kind = self._text if self._kind == "sign" else self._kind
        return before

    def _fail(self, wanted: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        raise ValueError(
            f"expected {wanted} at line {line}, near {self._source[max(0, self._at - 10) : self._at + 20]!r}"
        )

    def _choice(self) -> Node:
        branches = [self._sequence()]
        while self._kind == "|":
            self._advance()
            branches.append(self._sequence())
        return branches[0] if len(branches) == 1 else Node("choice", branches)

    def _sequence(self) -> Node:
        items: list[Node] = []
        while self._kind not in ("|", ")", "rule", "end"):
            if self._kind not in ("*", "+", "?", "count"):
                items.append(self._item())
            elif items:
                items[-1] = self._repeat(items[-1])
            else:
                self._fail("something to repeat")
        return items[0] if len(items) == 1 else Node("sequence", items)

    def _repeat(self, item: Node) -> Node:
        low, comma, high = {"*": "0,", "+": "1,", "?": "0,1"}.get(self._kind, self._text).partition(",")
        most = int(high) if high.strip() else None if comma else int(low)
        if int(low) > min(_LARGEST_COUNT, int(low) if most is None else most):
            self._fail(f"a lower count that is no more than the upper, or than {_LARGEST_COUNT}")
        self._advance()
        return Node("repeat", [item], low=int(low), high=None if most is None or most > _LARGEST_COUNT else most)

    def _item(self) -> Node:
        kind, text = self._kind, self._advance()
        if kind == "(":
            inner = self._choice()
            if self._kind != ")":
                self._fail("a closing parenthesis")
            self._advance()
            return inner
        if kind == "name":
            return Node("rule", text=text)
        if kind == "token":
            return Node("token", text=self._token(text))
        if kind == ".":
            return Node("set", ranges=_complement([]))
        if not re.fullmatch(f"(?:{_CHARACTER})*+", text):
            self._fail("a known escape")
        if kind == "text":
            codes = [_code(character) for character in re.findall(_CHARACTER, text)]
            characters = [Node("set", ranges=_complement(_complement([(code, code)]))) for code in codes]
            return characters[0] if len(characters) == 1 else Node("sequence", characters)
        pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"))
        outside = _complement([(_code(low), _code(high or low)) for low, high in pairs])
        return Node("set", ranges=outside if text.startswith("^") else _complement(outside))

    def _token(self, text: str) -> str:
        name = text.removeprefix("!")
        if not name.startswith("<[") and name not in self._token_ids:
            raise ValueError(f"{name:.60} is not one token of this model. Put it in quotes to match it as text")
        return f"<[{'^' * text.startswith('!')}{name[2:-2] if name.startswith('<[') else self._token_ids[name]}]>"


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(character, character[-1]))


def _complement(ranges: Ranges | list[tuple[int, int]]) -> Ranges:
    """Among the characters that UTF-8 can hold."""
    found, start = [], 0
    for low, high in sorted(
        [*(pair for pair in ranges if pair[0] <= pair[1]), (0xD800, 0xDFFF), (_LAST + 1, _LAST + 1)]
    ):
        if start < low and start <= _LAST:
            found.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(found)


class _Runs:
    """Finds the classes under a star whose every character can only be theirs.

    It follows all pairs of places that one text can reach, in the automaton that ignores where a rule was called from.
    """

    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._edges: dict[tuple[Node, bool], list[tuple[Node, bool]]] = {}  # from a node's entry (False) or exit (True)
        self._loops: dict[Node, Node] = {}
        self._rules = rules
        for node in (node for rule in rules.values() for node in rule.walk()):
            self._connect(node)

    def _connect(self, node: Node) -> None:
        entry, exit = (node, False), (node, True)
        inner = [self._rules[node.text]] if node.kind == "rule" else node.children
        if node.kind == "sequence":
            links = list(
                zip([entry, *((one, True) for one in inner)], [*((one, False) for one in inner), exit], strict=True)
            )
        else:
            links = [link for one in inner for link in ((entry, (one, False)), ((one, True), exit))]
        if node.kind == "repeat":
            links += [(entry, exit)] * (not node.low) + [((inner[0], True), (inner[0], False))] * (node.high != 1)
            if node.high is None and node.low <= 1:
                self._loops |= dict.fromkeys(self._alone(inner[0]), node)
        for source, target in links:
            self._edges.setdefault(source, []).append(target)

    def _alone(self, node: Node) -> Iterator[Node]:
        """The classes that make a whole round of a loop, and are used nowhere else. So it enters no cycle of rules."""
        if node.kind == "set":
            yield node
        elif node.kind == "choice":
            yield from (found for child in node.children for found in self._alone(child))
        elif node.kind == "rule" and self._is_used_once(node.text):
            yield from self._alone(self._rules[node.text])

    def _is_used_once(self, name: str) -> bool:
        uses = sum(node.kind == "rule" and node.text == name for rule in self._rules.values() for node in rule.walk())
        return uses == 1 and name != "root"

    def _next(self, start: tuple[Node, bool]) -> set[Node]:
        return {node for node, is_exit in _reached(start, self._edges) if not is_exit and node.kind in ("set", "token")}

    def found(self) -> set[Node]:
        following: dict[Node | None, set[Node]] = {None: self._next((self._rules["root"], False))}
        seen: set[tuple[Node | None, Node | None]] = set()
        waiting: list[tuple[Node | None, Node | None]] = [(None, None)] if self._loops else []
        work = 0
        while waiting:
            pair = waiting.pop()
            following |= {node: self._next((node, True)) for node in pair if node and node not in following}
            work += len(following[pair[0]]) * len(following[pair[1]])
            if work > _MOST_PAIRS:
                return set()
            waiting += (
                new := {two for two in product(following[pair[0]], following[pair[1]]) if _overlap(*two)} - seen
            )
            seen |= new
        contested = {one for one, other in seen if one is not other}
        return {
            node for node, loop in self._loops.items() if node not in contested and node not in self._next((loop, True))
        }


def _overlap(one: Node, other: Node) -> bool:
    if "token" in (one.kind, other.kind):
        return True
    return any(
        low <= other_high and other_low <= high for low, high in one.ranges for other_low, other_high in other.ranges
    )
