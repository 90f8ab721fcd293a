"""Render messages with a model's chat template, and locate each message in the result."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

from unspool.backends.tokenizer import Tokenizer, any_of, inside
from unspool.errors import TemplateError
from unspool.families.base.formats import ReplyFormat
from unspool.text import jinja, marks, reshaping
from unspool.text.formats import TOOLS, TemplateFormats
from unspool.text.loop_format import LoopFormat
from unspool.text.reshaping import Entry, Reshape
from unspool.text.tool_history import ToolSupport, repairs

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
_AS_GIVEN = LoopFormat()
_EFFORTS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
_SECONDS, _SECONDS_EACH = 3.0, 0.005  # for a template to finish, and more for each message


class Rendered(NamedTuple):
    """A prompt's text, with the place of each message in it."""

    text: str
    spans: dict[int, tuple[int, int]]
    """Where each entry's content stands, without its outer whitespace. The template may have left some out."""


class ChatTemplate:
    """A model's Jinja chat template. Without a source, it writes a plain `Name: text` transcript, for a base model."""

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

    @property
    def reply_format(self) -> ReplyFormat:
        return self._formats.reply

    @property
    def tool_support(self) -> ToolSupport:
        return self._formats.tools

    @property
    def eog_ids(self) -> frozenset[int]:
        """The tokens that end a reply: the model's, its start token, and the one that closes the assistant's turn."""
        return self._formats.eog_ids

    @cached_property
    def loop_format(self) -> LoopFormat:
        def render(entries: Sequence[Entry]) -> str:
            return self._render(entries, variables, now, prompt=True, ways=repairs(self.tool_support)).text

        variables, now = TOOLS if self.tool_support.lists_tools else {}, datetime.now()
        return LoopFormat.probe(render)

    def with_accepted_effort(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """In place of a `reasoning_effort` that the template refuses, the nearest that it takes, or its default."""
        if not isinstance(effort := options.get("reasoning_effort"), str):
            return options
        own = effort.strip().lower()
        distances = {name: abs(level - _EFFORTS[own]) for name, level in _EFFORTS.items()} if own in _EFFORTS else {}
        for name in [effort, *sorted(distances, key=lambda name: (distances[name], name != own, -_EFFORTS[name]))]:
            tried = {**options, "reasoning_effort": name}
            with suppress(TemplateError):
                self.render([{"role": "user", "content": "a"}], tried, datetime.now(), prompt=True)
                return tried
        return {key: value for key, value in options.items() if key != "reasoning_effort"}

    @cached_property
    def _formats(self) -> TemplateFormats:
        def render(entries: Sequence[Entry], options: Mapping[str, Any], prompt: bool) -> str:
            return self._render(entries, options, datetime.now(), prompt=prompt).text

        return TemplateFormats(render, self.source, self._tokenizer)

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
        has_tools = any(entry["role"] == "tool" or "tool_calls" in entry for entry in entries)
        has_reminders = any(later["role"] == "system" != first["role"] for first, later in pairwise(entries))
        ways = repairs(self.tool_support) if has_tools else [list]
        loop = self.loop_format if has_tools or has_reminders else _AS_GIVEN
        return self._render(entries, options, now, prompt=prompt, merge=merge, preface=preface, ways=ways, loop=loop)

    def _render(
        self,
        entries: Sequence[Entry],
        options: Mapping[str, Any],
        now: datetime,
        *,
        prompt: bool,
        merge: bool = False,
        preface: str = "",
        ways: Iterable[Reshape] = (list,),
        loop: LoopFormat = _AS_GIVEN,
    ) -> Rendered:
        functions = [
            tool["function"] for tool in options.get("tools") or () if isinstance(tool, dict) and "function" in tool
        ]
        variables: dict[str, Any] = {**self._variables, "strftime_now": now.strftime}
        for family in self._formats.families:
            variables |= family.variables(functions, now) if family.variables else {}
        variables |= {**options, "add_generation_prompt": prompt}
        seconds = _SECONDS + _SECONDS_EACH * len(entries)
        # Templates test whether a message with tool calls has any text, so an empty one gets no marks.
        enclosed = [
            {**entry, "content": marks.enclose(entry["content"], at)}
            if entry["content"] or "tool_calls" not in entry
            else entry
            for at, entry in enumerate(entries)
        ]
        last_user = [at for at, entry in enumerate(entries) if entry["role"] == "user"][-1:]
        needed = [at for at, one in enumerate(entries) if one["role"] in ("system", "tool") and one["content"].strip()]
        lead = [{"role": "system", "content": preface}] if preface else []
        refusal = None

        def written(given: Sequence[Entry], repair: Reshape, shape: Reshape) -> str:
            messages, reminders = loop.set_aside(repair([*lead, *given]))
            text = jinja.render(self._template, {**variables, "messages": shape(messages)}, seconds)
            return loop.put_back(text, reminders)

        for repair, shape in product(ways, reshaping.shapes(entries, merge=merge or bool(lead))):
            try:
                text, marked = written(entries, repair, shape), written(enclosed, repair, shape)
            except jinja.Refusal as error:
                refusal = refusal or error
                continue
            unmarked, spans = marks.locate(marked)
            if all(at in spans for at in needed + last_user):
                return Rendered(text, spans if unmarked == text else _search(text, entries, spans))
        raise refusal or jinja.Refusal(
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
