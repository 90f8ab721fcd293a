"""The prompts that settings are tried on."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unspool._utils import files, tables
from unspool.chat.message import checked_text, parse_messages
from unspool.errors import InputError

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "data").glob("*.jsonl"))}
LABEL = re.compile(r"^[ \t]*([^\W\d][\w'-]*(?: [\w'-]+)?)[:：]", re.MULTILINE)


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
        records = tables.read_file(path, ("prompt", "messages"))
    else:
        records = [(f"Case {number}", case) for number, case in enumerate(source, 1)]
    if not records:
        raise InputError("There are no cases. Give at least one prompt.")
    return [_case(where, record) for where, record in records]


def _case(where: str, record: Any) -> Case:
    if isinstance(record, Case):
        return record
    try:
        if not isinstance(record, Mapping) or bool(record.get("prompt")) == bool(record.get("messages")):
            raise InputError("a case needs either a prompt or messages.")
        references = []
        for key, value in record.items():
            if re.fullmatch(r"references?[ _]*\d*", key) and value is not None:
                references += [
                    checked_text(one, key) for one in (value if isinstance(value, list | tuple) else [value])
                ]
        given = record.get("messages")
        messages = (
            parse_messages(files.parse_json(given, "messages") if isinstance(given, str) else given, from_files=False)
            if given
            else None
        )
        prompt = None if messages else checked_text(record["prompt"], "prompt")
        return Case(prompt, messages and [m.as_dict() for m in messages], tuple(r for r in references if r.strip()))  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
