"""A body's fields as the library's options and tools."""

from typing import Any

from unspool.server.generation import fields
from unspool.server.generation.requests import ChatRequest, TextRequest
from unspool.server.generation.routes import Exchange
from unspool.server.http import limits
from unspool.server.http.errors import APIError
from unspool.server.protocols.openai.bodies import ChatCompletion, Completion, Generating, name_of

# OpenAI's fields that ask for what is not here, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (), "modalities": (["text"],), "functions": ([],), "function_call": ("none", "auto"),
    "web_search_options": (), "moderation": (), "background": (False,), "conversation": (),
}  # fmt: skip
_HARMLESS = {
    "user", "metadata", "service_tier", "safety_identifier", "prediction", "prompt_cache_options",
    "prompt_cache_retention", "store",
}  # fmt: skip
_STRUCTURED = {"json": "json_schema", "choice": "choices", "regex": "regex", "grammar": "grammar"}
_DEFAULT_COMPLETION_TOKENS = 16


def chat_request(exchange: Exchange, body: ChatCompletion) -> ChatRequest:
    own = _output_fields(body) | {"tool_choice": _tool_choice(body)}
    options, continuing = options_of(exchange, body, own, several=True), bool(body.continue_final_message)
    if (body.model_extra or {}).get("add_generation_prompt") is (not continuing):  # vLLM's: it asks for what happens
        exchange.ignored.remove("add_generation_prompt")
    options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    tools = _tools(exchange, body)
    return exchange.chat(body, body.messages, options, tools, body.reasoning_effort, continuing=continuing)


def text_request(exchange: Exchange, body: Completion) -> TextRequest:
    options = options_of(exchange, body, _output_fields(body), several=True)
    if body.prompt is None:
        raise APIError("prompt is missing. Give text, token ids, or a list of either.", "prompt")
    several = isinstance(body.prompt, list) and any(not isinstance(prompt, int) for prompt in body.prompt[:1])
    prompts: list[Any] = list(body.prompt) if several else [body.prompt]
    limits.at_most(body.logprobs or 0, limits.ALTERNATIVES, "logprobs", "alternatives")
    if "max_tokens" not in exchange.catalog.defaults_for(body.model):
        options.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    is_scored = body.echo and body.logprobs is not None and body.logprobs is not False
    return TextRequest(prompts, options | {"logprobs": body.logprobs}, [] if is_scored else None, body.lines)


def options_of(exchange: Exchange, body: fields.Generating, own: dict[str, Any], *, several: bool) -> dict[str, Any]:
    """From the body's other fields, and `own`. An unsupported field is refused only if it asks for something."""
    extra = body.model_extra or {}
    for field, value in extra.items():
        if field in _UNSUPPORTED and value not in (None, *_UNSUPPORTED[field]):
            raise APIError(f"{field} is not supported here. Leave it out.", field, code="unsupported_parameter")
    given = {field: value for field, value in extra.items() if field not in _UNSUPPORTED and field not in _HARMLESS}
    options, defaults = exchange.options(body, given | own, several=several), exchange.catalog.defaults_for(body.model)
    # OpenAI's penalties count the reply alone. A preset or the server's flags may have chosen otherwise.
    is_chosen = "preset" in options or "preset" in defaults
    is_ours = not is_chosen or options.keys() & {"presence_penalty", "frequency_penalty"}
    return {"penalize_prompt": False} | options if is_ours and "penalize_prompt" not in defaults else options


def _output_fields(body: Generating) -> dict[str, Any]:
    """`structured_outputs` and `response_format`, as options to check."""
    asked = {key: value for key, value in (body.structured_outputs or {}).items() if value not in (None, False)}
    given = {"json_schema": fields.ANY_OBJECT} if asked.pop("json_object", False) else {}
    given |= {_STRUCTURED.get(key, f"structured_outputs.{key}"): value for key, value in asked.items()}
    return given | (body.response_format.options(body.model_extra or {}) if body.response_format else {})


def _tools(exchange: Exchange, body: ChatCompletion) -> list[dict[str, Any]]:
    """Those that the client runs, and that `tool_choice` allows."""
    hosted = [
        one for one in body.tools or () if one.get("type") not in (None, "function", "custom") and not name_of(one)
    ]
    exchange.ignored += [f"tools.{one['type']}" for one in hosted]
    tools = [one for one in body.tools or () if one not in hosted]
    allowed = body.tool_choice.get("allowed_tools") if isinstance(body.tool_choice, dict) else None
    if not isinstance(allowed, dict):
        return tools
    names = list(map(name_of, allowed["tools"])) if isinstance(allowed.get("tools"), list) else []
    tools = [tool for tool in tools if name_of(tool) in names]
    if not tools:
        raise APIError("tool_choice allows none of the tools. List some in allowed_tools.tools.", "tool_choice")
    return tools


def _tool_choice(body: ChatCompletion) -> Any:
    choice = body.tool_choice
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode", "auto")
    elif isinstance(choice, dict):
        choice = name_of(choice)
        if not choice:
            raise APIError('tool_choice must be auto, none, required, or {"function": {"name": ...}}.', "tool_choice")
    return choice
