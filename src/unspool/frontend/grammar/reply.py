"""From a request to its compiled constraint."""

import json
import re
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress

import regex

from unspool.backends.tokenizer import Tokenizer
from unspool.errors import OptionError
from unspool.families.base.formats import CUSTOM_GRAMMAR, MARKER, NAME, Frame
from unspool.frontend.grammar import custom
from unspool.frontend.grammar.arguments import ArgumentGrammar
from unspool.frontend.grammar.lark import ANY_TEXT, LarkWriter, either, quoted
from unspool.frontend.request.options import Options
from unspool.frontend.request.request import Prompt, ToolChoice
from unspool.sampling.constraints.grammar import Source, check_size, source_of
from unspool.sampling.constraints.matcher import Constraint
from unspool.sampling.constraints.normalize import normalize

_SPACE = r"(/[ \n]/){0,2}"
_FAULTS = {"patternProperties": "patternProperty", "pattern": "regex|lookaround", "multipleOf": "multipleOf"}
_FAULTS |= dict.fromkeys(("minLength", "maxLength"), "fuel")
"""Keywords that the compiler supports only in part, each with what it says then."""
_NUM_RECENT = 8
_RECENT: weakref.WeakKeyDictionary[Tokenizer, dict[str, tuple[Constraint, list[str]]]] = weakref.WeakKeyDictionary()
"""Unused constraints with tools, since an agent sends the same tools at every step."""


def compile_constraint(prompt: Prompt, options: Options, tokenizer: Tokenizer) -> tuple[Constraint | None, list[str]]:
    """Also returns the schemas' keywords that it does not enforce."""
    if not prompt.tools:
        return _compiled(prompt, options, tokenizer) if options.constraint else (None, [])
    own = options.constraint and getattr(options, options.constraint), options.strict, options.reasoning_budget < 0
    key = repr((prompt.tools, prompt.layout, prompt.prefill, options.constraint, own))
    recent = _RECENT.get(tokenizer, {})
    constraint, relaxed = found = recent.get(key) or _compiled(prompt, options, tokenizer)
    _RECENT[tokenizer] = dict([*(pair for pair in recent.items() if pair[0] != key), (key, found)][-_NUM_RECENT:])
    return constraint.fork(), relaxed.copy()


def _compiled(prompt: Prompt, options: Options, tokenizer: Tokenizer) -> tuple[Constraint, list[str]]:
    kind = options.constraint or "tools"
    without: list[str] = []
    while True:
        parts, relaxed = _sources(prompt, options, tokenizer, without)
        try:
            return Constraint.compile(kind, parts, tokenizer, prompt.prefill), sorted(relaxed)
        except OptionError as error:
            faults = [key for key, sign in _FAULTS.items() if key not in without and re.search(sign, str(error))]
            if prompt.tools and "grammar" not in without:
                faults += ["grammar" for schema in prompt.tools.schemas.values() if CUSTOM_GRAMMAR in schema]
            if not faults or not (options.json_schema or prompt.tools):
                raise
            without.append(faults[0])


def _sources(
    prompt: Prompt, options: Options, tokenizer: Tokenizer, without: Collection[str]
) -> tuple[dict[str, Source], set[str]]:
    parts, relaxed = dict[str, Source](), set[str]()
    if (kind := options.constraint) and not (prompt.tools and prompt.tools.is_required):
        check_size(kind, value := getattr(options, kind))
        if kind == "json_schema":
            given = json.loads(value)
            value, found = normalize(given, without)
            value = {**value, "x-guidance": given["x-guidance"]} if value and "x-guidance" in given else value
            relaxed |= _allowed(found, "json_schema", strict=options.strict)
        parts["answer"] = source_of(kind, value, tokenizer)
    layout = prompt.layout
    if not prompt.tools and not (layout and (layout.reasoning or layout.format.answer_openings)):
        return parts, relaxed
    grammar = _ReplyGrammar(prompt, tokenizer, has_answer=bool(parts), has_budget=options.reasoning_budget >= 0)
    calls = grammar.arguments(prompt.tools, without, strict=options.strict) if prompt.tools else {}
    return {"reply": {"format": "lark", "text": grammar.text(calls)}, **parts}, relaxed | grammar.relaxed


def _allowed(relaxed: Collection[str], what: str, *, strict: bool) -> set[str]:
    if strict and relaxed:
        raise OptionError(
            f"The {what} is strict, but {', '.join(sorted(relaxed))} cannot be enforced. Remove that, or strict."
        )
    return set(relaxed)


