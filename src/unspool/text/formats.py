"""What a chat template shows of its model's replies: how they end, reason and call tools."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from unspool import families
from unspool.backends.tokenizer import Tokenizer
from unspool.families.base.formats import ReplyFormat, ToolFormat
from unspool.families.llama_like.hermes import HERMES
from unspool.text import jinja
from unspool.text.parsers import probe
from unspool.text.reshaping import Entry
from unspool.text.tool_history import ToolSupport

_QUESTION = "zqquestion"
_CLIENTS_IDS = ("call_1", "toolu_" + "01Ab-" * 12)
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "d"} for key in probe.KEYS},
    "required": [probe.KEYS[0]],
}
TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": name, "description": "d", "parameters": _PARAMETERS}}
        for name in probe.NAMES
    ]
}


class TemplateFormats:
    """A template's formats. Each is derived when it is first needed, unless the template's family gives it."""

    def __init__(
        self, render: Callable[[Sequence[Entry], Mapping[str, Any], bool], str], source: str, tokenizer: Tokenizer
    ) -> None:
        """`render` takes messages, variables, and whether to end with the prompt for a reply."""
        self._render, self._source, self._tokenizer = render, source, tokenizer
        self.families = families.of_template(source)

    @cached_property
    def eog_ids(self) -> frozenset[int]:
        tokenizer = self._tokenizer
        found = {*tokenizer.eog_ids, tokenizer.bos_id if tokenizer.bos_id in tokenizer.control_ids else None}
        after = (self._after_question({"content": _QUESTION}, {}) or "").partition(_QUESTION)[2]
        closer = tokenizer.control_pattern.match(after.lstrip())
        block = self._reply_format(()).reasoning
        if closer and not (block and closer[0] in block.after):  # one that closes the reasoning too ends no reply
            found.add(tokenizer.added_tokens[closer[0]])
        return frozenset(token for token in found if token is not None)

    @cached_property
    def reply(self) -> ReplyFormat:
        return self._reply_format(self._ends)

    @cached_property
    def tools(self) -> ToolSupport:
        lists_tools = probe.NAMES[1] in self._whole([], TOOLS, prompt=True)
        for as_text, null in ((False, False), (True, False), (False, True), (True, True)):
            support = ToolSupport(HERMES, "", lists_tools, True, as_text, null)
            if derived := self._derived(support):
                name, form = self._own_tool_format(derived) or (_name_of(derived), derived)
                refuses_ids = any(self._refuses_round(support, id, {}) for id in _CLIENTS_IDS)
                both = dict.fromkeys(("content", "reasoning_content", "thinking"), "a")
                one_text = self._refuses_round(support, probe.IDS[0], both)
                return replace(support, format=form, name=name, wants_short_ids=refuses_ids, wants_one_text=one_text)
        if own := self._own_tool_format(None):
            name, form = own
            return ToolSupport(form, name, lists_tools)
        return ToolSupport(HERMES, "hermes (fallback)")

    def _refuses_round(self, support: ToolSupport, id: str, texts: Mapping[str, str]) -> bool:
        """Whether it takes a plain call with its result, and not one with this id and these texts."""

        def takes(id: str, texts: Mapping[str, str]) -> bool:
            call = {"role": "assistant", **self._message(support, {}, id), **texts}
            result = {"role": "tool", "content": "a", "tool_call_id": id, "name": probe.NAMES[0]}
            return bool(self._whole([call, result], TOOLS, prompt=True))

        return not takes(id, texts) and takes(probe.IDS[0], {})

    def _own_tool_format(self, derived: ToolFormat | None) -> tuple[str, ToolFormat] | None:
        """The family whose format holds in place of what was `derived`, and that format."""
        for family in self.families:
            if (form := family.tool_format) and family.reply_format:
                # Only the template shows whether a reply may hold several calls.
                return family.name, form if derived and derived.following else replace(form, following=())
            if form and derived is None:
                return family.name, form
        return None

    @cached_property
    def _ends(self) -> list[str]:
        return [self._tokenizer.decode([token]) for token in self.eog_ids]

    def _reply_format(self, ends: Sequence[str]) -> ReplyFormat:
        own = next((family.reply_format for family in self.families if family.reply_format), None)
        return own or probe.derive_reply(lambda message: self._after_question(message, {}), self._source, ends)

    def _derived(self, support: ToolSupport) -> ToolFormat | None:
        def render(message: Mapping[str, Any] | None) -> str | None:
            if message and "tool_calls" in message:
                calls = [
                    self._message(support, call["function"]["arguments"], call["id"], call["function"]["name"])
                    for call in message["tool_calls"]
                ]
                message = calls[0] | {"tool_calls": [one["tool_calls"][0] for one in calls]}
            return self._after_question(message, TOOLS)

        return probe.derive_tools(render, self.reply, self._ends)

    @staticmethod
    def _message(support: ToolSupport, arguments: Any, id: str, name: str = probe.NAMES[0]) -> dict[str, Any]:
        function = {"name": name, "arguments": json.dumps(arguments) if support.wants_text_arguments else arguments}
        calls = [{"id": id, "type": "function", "function": function}]
        return {"content": None if support.wants_null_content else "", "tool_calls": calls}

    def _after_question(self, message: Mapping[str, Any] | None, variables: Mapping[str, Any]) -> str | None:
        text = self._whole([{"role": "assistant", **message}] if message else [], variables, prompt=not message)
        return text.partition(_QUESTION)[2] if text else None

    def _whole(self, reply: list[Entry], variables: Mapping[str, Any], *, prompt: bool) -> str:
        try:
            return self._render([{"role": "user", "content": _QUESTION}, *reply], variables, prompt)
        except jinja.Refusal:
            return ""


def _name_of(derived: ToolFormat) -> str:
    return next((family.name for family in families.every() if family.tool_format == derived), "template")
