"""OpenAI's request bodies, and their translation into Unspool's requests."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictInt

from unspool.server import fields, limits
from unspool.server.body import Body
from unspool.server.errors import APIError
from unspool.server.requests import ChatRequest, TextRequest
from unspool.server.service import Service

# OpenAI's fields that ask for what is not here, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (), "modalities": (["text"],), "functions": ([],), "function_call": ("none", "auto"), "suffix": ("",),
    "web_search_options": (), "store": (False,), "moderation": (), "best_of": (0, 1),
}  # fmt: skip
_HARMLESS = {
    "user", "metadata", "service_tier", "safety_identifier", "prediction", "prompt_cache_options",
    "prompt_cache_retention",
}  # fmt: skip
_DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Body):
    include_usage: StrictBool | None = None


class Generating(Body):
    model: str | None = Field(None, description="Any name is served by the loaded model.")
    stream: StrictBool | None = None
    stream_options: StreamOptions | None = None
    preset: str | None = Field(None, description="The name of a preset that the server was started with.")


class Completion(Generating):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] | None = None
    logprobs: StrictInt | StrictBool | None = Field(None, description="How many alternatives to report.")
    echo: StrictBool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class ChatCompletion(Generating):
    messages: list[dict[str, Any]] = Field(
        min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    logprobs: StrictBool | None = None
    top_logprobs: StrictInt | None = Field(None, ge=0, le=limits.ALTERNATIVES)
    response_format: ResponseFormat | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, description='For the template; "none" turns thinking off.')
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Also accepted as template_options.")
    template_options: dict[str, Any] | None = None
    recall: StrictBool | Annotated[StrictInt, Field(ge=0)] | None = Field(
        None, description="Bring back messages that have left the window; a number is their budget in tokens."
    )
    summarize: StrictBool | None = Field(None, description="Keep a summary of what has left the window.")


def chat_request(body: ChatCompletion, service: Service, account: str) -> tuple[ChatRequest, list[str]]:
    """The request, and the fields that were ignored."""
    options, ignored = fields.options_of(_chat_options(body), service.presets, body.preset, account)
    options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    memory = {"recall": body.recall or False, "summarize": bool(body.summarize), "embedder": service.embedder}
    return ChatRequest(body.messages, options, _tools(body), _template_options(body), memory), ignored


def text_request(body: Completion, service: Service, account: str) -> tuple[TextRequest, list[str]]:
    options, ignored = fields.options_of(_supported(body), service.presets, body.preset, account)
    if body.prompt is None:
        raise APIError("prompt is missing. Give text, token ids, or a list of either.", "prompt")
    several = isinstance(body.prompt, list) and any(not isinstance(prompt, int) for prompt in body.prompt[:1])
    prompts: list[Any] = list(body.prompt) if several else [body.prompt]
    limits.at_most(body.logprobs or 0, limits.ALTERNATIVES, "logprobs", "alternatives")
    if body.echo and body.logprobs not in (None, False):
        raise APIError("The prompt's own logprobs are not supported. Leave out echo or logprobs.", "echo")
    if "max_tokens" not in service.model.client.defaults:
        options.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    return TextRequest(prompts, options | {"logprobs": body.logprobs}), ignored


def _supported(body: Generating) -> dict[str, Any]:
    """The fields that may be options. An unsupported one of OpenAI's is refused only if it asks for something."""
    extra = body.model_extra or {}
    for field, value in extra.items():
        if (
            field in _UNSUPPORTED
            and value not in (None, *_UNSUPPORTED[field])
            and (field, value) != ("best_of", extra.get("n"))
        ):
            raise APIError(f"{field} is not supported here. Leave it out.", field, code="unsupported_parameter")
    return {field: value for field, value in extra.items() if field not in _UNSUPPORTED and field not in _HARMLESS}


def _name_of(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def _tools(body: ChatCompletion) -> list[dict[str, Any]] | None:
    """Those that `tool_choice` allows."""
    allowed = body.tool_choice.get("allowed_tools") if isinstance(body.tool_choice, dict) else None
    if not isinstance(allowed, dict):
        return body.tools
    names = list(map(_name_of, allowed["tools"])) if isinstance(allowed.get("tools"), list) else []
    tools = [tool for tool in body.tools or () if _name_of(tool) in names]
    if not tools:
        raise APIError("tool_choice allows none of the tools. List some in allowed_tools.tools.", "tool_choice")
    return tools


def _template_options(body: ChatCompletion) -> dict[str, Any]:
    """Templates know OpenAI's reasoning_effort by that name, or only as a switch."""
    effort = body.reasoning_effort
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return implied | (body.template_options or body.chat_template_kwargs or {})


def _chat_options(body: ChatCompletion) -> dict[str, Any]:
    """OpenAI's own fields, as further options to check."""
    given = _supported(body)
    form, choice = body.response_format, body.tool_choice
    if form and form.type != "text":
        schema = (form.json_schema or {}).get("schema") or (form.model_extra or {}).get("schema")
        if form.type == "json_schema" and form.json_schema is None:
            raise APIError("response_format of type json_schema needs json_schema.schema.", "response_format")
        given["json_schema"] = schema or {"type": "object"}
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict):
        choice = _name_of(choice)
        if not choice:
            raise APIError('tool_choice must be auto, none, required, or {"function": {"name": ...}}.', "tool_choice")
    return given | {"tool_choice": choice}
