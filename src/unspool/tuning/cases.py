"""The prompts that settings are tried on."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unspool._utils import files, tables
from unspool._utils.strings import checked_text
from unspool.chat import importing
from unspool.chat.message import parse_messages
from unspool.errors import InputError

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "data").glob("*.jsonl"))}
LABEL = re.compile(r"^[ \t]*([^\W\d][\w'-]*(?: [\w'-]+)?)[:：]", re.MULTILINE)
_QUESTIONS = ("instruction", "question", "query", "input")
_CONTEXTS = ("input", "context")
_REFERENCES = ("reference", "completion", "output", "answer", "response", "target", "expected", "ideal")
"""The first of these that a case has gives its references. Each may be plural or numbered."""


@dataclass(frozen=True)
class Case:
    """A prompt or a list of messages that settings are tried on, with any reference answers."""

    prompt: str | None
    messages: list[dict[str, Any]] | None
    references: tuple[str, ...]

    @cached_property
    def text(self) -> str:
        """The prompt, or the messages as a plain transcript."""
        if self.prompt is not None:
            return self.prompt
        return "".join(f"{m['role'].capitalize()}: {m['content']}\n" for m in self.messages or ()) + "Assistant: "

    @cached_property
    def speakers(self) -> list[str]:
        """The names in a dialogue that the reply should go on with, the last one last. Empty for other cases."""
        names = list(reversed(dict.fromkeys(reversed(LABEL.findall(self.prompt or "")))))
        takes_turns = not self.references or any(set(LABEL.findall(text)) & set(names) for text in self.references)
        return names if len(names) > 1 and takes_turns else []


def read_cases(source: files.StrPath | Iterable[Mapping[str, Any] | Case]) -> list[Case]:
    """From a file, a shipped set's name, or dictionaries."""
    if isinstance(source, str | os.PathLike):
        path = source if os.path.exists(source) else SHIPPED.get(str(source), source)
        records = tables.read_file(path, ("prompt", "messages", *_QUESTIONS, "conversations"))
    else:
        records = [(f"Case {number}", case) for number, case in enumerate(source, 1)]
    if not records:
        raise InputError("There are no cases. Give at least one prompt.")
    return [_case(where, record) for where, record in records]


def _case(where: str, record: Any) -> Case:
    if isinstance(record, Case):
        return record
    try:
        if not isinstance(record, Mapping) or (record.get("prompt") and record.get("messages")):
            raise InputError("a case needs either a prompt or messages.")
        references = _references(record)
        if record.get("prompt"):
            return Case(checked_text(record["prompt"], "prompt"), None, references)
        messages = parse_messages(_messages(record), from_files=False)
        if not references and len(messages) > 1 and messages[-1].role == "assistant" and messages[-1].content.strip():
            references = (messages.pop().content,)
        return Case(None, [message.as_dict() for message in messages], references)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _references(record: Mapping[str, Any]) -> tuple[str, ...]:
    for name in _REFERENCES:
        keys = [key for key in record if re.fullmatch(rf"{name}s?[ _]*\d*", key) and record[key] is not None]
        values = [(key, one) for key in keys for one in _listed(record[key])]
        if name != "reference" and not all(isinstance(one, str | int | float) for _, one in values):
            continue  # a column that means something else
        if found := tuple(text for key, one in values if (text := _text(one, key)).strip()):
            return found
    return ()


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any, key: str) -> str:
    return json.dumps(value) if isinstance(value, int | float) else checked_text(value, key)


def _messages(record: Mapping[str, Any]) -> Any:
    """OpenAI's or ShareGPT's; or an instruction or a question, as the user's message."""
    for key in ("messages", "conversations"):
        if isinstance(record.get(key), str) and record[key]:  # a table's cell
            record = {**record, key: files.parse_json(record[key], key)}
    if messages := record.get("messages") or importing.from_sharegpt(record):
        return messages
    asked = next((key for key in _QUESTIONS if record.get(key)), None)
    if asked is None:
        raise InputError("a case needs either a prompt or messages, or an instruction or a question.")
    if isinstance(record[asked], list):  # as in OpenAI's evals
        return record[asked]
    parts = [_text(record[key], key) for key in dict.fromkeys([asked, *_CONTEXTS]) if record.get(key) not in (None, "")]
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    return [*system, {"role": "user", "content": "\n\n".join(parts)}]
