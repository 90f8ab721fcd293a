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
    "audio": (), "modalities": (["text"],), "functions": ([],), "function_call": ("none", "auto"),
    "web_search_options": (), "store": (False,), "moderation": (), "best_of": (0, 1),
}  # fmt: skip
_HARMLESS = {
    "user", "metadata", "service_tier", "safety_identifier", "prediction", "prompt_cache_options",
    "prompt_cache_retention",
}  # fmt: skip
_DEFAULT_COMPLETION_TOKENS = 16
_STRUCTURED = {"json": "json_schema", "choice": "choices", "regex": "regex", "grammar": "grammar"}


class StreamOptions(Body):
    include_usage: StrictBool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class Generating(Body):
    model: str | None = Field(None, description="Any name is served by the loaded model.")
    stream: StrictBool | None = None
    stream_options: StreamOptions | None = None
    preset: str | None = Field(None, description="The name of a preset that the server was started with.")
    structured_outputs: dict[str, Any] | None = Field(
        None, description="As in vLLM: one of json, json_object, choice, regex and grammar."
    )
    response_format: ResponseFormat | None = None


class Completion(Generating):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] | None = None
    logprobs: StrictInt | StrictBool | None = Field(None, description="How many alternatives to report.")
    echo: StrictBool | None = None


class ChatCompletion(Generating):
    messages: list[dict[str, Any]] = Field(
        min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    logprobs: StrictBool | None = None
    top_logprobs: StrictInt | None = Field(None, ge=0, le=limits.ALTERNATIVES)
    continue_final_message: StrictBool | None = Field(None, description="The last assistant message goes on.")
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
    options, ignored = _options(body, service, account, {"tool_choice": _tool_choice(body)})
    continuing = bool(body.continue_final_message)
    if (body.model_extra or {}).get("add_generation_prompt") is (not continuing):  # vLLM's: it asks for what happens
        ignored.remove("add_generation_prompt")
    options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    memory = {"recall": body.recall or False, "summarize": bool(body.summarize), "embedder": service.embedder}
    return ChatRequest(body.messages, options, _tools(body), _template_options(body), memory, continuing), ignored


def text_request(body: Completion, service: Service, account: str) -> tuple[TextRequest, list[str]]:
    options, ignored = _options(body, service, account, {})
    if body.prompt is None:
        raise APIError("prompt is missing. Give text, token ids, or a list of either.", "prompt")
    several = isinstance(body.prompt, list) and any(not isinstance(prompt, int) for prompt in body.prompt[:1])
    prompts: list[Any] = list(body.prompt) if several else [body.prompt]
    limits.at_most(body.logprobs or 0, limits.ALTERNATIVES, "logprobs", "alternatives")
    if "max_tokens" not in service.model.client.defaults:
        options.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    is_scored = body.echo and body.logprobs is not None and body.logprobs is not False
    return TextRequest(prompts, options | {"logprobs": body.logprobs}, [] if is_scored else None), ignored


def _options(body: Generating, service: Service, account: str, own: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    given = _supported(body) | _output_fields(body) | own
    options, ignored = fields.options_of(given, service.presets, body.preset, account)
    # OpenAI's penalties count the reply alone. A preset or the server's flags may have chosen otherwise.
    is_chosen = body.preset or "preset" in service.model.client.defaults
    if "penalize_prompt" not in service.model.client.defaults and (
        not is_chosen or options.keys() & {"presence_penalty", "frequency_penalty"}
    ):
        options.setdefault("penalize_prompt", False)
    return options, ignored


def _output_fields(body: Generating) -> dict[str, Any]:
    """`structured_outputs` and `response_format`, as options to check."""
    asked = {key: value for key, value in (body.structured_outputs or {}).items() if value not in (None, False)}
    given = {"json_schema": {"type": "object"}} if asked.pop("json_object", False) else {}
    given |= {_STRUCTURED.get(key, f"structured_outputs.{key}"): value for key, value in asked.items()}
    form = body.response_format
    if form is None or form.type == "text":
        return given
    if form.type == "json_schema" and form.json_schema is None:
        raise APIError("response_format of type json_schema needs json_schema.schema.", "response_format")
    named = form.json_schema or {}
    schema = named.get("schema") or (form.model_extra or {}).get("schema") or {"type": "object"}
    return given | {"json_schema": schema} | ({"strict": True} if named.get("strict") else {})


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


def _tool_choice(body: ChatCompletion) -> Any:
    choice = body.tool_choice
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict):
        choice = _name_of(choice)
        if not choice:
            raise APIError('tool_choice must be auto, none, required, or {"function": {"name": ...}}.', "tool_choice")
    return choice
