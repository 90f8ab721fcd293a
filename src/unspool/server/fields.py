"""A request's fields: OpenAI's, and one for each declared option. They give the OpenAPI document too."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from unspool.config.aliases import ALIASES
from unspool.config.params import Param
from unspool.errors import OptionError
from unspool.frontend import options as request_options
from unspool.sampling import Sampler
from unspool.sampling.stage import stage_options
from unspool.server import limits
from unspool.server.limits import APIError


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")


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


class Tokenize(Body):
    content: str | None = None
    prompt: str | None = Field(None, description="Another name for content.")
    text: str | None = Field(None, description="Another name for content.")
    add_special: StrictBool = True
    parse_special: StrictBool = True


class Detokenize(Body):
    tokens: list[StrictInt]


B = TypeVar("B", bound=Body)

# OpenAI's fields that ask for what is not here, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (), "modalities": (["text"],), "functions": ([],), "function_call": ("none", "auto"), "suffix": ("",),
    "web_search_options": (), "store": (False,), "moderation": (), "best_of": (0, 1),
}  # fmt: skip
_HARMLESS = {
    "user", "metadata", "service_tier", "safety_identifier", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention",
}  # fmt: skip
_JSON_TYPES: dict[type, Any] = {int: "integer", float: "number", bool: "boolean", str: "string", dict: "object"}


def validated(kind: type[B], document: dict[str, Any]) -> B:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        inner = "".join(f"[{part}]" for part in first["loc"][1:] if isinstance(part, int))
        raise APIError(f"{param or 'The body'}{inner}: {first['msg']}.", param) from None


def offered() -> dict[str, Param]:
    """The options that a request may set: none that is code, or names a file."""
    declared = request_options.request_options()
    return {
        name: one for name, one in declared.items() if one.kind is not object and name not in ("preset", "logprobs")
    }


def schema_of(kind: type[Body]) -> dict[str, Any]:
    """For the OpenAPI document, with definitions written in place."""
    schema = kind.model_json_schema()
    definitions, text = schema.pop("$defs", {}), json.dumps(schema)
    schema = json.loads(re.sub(r'\{"\$ref": "#/\$defs/(\w+)"\}', lambda found: json.dumps(definitions[found[1]]), text))
    for name, declared in offered().items() if issubclass(kind, Generating) else ():
        described: dict[str, Any] = {"description": declared.help, "type": _JSON_TYPES.get(declared.kind)}
        if declared.kind is tuple:
            described |= {"type": ["string", "array"], "items": {"type": "string"}}
        elif name == "json_schema":
            described["type"] = "object"
        bounds = {"minimum": declared.low, "maximum": declared.high, "enum": list(declared.choices) or None}
        schema["properties"].setdefault(
            name, described | {key: value for key, value in bounds.items() if value is not None}
        )
    return dict(schema)


def options_of(
    fields: Mapping[str, Any], presets: Mapping[str, Sampler], preset: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Checked options, and the names of the fields that were ignored."""
    known = offered()
    options: dict[str, Any] = {}
    ignored = []
    for field, value in fields.items():
        name = ALIASES.get(field, field)
        if value is None or field in _HARMLESS:
            continue
        if (
            field in _UNSUPPORTED
            and value not in _UNSUPPORTED[field]
            and not (field == "best_of" and value == fields.get("n"))
        ):
            raise APIError(f"{field} is not supported here. Leave it out.", field, code="unsupported_parameter")
        if name not in known or (name == "sampler_order" and isinstance(value, list)):  # KoboldCpp's is a list
            ignored += [field] * (field not in _UNSUPPORTED)
        # Front ends send one setting under several names, and empty values for those not in use.
        elif value not in ("", [], {}) and (name not in options or field in (name, "max_completion_tokens")):
            options[name] = _checked(field, name, known[name], value)
    if preset:
        if preset not in presets:
            raise APIError(
                f"There is no preset {preset!r:.60}. This server has: {', '.join(presets) or 'none'}.", "preset"
            )
        options["preset"] = presets[preset]
    return options, ignored


def _checked(field: str, name: str, declared: Param, value: Any) -> Any:
    if declared.kind is tuple and name in stage_options() and isinstance(value, str) and value.startswith("["):
        value = limits.parse_body(b'{"list": %b}' % value.encode(errors="replace")).get(
            "list"
        )  # as SillyTavern sends it
    if name == "seed" and isinstance(value, int) and value < -1:  # OpenAI's seeds are signed
        value %= 2**64
    try:
        value = declared.check(field, value)
    except OptionError as error:
        raise APIError(str(error), field) from None
    if name == "logit_bias":  # OpenAI's -100 is a ban
        return tuple((token, bias if bias > -100 else -float("inf")) for token, bias in value)
    if name in ("n", "beams"):
        limits.at_most(value, limits.CHOICES if name == "n" else limits.BEAMS, field, "sequences")
    elif name in limits.STRINGS:
        limits.at_most(len(value), limits.STRINGS[name], field, "entries")
        limits.at_most(max(map(len, value), default=0), limits.STRING_CHARACTERS, field, "characters in one entry")
    elif isinstance(value, str):
        limits.at_most(len(value), limits.SCHEMA_CHARACTERS, field, "characters")
    return value
