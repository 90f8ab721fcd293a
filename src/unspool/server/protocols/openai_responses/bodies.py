"""A request's body."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from unspool.server.generation import fields
from unspool.server.http.body import Body, validated
from unspool.server.http.errors import APIError
from unspool.server.protocols.openai_responses.items import kind_of, qualified


class Tool(Body):
    """A tool that the model may call, or a namespace of them."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool | None = None
    tools: list[dict[str, Any]] = Field([], description="A namespace's.")
    format: dict[str, Any] | None = Field(None, description="A custom tool's: free text, or a grammar.")
    namespace: str | None = Field(None, exclude=True)

    @property
    def full_name(self) -> str:
        return qualified(self.namespace, self.name)

    def function(self) -> dict[str, Any]:
        """As the library takes it."""
        given = dict(self) | {"name": self.full_name, "namespace": None, "tools": self.tools or None}
        return given | {"format": self.format or {"type": "text"}} if self.type == "custom" else given


class ToolChoice(Tool):
    """The tool that the model must call, or those that it may."""

    mode: Literal["auto", "required"] = "auto"


class Text(Body):
    """The shape of the reply."""

    format: fields.ResponseFormat | None = None


class Reasoning(Body):
    """How hard the model thinks."""

    effort: str | None = None


class Create(fields.Chatting):
    """A request for the next response in a conversation."""

    input: str | list[Any] | None = Field([], examples=["Hello"])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: StrictBool | None = Field(None, description="Whether it is kept in memory. Default: true.")
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: StrictInt | None = Field(None, ge=0)
    truncation: Literal["auto", "disabled"] | None = Field(None, description="Default: auto.")
    top_logprobs: fields.Alternatives | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    continue_final_message: StrictBool | None = Field(None, description="The last assistant message goes on.")

    @model_validator(mode="after")
    def _with_additional_tools(self) -> Self:
        """An item may bring tools. Each replaces an earlier one of its name, and a malformed list is skipped."""
        for item in self.items():
            with suppress(APIError, TypeError):
                for tool in (
                    (validated(one, Tool) for one in item.get("tools")) if kind_of(item) == "additional_tools" else ()
                ):
                    self.tools = [*(one for one in self.tools or () if one.name != tool.name), tool]
        return self

    def items(self) -> list[Any]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    def all_tools(self) -> Iterator[Tool]:
        for tool in self.tools or ():
            if tool.type == "namespace":
                yield from (validated(one | {"namespace": tool.name}, Tool) for one in tool.tools)
            else:
                yield tool

    def callable_tools(self) -> list[Tool]:
        """Those that the client runs, and that `tool_choice` allows."""
        tools, choice = [one for one in self.all_tools() if one.type in ("function", "custom")], self.tool_choice
        if not isinstance(choice, ToolChoice) or choice.type != "allowed_tools":
            return tools
        return [tool for tool in tools if any(tool.name == one.get("name") for one in choice.tools)]

    def own_options(self) -> dict[str, Any]:
        """Its declared fields that stand for options."""
        own: dict[str, Any] = {"max_tokens": self.max_output_tokens, "tool_choice": self.tool_choice}
        if isinstance(choice := self.tool_choice, ToolChoice):
            if choice.type != "allowed_tools" and not choice.name:
                raise APIError("tool_choice must name a function or a custom tool. No others run here.", "tool_choice")
            own["tool_choice"] = choice.full_name or choice.mode
        if self.truncation == "disabled":
            own["overflow"] = "error"
        if self.text and self.text.format:
            own |= self.text.format.options(self.model_extra or {})
        return {name: value for name, value in own.items() if value is not None}
