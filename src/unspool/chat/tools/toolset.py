"""A chat's tools: how the template hears of them, and the grammar that holds calls to their schemas."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unspool.backends.tokenizer import Tokenizer, any_of
from unspool.errors import OptionError, suggest
from unspool.sampling.constraints.schema import COMPACT_JSON, closed, parse_schema
from unspool.text.parsers import format_of, hermes
from unspool.text.template import ChatTemplate, Entry

RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")
"""Around a result, under a template that has no form of its own for tools."""

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_PREFACE = (
    "You can call these functions:\n{functions}\n\nTo call one, write:\n{example}\n"
    "Its result comes back in the next message."
)


def _function(tool: Any, index: int) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not re.fullmatch(r"[\w.-]{1,128}", str(function.get("name") or "")):
        raise OptionError(f"tools[{index}] needs a function whose name has only letters, digits, _, - and dots.")
    try:
        schema = json.loads(parse_schema(function.get("parameters") or _NO_ARGUMENTS))
    except (TypeError, ValueError) as error:
        raise OptionError(f"tools[{index}].parameters: {error}") from None
    return {"name": str(function["name"]), "description": str(function.get("description") or ""), "parameters": schema}


class ToolSet:
    """A template that writes no calls in a known form gets the Hermes form, explained in the system prompt."""

    def __init__(self, given: Any, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        if not isinstance(given, list | tuple):
            raise OptionError("tools must be a list of Python functions, or of tools in OpenAI's form.")
        functions = [_function(tool, index) for index, tool in enumerate(given)]
        self._schemas = {function["name"]: function["parameters"] for function in functions}
        if len(self._schemas) < len(functions):
            raise OptionError("Two tools have the same name. Give each its own.")
        self.names = list(self._schemas)
        self._tokenizer = tokenizer
        native = format_of(template.source)
        self.format = native or hermes.HERMES
        self.variables = {"tools": [{"type": "function", "function": f} for f in functions]} if native else {}
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        preface = _PREFACE.format(functions=template.guard(listed), example=hermes.write_call("NAME", {"key": "value"}))
        self.preface = "" if native else preface

    def grammar(self, choice: str, *, several: bool) -> str | None:
        """In Lark. `choice` is auto, none, required or a function's name."""
        form, literal = self.format, self._literal
        if choice == "none":
            return None
        if choice not in ("auto", "required", *self._schemas):
            raise OptionError(f"tool_choice names no tool: {choice!r}.{suggest(choice, self._schemas)}")
        names = [choice] if choice in self._schemas and choice not in ("auto", "required") else list(self._schemas)
        calls = [
            f"{literal(form.before_name + name + form.before_arguments)} arguments_{at} {literal(form.after_arguments)}"
            for at, name in enumerate(names)
        ]
        # The options belong to each schema, and arguments are always an object.
        schemas = [{**closed(self._schemas[name]), "type": "object", "x-guidance": COMPACT_JSON} for name in names]
        more = f"({literal(form.between)} call)*" if several and form.between and choice not in self._schemas else ""
        rest = f"call {more} {literal(form.closing)}"
        if choice != "auto":
            start = f"start: {literal(form.opening)} {rest}"
        elif not form.opening:
            start = f"start: /[^{{](?s:.*)/ | {rest}"
        elif self._tokenizer.added_tokens.get(form.opening) in self._tokenizer.control_ids:
            start = f"start: /(?s:.+)/? ({literal(form.opening)} {rest})?"
        else:
            start = f"start: TEXT | opening {rest}\nopening[lazy]: TEXT {literal(form.opening)}\nTEXT: /(?s:.*)/"
        rules = [f"arguments_{at}: %json {json.dumps(schema)}" for at, schema in enumerate(schemas)]
        return "\n".join([start, "call: " + " | ".join(calls), *rules])

    def _literal(self, text: str) -> str:
        """A grammar matches a control token only by its id."""
        controls = {
            word: token for word, token in self._tokenizer.added_tokens.items() if token in self._tokenizer.control_ids
        }
        parts = filter(None, re.split(f"({any_of(word for word in controls if word in text)})", text))
        return " ".join(f"<[{controls[part]}]>" if part in controls else json.dumps(part) for part in parts)


def parsed_arguments(arguments: Any) -> Any:
    """OpenAI keeps arguments as text, and templates want an object."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments)
    return arguments


def for_template(entry: Entry, extra: Mapping[str, Any], template: ChatTemplate) -> Entry:
    """Add a message's name, calls or call id in the form that its template can write."""
    calls = [
        {
            "type": "function",
            **call,
            "function": {**call["function"], "arguments": parsed_arguments(call["function"]["arguments"])},
        }
        for call in extra.get("tool_calls", ())
    ]
    if format_of(template.source):
        return {**entry, **template.guard({**extra, **({"tool_calls": calls} if calls else {})})}
    if entry["role"] == "tool":
        return {"role": "user", "content": entry["content"].join(RESULT_TAGS)}
    written = [hermes.write_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    content = "\n".join(filter(None, [entry["content"], *map(template.guard, written)]))
    return {**entry, **template.guard({key: extra[key] for key in extra.keys() & {"name"}}), "content": content}
