"""The grammar of a call's arguments: held to a normalized schema, in a family's notation, each once in any order."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from unspool.families.base.formats import KEY, KINDS, Containers, Frame, Notation, ToolFormat, kind_of
from unspool.frontend.grammar.lark import ANY_TEXT, NOTHING, LarkWriter, either, quoted
from unspool.sampling.constraints.normalize import TYPES, references
from unspool.sampling.constraints.schema import COMPACT_JSON
from unspool.text.parsers.schemas import branches, kinds_of

_TRACKED = 64  # keys, which are bits of a rule's parameter
_LONGEST_MINIMUM = 256  # characters of a raw string, past which a mask costs more than llguidance allows
_BARE = Frame("", "")
_PYTHON = Notation(
    dict.fromkeys(KINDS, Frame(f"{KEY}: ", "")),
    ", ",
    "python",
    Containers(Frame("{", "}"), Frame("[", "]"), dict.fromkeys(KINDS, _BARE)),
)
"""Inside an argument, where a key is quoted. It takes in JSON too."""
_QUOTE = quoted('"')
_CONSTANTS = {True: "True", False: "False", None: "None"}


class ArgumentGrammar:
    """Writes the rules for one tool."""

    def __init__(self, writer: LarkWriter, form: ToolFormat, schema: Any, text: str = "") -> None:
        """`text` names the rule for a custom tool's one string."""
        self.relaxed: set[str] = set()
        """Keywords that this notation cannot be held to."""
        self._writer, self._format, self._notation, self._schema = writer, form, form.notation, schema
        self._text = text
        self._definitions = schema.get("$defs", {}) if isinstance(schema, dict) else {}
        self._containers: dict[Hashable, str] = {}

    def rule(self) -> str | None:
        """None if no object fits the schema."""
        braces, bodies = self._notation.braces, []
        for kind, schema in self._branches(self._schema):
            if kind != "object":
                continue
            if braces and (not schema.get("properties") or schema.keys() & {"enum", "minProperties", "maxProperties"}):
                bodies.append(self._json(schema | {"type": ["object"]}))
            elif (members := self._members(schema, self._notation)) is not None:
                before, after = braces or _BARE
                bodies.append(f"{self._writer.plain(before)} {members} {self._writer.plain(after)}")
        return self._writer.rule(either(bodies)) if bodies else None

    def _branches(self, schema: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each kind of value that fits, with the plain schema that allows it."""
        for plain in branches([schema], self._schema):
            yield from ((kind, plain) for kind in KINDS if kind in kinds_of(plain))

    def _json(self, schema: Any) -> str:
        needed, waiting = dict[str, Any](), references(schema := {k: v for k, v in schema.items() if k != "$defs"})
        while waiting:
            name = waiting.pop()
            needed[name] = self._definitions[name]
            waiting |= references(needed[name]) - needed.keys()
        spacing = {"item_separator": ",", "key_separator": ":"} if self._notation.separator == "," else {}
        definitions = {"$defs": dict(sorted(needed.items()))} if needed else {}
        return self._writer.rule(f"%json {json.dumps(schema | definitions | {'x-guidance': COMPACT_JSON | spacing})}")

    def _members(self, schema: Mapping[str, Any], notation: Notation) -> str | None:
        writer, required = self._writer, schema.get("required", [])
        self.relaxed |= schema.keys() & {"enum", "patternProperties", "minProperties", "maxProperties"}
        fields = {
            key: self._field(self._key(key, schema, notation), one, notation.fields, notation)
            for key, one in schema.get("properties", {}).items()
        }
        if not all(fields[key] for key in required):
            return None
        keys = [*required, *(key for key in fields if fields[key] and key not in required)]
        others = (
            schema.get("additionalProperties", True)
            or "patternProperties" in schema
            or schema["additionalProperties"] == {}
        )
        name = (
            writer.lexeme(r"/[\w.-]{1,128}/" + (f" & ~{either(map(quoted, fields))}" if fields else ""))
            if others
            else ""
        )
        repeatable = [fields[key] for key in keys[_TRACKED:]]
        repeatable += [self._field(self._quoted(name, notation), others, notation.fields, notation)] if others else []
        self.relaxed |= {"required"} if len(required) > _TRACKED else set()

        rest, separator = writer.new_name(), writer.literal(notation.separator)
        steps = [
            (fields[key], f"{1 << bit:#x}", f"set_bit({bit}) %if bit_clear({bit})")
            for bit, key in enumerate(keys[:_TRACKED])
        ]
        steps += [(field, "0x0", "_") for field in repeatable if field]
        if not steps:
            return NOTHING
        end = f"{NOTHING} %if is_ones([0:{min(len(required), _TRACKED)}])" if required else NOTHING
        writer.define(
            f"{rest}::_", " | ".join([end, *(f"{separator} {field} {rest}::{then}" for field, _, then in steps)])
        )
        return writer.rule(
            " | ".join([*(f"{field} {rest}::{bits}" for field, bits, _ in steps), *[NOTHING] * (not required)])
        )

    def _key(self, key: str, schema: Mapping[str, Any], notation: Notation) -> str:
        text = quoted(key)[1:-1] if notation.strings == "json" or notation is _PYTHON else key
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        return self._quoted(self._writer.plain(text) if is_closed else quoted(text), notation)

    @staticmethod
    def _quoted(key: str, notation: Notation) -> str:
        return either(f"{quoted(mark)} {key} {quoted(mark)}" for mark in "'\"") if notation is _PYTHON else key

    def _field(self, key: str, schema: Any, frames: Mapping[str, Frame], notation: Notation) -> str | None:
        """One value with what stands around it."""
        writer, slots, bodies = self._writer, {KEY: key}, []
        options = list(self._branches(schema))
        if notation.strings == "json":
            options = [("number", schema if isinstance(schema, dict) else {})] if options else []
        # Where nothing tells them apart, a string of any text already spells every other value.
        elif notation.strings == "raw" and any(kind == "string" and not one.keys() - {"type"} for kind, one in options):
            options = [
                (kind, one)
                for kind, one in options
                if kind == "string" or frames[kind] != frames["string"] or self._is_marked(kind)
            ]
        for kind, one in options:
            before, after = frames[kind]
            if self._text and not (notation.strings == "raw" and self._text.isupper()):
                value = self._text if notation.strings == "raw" else f"{_QUOTE} {self._text} {_QUOTE}"
            elif kind == "string" and notation.strings == "raw":
                value, after = writer.value_before(after, self._format, self._text or self._raw_string(one))
            else:
                value = self._json(one) if notation.strings == "json" else self._value(kind, one, notation)
            if value:
                bodies.append(f"{writer.literal(before, slots)} {value} {writer.literal(after, slots)}")
        return writer.rule(either(bodies)) if bodies else None

    def _is_marked(self, kind: str) -> bool:
        return kind in ("array", "object") and isinstance(self._notation.nested, Containers)

    def _value(self, kind: str, schema: dict[str, Any], notation: Notation) -> str:
        if kind in ("array", "object") and notation.nested != "json":
            return self._container(kind, schema, _PYTHON if notation.nested == "python" else notation)
        types = [own for own in schema.get("type", TYPES) if own.replace("integer", "number") == kind]
        as_json = self._json(schema | {"type": types})
        if kind == "string":
            body = _string(schema)
            text = r"/([^'\\]|\\.)*/" if body == ANY_TEXT else rf"({body}) & /[^'\\]*/"
            return (
                as_json
                if schema.keys() & {"format", "allOf"}
                else either([as_json, self._writer.lexeme(f'"\'" ({text}) "\'"')])
            )
        if kind in ("boolean", "null") and notation.nested != "json":
            values = [
                one
                for one in _CONSTANTS
                if kind_of(one) == kind and any(one is own for own in schema.get("enum", [one]))
            ]
            words = [json.dumps(one) for one in values]
            if notation.strings == "python" or notation.nested == "python" or kind == "null":
                words += [_CONSTANTS[one] for one in values]
            return either(map(self._writer.plain, words))
        return as_json

    def _container(self, kind: str, schema: dict[str, Any], notation: Notation) -> str:
        writer, key = self._writer, (id(schema), kind, notation is _PYTHON)
        names = self._containers if schema else writer.shared  # the rules for any value serve all tools
        if key not in names:
            names[key] = writer.new_name()
            assert isinstance(notation.nested, Containers)
            before, after = getattr(notation.nested, kind)
            inner = (
                self._members(schema, notation) if kind == "object" else self._items(schema, notation.nested, notation)
            )
            writer.define(names[key], f"{writer.literal(before)} {inner or NOTHING} {writer.literal(after)}")
        return names[key]

    def _items(self, schema: Mapping[str, Any], own: Containers, notation: Notation) -> str:
        self.relaxed |= schema.keys() & {"enum"}
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        *leading, other = (
            self._field("", one, own.items, notation)
            for one in [*schema.get("prefixItems", ()), schema.get("items", True)]
        )
        items, separator = [*leading, other][:high], self._writer.literal(notation.separator)
        text, most = "", "" if high is None else high - len(items)
        if other and len(items) > len(leading) and most != 0:
            text = f"({separator} {other}){{{max(0, low - len(items))},{most}}}"
        for at, item in reversed(list(enumerate(items))):
            text = f"({separator * bool(at)} {item} {text}){'?' * (at >= low)}" if item else ""
        return text

    def _raw_string(self, schema: Mapping[str, Any]) -> str:
        self.relaxed |= schema.keys() & {"format", "allOf"}
        if schema.get("minLength", 0) > _LONGEST_MINIMUM:
            self.relaxed.add("minLength")
            schema = {**schema, "minLength": 0}
        return _string(schema)


def _string(schema: Mapping[str, Any]) -> str:
    """The text itself, with no quotes."""
    parts = []
    if "enum" in schema:
        parts.append(either(quoted(value) for value in schema["enum"] if isinstance(value, str)))
    if schema.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if "pattern" in schema:
        parts.append(_searching(schema["pattern"]))
    return " & ".join(parts) or ANY_TEXT


def _searching(pattern: str) -> str:
    """JSON Schema's patterns match anywhere unless they are anchored, and their classes are ASCII."""
    spellings = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
    pieces = [spellings.get(piece, piece) for piece in re.findall(r"(?s)\\.|.", pattern)]
    is_start, is_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    loose = "" if "|" in pieces and (is_start or is_end) else "(?s:.*)"
    return f"/{loose * (not is_start)}(?:{''.join(pieces[is_start : len(pieces) - is_end])}){loose * (not is_end)}/"
