"""Render messages with a model's chat template, and locate each message in the result."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from unspool.backends.tokenizer import Tokenizer, any_of, inside
from unspool.errors import TemplateError
from unspool.text import jinja, marks

Entry = dict[str, Any]
"""A message as templates take it: `role`, `content` as a string, and whatever else it carries."""

PLACEHOLDER_TEXT = "(Go on.)"
"""The user's turn that stands in where a template needs one and there is none."""

_TRANSCRIPT = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content | trim }}\n\n"
    "{% elif labelled and message.role == 'user' %}{{ message.content | trim }}\n"
    "{% else %}{{ assistant if message.role == 'assistant' else message.role | capitalize }}: "
    "{{ message.content | trim }}\n"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ assistant }}:{% endif %}"
)
_TRANSCRIPT_LABELS = ("User", "Assistant", "System", "Tool")
_SECONDS, _SECONDS_EACH = 3.0, 0.005  # for a template to finish, and more for each message


class Rendered(NamedTuple):
    text: str
    spans: dict[int, tuple[int, int]]
    """Where each entry's content stands, without its outer whitespace. The template may have left some out."""


class ChatTemplate:
    """Without a source, it writes a plain `Name: text` transcript, which suits a base model."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source or _TRANSCRIPT
        self.labels = () if source else _TRANSCRIPT_LABELS
        """The names that start a turn in plain text."""
        self._tokenizer = tokenizer
        self._template = jinja.compile_template(self.source)
        self._markers = inside(
            text
            for text, token in tokenizer.added_tokens.items()
            if token in tokenizer.control_ids or (text.strip() and text in self.source)
        )
        self._variables = {
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id]),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id]),
            **({} if source else {"assistant": "Assistant"}),
        }

    @cached_property
    def eog_ids(self) -> frozenset[int]:
        """The tokens that end a reply: the model's, its start token, and the one that closes the assistant's turn."""
        tokenizer = self._tokenizer
        found = {*tokenizer.eog_ids, tokenizer.bos_id if tokenizer.bos_id in tokenizer.control_ids else None}
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        try:
            text, spans = self.render(exchange, {}, datetime.now(), prompt=False)
        except TemplateError:
            text, spans = "", {}
        if 1 in spans and (closer := tokenizer.control_pattern.match(text[spans[1][1] :].lstrip())):
            found.add(tokenizer.added_tokens[closer[0]])
        return frozenset(token for token in found if token is not None)

    def guard(self, value: Any) -> Any:
        """Make every string in a value stay text."""
        if isinstance(value, str):
            return self._markers.sub(marks.BREAK, quote_labels(value, self.labels))
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return [self.guard(item) for item in value] if isinstance(value, list | tuple) else value

    def render(
        self,
        entries: Sequence[Entry],
        options: Mapping[str, Any],
        now: datetime,
        *,
        prompt: bool,
        merge: bool = False,
        preface: str = "",
    ) -> Rendered:
        """`entries` are already guarded. They are reshaped until the template neither rejects nor ignores them.

        A `preface` joins the system prompt.
        """
        variables = {**self._variables, "strftime_now": now.strftime, **options, "add_generation_prompt": prompt}
        seconds = _SECONDS + _SECONDS_EACH * len(entries)
        # Templates test whether a message with tool calls has any text, so an empty one gets no marks.
        enclosed = [
            {**entry, "content": marks.enclose(entry["content"], at)}
            if entry["content"] or "tool_calls" not in entry
            else entry
            for at, entry in enumerate(entries)
        ]
        last_user = [at for at, entry in enumerate(entries) if entry["role"] == "user"][-1:]
        needed = [at for at, entry in enumerate(entries) if entry["role"] == "system" and entry["content"].strip()]
        lead = [{"role": "system", "content": preface}] if preface else []
        refusal = None
        for shape in _shapes(merge or bool(lead)):
            try:
                text = jinja.render(self._template, {**variables, "messages": shape([*lead, *entries])}, seconds)
                marked = jinja.render(self._template, {**variables, "messages": shape([*lead, *enclosed])}, seconds)
            except jinja.Runaway:
                raise
            except TemplateError as error:
                refusal = refusal or error
                continue
            unmarked, spans = marks.locate(marked)
            if all(at in spans for at in needed + last_user):
                return Rendered(text, spans if unmarked == text else _search(text, entries, spans))
        raise refusal or TemplateError(
            "The chat template leaves the messages out of its text. Pass another with template= (--template)."
        )


def quote_labels(text: str, names: Sequence[str]) -> str:
    """Quote the lines that would pass for the start of someone's turn."""
    if not names or ":" not in text:
        return text
    return re.sub(rf"(?<=[\n\r\u2028\u2029])(?=[ \t*]*(?:{any_of(names)})[ *]*:)", "> ", text, flags=re.IGNORECASE)


def _search(
    text: str, entries: Sequence[Entry], marked_spans: dict[int, tuple[int, int]]
) -> dict[int, tuple[int, int]]:
    """For a template that looks at the contents, and so renders marked ones differently."""
    spans, at = {}, 0
    for number in sorted(marked_spans, key=marked_spans.__getitem__):
        core = entries[number]["content"].strip()
        if (start := text.find(core, at)) >= 0:
            at = start + len(core)
            spans[number] = (start, at)
    return spans


Reshape = Callable[[list[Entry]], list[Entry]]


def _shapes(merge: bool) -> Iterator[Reshape]:
    """Ways to present a history, from the most faithful to the most widely accepted."""
    shapes: list[Reshape] = [_alternating, lambda entries: _alternating(_without_system(entries))]
    if not merge:
        shapes.insert(0, list)
    yield from shapes
    for shape in shapes:
        yield lambda entries, shape=shape: _in_parts(shape(entries))  # type: ignore[misc]


def _alternating(entries: list[Entry]) -> list[Entry]:
    merged: list[Entry] = []
    for entry in entries:
        role, previous = entry["role"], merged[-1]["role"] if merged else "system"
        if merged and role == previous and role != "tool" and "tool_calls" not in {**entry, **merged[-1]}:
            joint = "\n\n" if merged[-1].get("was_system") or role == "system" else "\n"
            merged[-1] = {"role": role, "content": merged[-1]["content"] + joint + entry["content"]}
            continue
        if role == "assistant" and all(earlier["role"] == "system" for earlier in merged):
            merged.append({"role": "user", "content": PLACEHOLDER_TEXT})
        merged.append(entry)
    return merged


def _without_system(entries: list[Entry]) -> list[Entry]:
    return [{**entry, "role": "user", "was_system": True} if entry["role"] == "system" else entry for entry in entries]


def _in_parts(entries: list[Entry]) -> list[Entry]:
    """Templates of models that see images take a list of parts."""
    return [{**entry, "content": [{"type": "text", "text": entry["content"]}]} for entry in entries]
