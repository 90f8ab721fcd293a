"""A chat's `tools` as the caller gave them: their definitions, and the source that runs each."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any

from unspool.errors import OptionError
from unspool.tools.definitions import function_of
from unspool.tools.events import ToolResult
from unspool.tools.functions import FunctionTool
from unspool.tools.source import ToolError, ToolSource


class Toolbox:
    """Gathers `ToolSource`s, Python functions and plain schemas. A plain schema's calls are the caller's to answer."""

    def __init__(self, tools: Any, *more: ToolSource) -> None:
        if isinstance(tools, str | Mapping) or callable(tools) or not hasattr(tools, "__iter__"):
            raise OptionError("tools must be a list of Python functions, or of tools in OpenAI's form.")
        self._tools: list[tuple[Any, ToolSource | None]] = []
        for tool in (*tools, *more):
            source = tool if isinstance(tool, ToolSource) else FunctionTool(tool) if callable(tool) else None
            self._tools += [(tool, None)] if source is None else [(one, source) for one in source.definitions]
        self.definitions = [definition for definition, _ in self._tools]

    @cached_property
    def sources(self) -> dict[str, ToolSource | None]:
        """By the name of each tool. None for a plain schema."""
        sources: dict[str, ToolSource | None] = {}
        for index, (tool, source) in enumerate(self._tools):
            if (name := function_of(tool, index)["name"]) in sources:
                raise OptionError(f"Two tools have the same name, {name}. Give each its own.")
            sources[name] = source
        return sources

    def call(self, request: Mapping[str, Any], wait: Callable[[Awaitable[Any]], Any]) -> ToolResult:
        """The result of one of a reply's calls. An exception is a result too."""
        try:
            result = self._start(request)
            return _success(request, wait(result) if inspect.isawaitable(result) else result)
        except Exception as error:
            return failure(request, error)

    async def call_async(self, request: Mapping[str, Any]) -> ToolResult:
        """As `call`. A plain function runs on a thread, so that it does not hold up the event loop."""
        try:
            result = await asyncio.to_thread(self._start, request)
            return _success(request, await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return failure(request, error)

    def _start(self, request: Mapping[str, Any]) -> Any:
        name = request["function"]["name"]
        if (source := self.sources.get(name)) is None:
            raise ToolError(f"the tool {name} is not available.")
        return source.call(name, request["function"]["arguments"])


def as_text(result: Any) -> str:
    """What a model reads of a result: a string as it is, and any other value as JSON."""
    import pydantic_core

    if not isinstance(result, str):
        plain = pydantic_core.to_jsonable_python(
            result, fallback=lambda value: getattr(value, "tolist", value.__str__)()
        )
        result = json.dumps(plain, ensure_ascii=False)
    return str(result.encode(errors="backslashreplace").decode())


def _success(request: Mapping[str, Any], result: Any) -> ToolResult:
    return ToolResult(request["id"], request["function"]["name"], as_text(result))


def failure(request: Mapping[str, Any], error: Exception) -> ToolResult:
    import pydantic

    reason = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
    if isinstance(error, pydantic.ValidationError):
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'the arguments'}: {fault['msg']}" for fault in error.errors())
        reason = "; ".join(faults)
    return ToolResult(request["id"], request["function"]["name"], as_text(f"Error: {reason}"), is_error=True)
