"""The prompts that settings are tried on, and the replies to them."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from unspool._utils import files, tables
from unspool._utils.strings import checked_text
from unspool.chat.message import Message, parse_messages
from unspool.chat.storage import importing
from unspool.errors import InputError, UnspoolWarning
from unspool.sampling.constraints.schema import parse_schema

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "data").glob("*.jsonl"))}
LABEL = re.compile(r"^[ \t]*([^\W\d][\w'-]*(?: [\w'-]+)?)[:：]", re.MULTILINE)
_QUESTIONS = ("instruction", "question", "query", "input")
_ASKED = ("prompt", "messages", *importing.SHAREGPT_KEYS, *_QUESTIONS)
_CONTEXTS = ("input", "context")
_REFERENCES = ("reference", "completion", "output", "answer", "response", "target", "expected", "ideal")
"""The first of these that a case has gives its references. Each may be plural or numbered."""
_TASK_FIELDS = ("tools", "schema", "fields", "calls", "pattern", "rubric")
_ALWAYS_READ = (
    *_TASK_FIELDS, "id", "source", "system", "regex", "functions", "json_schema", "tool_calls", "tool_call",
    "expected_calls",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """A prompt or a list of messages that settings are tried on, with what a right reply is."""

    prompt: str | None
    messages: list[dict[str, Any]] | None
    references: tuple[str, ...]
    tools: list[dict[str, Any]] | None = None
    """In OpenAI's form."""
    schema: dict[str, Any] | None = None
    """The JSON Schema that the reply should fit."""
    fields: dict[str, Any] | None = None
    """The values that a JSON reply should have."""
    calls: list[dict[str, Any]] | None = None
    """The right tool calls, each with its `name` and perhaps its `arguments`."""
    pattern: str | None = None
    """A regular expression that a right reply contains."""
    rubric: str | None = None
    """What a judge is asked of the reply."""
    id: str | None = field(default=None, compare=False)
    """The user's name for it, which outputs.csv repeats."""

    @property
    def task(self) -> dict[str, Any]:
        """Those of the fields from `tools` to `rubric` that it has."""
        return {name: value for name in _TASK_FIELDS if (value := getattr(self, name)) is not None}

    @cached_property
    def text(self) -> str:
        """The prompt, or the messages as a plain transcript."""
        if self.prompt is not None:
            return self.prompt
        return "".join(f"{m['role'].capitalize()}: {m['content']}\n" for m in self.messages or ()) + "Assistant: "

    @property
    def asked(self) -> str:
        """The prompt, or the last message."""
        return self.prompt or str((self.messages or [{}])[-1].get("content") or "")

    @property
    def expected(self) -> str:
        """What a right reply is, as reports show it."""
        shaped = self.calls or self.fields
        return " | ".join(self.references) or (json.dumps(shaped, ensure_ascii=False) if shaped else self.pattern or "")

    @cached_property
    def speakers(self) -> list[str]:
        """The names in a dialogue that the reply should go on with, the last one last. Empty for other cases."""
        names = list(reversed(dict.fromkeys(reversed(LABEL.findall(self.prompt or "")))))
        takes_turns = not self.references or any(set(LABEL.findall(text)) & set(names) for text in self.references)
        return names if len(names) > 1 and takes_turns else []


class Output(NamedTuple):
    """A generated reply, as it goes from a generator to the metrics."""

    text: str
    logprob: float | None = None
    """The generating model's mean log-probability for its tokens."""
    calls: tuple[tuple[str, str], ...] = ()
    """Each tool call's name, and its arguments as JSON text."""
    cuts: tuple[str, ...] = ()
    """It has "reply" if it was ended by its length, and "context" if some of its prompt or text left the window."""

    @property
    def shown(self) -> str:
        """With its tool calls."""
        return "\n".join([self.text] * bool(self.text) + [f"{name}({arguments})" for name, arguments in self.calls])


def read_cases(source: files.StrPath | Iterable[Mapping[str, Any] | Case], *, as_chat: bool = False) -> list[Case]:
    """From a file, a shipped set's name, or dictionaries. With `as_chat`, a raw prompt becomes a user's message."""
    if isinstance(source, str | os.PathLike):
        if (path := SHIPPED.get(source, source) if isinstance(source, str) else source) is not source:
            files.warn_if_file(str(source), "the cases that come with Unspool")
        records = tables.read_file(path, ("prompt", "messages", *_QUESTIONS, "conversations", "label"))
    else:
        records = [(f"Case {number}", case) for number, case in enumerate(source, 1)]
    if not records:
        raise InputError("There are no cases. Give at least one prompt.")
    records = [(where, _with_labelled_text(record)) for where, record in records]
    cases = [_case(where, record, as_chat=as_chat) for where, record in records]
    if unread := sorted({key for _, record in records for key in _unread(record)}):
        message = f"These fields of the cases are not read, so the model does not see them: {', '.join(unread)}."
        warnings.warn(message, UnspoolWarning, stacklevel=3)
    return cases


def _with_labelled_text(record: Any) -> Any:
    """A `text` with its `label`, as data sets for classification have them, is a question with its answer."""
    if not isinstance(record, Mapping) or not {"text", "label"} <= record.keys() or record.keys() & set(_ASKED):
        return record
    return {{"text": "question", "label": "answer"}.get(key, key): value for key, value in record.items()}