class _ReplyGrammar:
    """Writes the Lark grammar of one reply, for the formats of its prompt."""

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer, *, has_answer: bool, has_budget: bool) -> None:
        assert prompt.layout is not None
        self.relaxed: set[str] = set()
        self._writer, self._layout, self._tools = LarkWriter(tokenizer), prompt.layout, prompt.tools
        self._has_answer, self._has_budget = has_answer, has_budget
        self._openings = () if prompt.prefill else prompt.layout.format.answer_openings

    def arguments(self, tools: ToolChoice, without: Collection[str], *, strict: bool) -> dict[str, str]:
        """By name, the rule for each tool's arguments. One whose schema nothing fits cannot be called."""
        rules = {}
        for name, given in tools.schemas.items():
            schema, relaxed = normalize(given, without)
            text = ""
            if CUSTOM_GRAMMAR in given and "grammar" not in without:
                with suppress(ValueError, LookupError, TypeError, regex.error):
                    in_json = tools.format.notation.strings != "raw"
                    text = custom.embed(given[CUSTOM_GRAMMAR], self._writer, in_json=in_json)
            relaxed |= {"grammar"} if CUSTOM_GRAMMAR in given and not text else set()
            grammar = ArgumentGrammar(self._writer, tools.format, schema, text)
            if rule := grammar.rule():
                rules[name] = rule
            self.relaxed |= _allowed(relaxed | grammar.relaxed, f"tool {name}", strict=strict or name in tools.strict)
        if not rules:
            raise OptionError(
                "The tools' parameters fit no object, so none can be called. Give each a schema of type object."
            )
        return rules

    def text(self, arguments: Mapping[str, str]) -> str:
        writer, block = self._writer, self._layout.reasoning
        heads = self._tools.format.first if self._tools else ()
        unthinking = [writer.lead(block.before)] if block and not self._layout.is_open else []
        after = self._body(heads, arguments, [])
        if block is None:
            return writer.text(after)
        thinking = f"{self._opening(block)} {self._reasoning(block, arguments, writer.rule(after))}"
        return writer.text(
            thinking if self._layout.is_open else either([thinking, self._body(heads, arguments, unthinking)])
        )

    def _opening(self, block: Frame) -> str:
        writer = self._writer
        may_be_text = self._tools and not (self._tools.is_required or self._has_answer or self._openings)
        if self._layout.is_open:
            return ""
        if may_be_text and writer.lead(block.before) == block.before:  # only the whole opening rules free text out
            return writer.lexeme(rf"/\s{{0,2}}/ {quoted(block.before)}")
        return f"{_SPACE if self._tools else ''} {writer.literal(block.before)}"

    def _reasoning(self, block: Frame, arguments: Mapping[str, str], after: str) -> str:
        """Free text, the block's closing, and `after`. A call in that text is held to its schema, and may end it."""
        writer, tools, name = self._writer, self._tools, self._writer.new_name()
        text, rest = writer.text_before(block.after)
        ways = [f"{text} {writer.literal(rest)} {_SPACE} {after}"]
        if not tools or not tools.format.may_follow_text or self._layout.format.answer_openings:
            return ways[0]
        for head in map(str.lstrip, tools.format.first):
            lead = writer.lead(head)
            if self._has_budget:  # which may close the block at any token
                end = either(quoted(closing.strip()) for closing in tools.format.closing)
                ways.append(writer.lexeme(rf"{ANY_TEXT} {quoted(lead)} {ANY_TEXT} {end} /\s*/"))
                continue
            text, rest = writer.text_before(head)
            if MARKER.search(lead):  # a marker alone is no call yet
                text, rest = writer.rule(writer.lexeme(f"{ANY_TEXT} {quoted(lead)}"), "[lazy]"), head.removeprefix(lead)
            closed = f"{writer.literal(block.after)} {_SPACE} {f'{after}?' if tools.allows_several else ''}"
            ways.append(rf"{text} {self._calls([rest], arguments)} ({closed} | /[^\s<\[]/ {name})?")
            ways += [rf"{text} /[^\w.-]/ {name}"] if rest.startswith(NAME) else []
        writer.define(name, either(ways))
        return name

    def _body(self, heads: tuple[str, ...], arguments: Mapping[str, str], excluded: list[str]) -> str:
        """All after the reasoning. Free text does not start with one of `excluded`."""
        writer, tools, form = self._writer, self._tools, self._layout.format
        opening = either(map(writer.literal, self._openings)) if self._openings else ""
        calls = (
            [f"{_SPACE} {self._calls([head if self._openings else head.lstrip() for head in heads], arguments)}"]
            if tools
            else []
        )
        if tools and tools.is_required:
            return calls[0]
        if self._has_answer:
            return either([f"{opening} @answer", *calls])
        assert tools is not None
        bare = [head.lstrip() for head in heads]
        if self._openings:
            endings = [writer.lexeme(ANY_TEXT)]
            for text, rest in map(writer.text_before, form.answer_closings):
                endings.append(f"{text} {writer.literal(rest)} ({calls[0]} | {opening} {writer.lexeme(ANY_TEXT)})?")
            return either([f"{opening} {either(endings)}", *calls])
        if not tools.format.may_follow_text:
            lead = writer.lead(bare[0])
            rest = self._calls([head.removeprefix(lead) for head in bare], arguments)
            start = writer.lexeme(rf"/\s{{0,2}}/ {quoted(lead)}") if lead else ""
            return either([writer.lexeme(writer.text_unless([*excluded, lead])), f"{start} {rest}"])
        free = writer.text_unless(excluded)
        endings = [writer.lexeme(free)]
        for pattern in [*bare, *form.answer_closings]:
            text, rest = writer.text_before(pattern, excluded=excluded)
            endings.append(f"{text} {self._calls([rest], arguments) if pattern in bare else writer.literal(rest)}")
        return either(endings)

    def _calls(self, heads: list[str], arguments: Mapping[str, str]) -> str:
        assert self._tools is not None
        writer, form = self._writer, self._tools.format

        def one(patterns: Collection[str]) -> str:
            """What stands before the name is written once, and not for each tool."""
            rests: dict[str, list[str]] = {}
            for lead, _, rest in (head.partition(NAME) for head in patterns):
                rests.setdefault(lead, []).append(rest)
            return writer.rule(either(f"{writer.literal(lead)} {named(own)}" for lead, own in rests.items()))

        def named(rests: list[str]) -> str:
            alternatives = []
            for name, rule in arguments.items():
                slots = {NAME: writer.rule(writer.plain(name))}
                after = writer.rule(either(writer.literal(rest, slots) for rest in rests))
                alternatives.append(f"{slots[NAME]} {after} {rule}")
            return writer.rule(either(alternatives))

        more = f"{one(form.following)}*" if form.following and self._tools.allows_several else ""
        return writer.rule(f"{one(heads)} {more} {either(map(writer.literal, form.closing))} {_SPACE}")