def _unread(record: Mapping[str, Any] | Case) -> list[str]:
    if isinstance(record, Case):
        return []
    given = [str(key) for key, value in record.items() if value not in (None, "", [])]
    asked = next((key for key in _ASKED if key in given), None)
    read = {asked, *_ALWAYS_READ, *(_CONTEXTS if asked in _QUESTIONS else ())}
    return [key for key in given if key not in read and not re.fullmatch(rf"({'|'.join(_REFERENCES)})s?[ _]*\d*", key)]


def _case(where: str, record: Any, *, as_chat: bool) -> Case:
    if isinstance(record, Case):
        if as_chat and record.prompt is not None:
            return replace(record, prompt=None, messages=[{"role": "user", "content": record.prompt}])
        return record
    try:
        if not isinstance(record, Mapping) or (record.get("prompt") and record.get("messages")):
            raise InputError("a case needs either a prompt or messages.")
        references, task = _references(record), _task(record)
        task["id"] = None if record.get("id") is None else str(record["id"])
        system = checked_text(record.get("system") or "", "system")
        if record.get("prompt") and not (task["tools"] or as_chat):
            prompt = checked_text(record["prompt"], "prompt")
            return Case(f"{system}\n\n{prompt}" if system else prompt, None, references, **task)
        asked = [{"role": "user", "content": record["prompt"]}] if record.get("prompt") else _messages(record)
        messages = parse_messages(asked)
        if len(messages) > 1 and (last := messages[-1]).role == "assistant":
            if last.calls and task["calls"] is None:
                task["calls"] = list(map(_call, messages.pop().calls))
            elif last.content.strip() and not references:
                references = (messages.pop().content,)
        if system and not any(one.role == "system" and one.content == system for one in messages):
            messages.insert(0, Message("system", system))
        return Case(None, [message.as_dict() for message in messages], references, **task)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _task(record: Mapping[str, Any]) -> dict[str, Any]:
    calls = _structured(record, "tool_calls", "tool_call", "calls", "expected_calls")
    tools, schema = _structured(record, "tools", "functions"), _structured(record, "json_schema", "schema")
    answers = (record.get(name) for name in ("expected", "answer", "target", "ideal"))
    fields = _structured(record, "fields") or next((one for one in answers if isinstance(one, Mapping)), None)
    try:
        schema = None if schema is None else json.loads(parse_schema(schema))
    except (TypeError, ValueError) as error:
        raise InputError(f"schema: {error}") from None
    pattern = record.get("regex") or record.get("pattern")
    return {
        "tools": list(_listed(tools)) if tools else None,
        "schema": schema,
        "fields": dict(fields) if isinstance(fields, Mapping) else None,
        "calls": None if calls is None else list(map(_call, _listed(calls))),
        "pattern": pattern if isinstance(pattern, str) else None,
        "rubric": "\n".join(map(str, _listed(record["rubric"]))) if record.get("rubric") else None,
    }


def _structured(record: Mapping[str, Any], *keys: str) -> Any:
    """A list or an object, also as JSON in a table's cell. Other text is a column that means something else."""
    for key in keys:
        value = record.get(key)
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            return files.parse_json(value, key)
        if isinstance(value, Mapping | list | tuple | type):
            return value
        if key == "tool_call" and value:
            return [value]
    return None


def _call(given: Any) -> dict[str, Any]:
    """From a name, from a name with arguments, or from OpenAI's form."""
    call = given.get("function", given) if isinstance(given, Mapping) else {"name": given}
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise InputError(f'a tool call needs a name, like {{"name": "f", "arguments": {{}}}}, not {given!r:.60}.')
    arguments = _structured(call, "arguments", "parameters", "args")
    return {"name": call["name"].strip()} | ({} if arguments is None else {"arguments": arguments})


def _references(record: Mapping[str, Any]) -> tuple[str, ...]:
    for name in _REFERENCES:
        keys = [key for key in record if re.fullmatch(rf"{name}s?[ _]*\d*", str(key)) and record[key] is not None]
        values = [(key, one) for key in keys for one in _listed(record[key])]
        if name != "reference" and not all(isinstance(one, str | int | float) for _, one in values):
            continue  # a column that means something else
        if found := tuple(text for key, one in values if (text := _text(one, key)).strip()):
            return found
    return ()


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any, key: str) -> str:
    return json.dumps(value) if isinstance(value, int | float | dict) else checked_text(value, key)


def _messages(record: Mapping[str, Any]) -> Any:
    """OpenAI's or ShareGPT's; or an instruction or a question, as the user's message."""
    for key in ("messages", "conversations"):
        if isinstance(record.get(key), str) and record[key]:  # a table's cell
            record = {**record, key: files.parse_json(record[key], key)}
    if messages := record.get("messages") or importing.from_sharegpt(record):
        return messages
    asked = next((key for key in _QUESTIONS if record.get(key)), None)
    if asked is None:
        raise InputError(
            "a case needs either a prompt or messages, an instruction or a question, or a text and a label."
        )
    if isinstance(record[asked], list):  # as in OpenAI's evals
        return record[asked]
    parts = [_text(record[key], key) for key in dict.fromkeys([asked, *_CONTEXTS]) if record.get(key) not in (None, "")]
    return [{"role": "user", "content": "\n\n".join(parts)}]
