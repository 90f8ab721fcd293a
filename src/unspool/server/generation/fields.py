"""The declared options as request fields: their checks, and their place in the OpenAPI document."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from unspool.config.aliases import ALIASES
from unspool.config.params import Param
from unspool.errors import OptionError
from unspool.frontend.request import options as request_options
from unspool.sampling import Sampler
from unspool.sampling.stage import stage_options
from unspool.server.http import limits
from unspool.server.http.accounts import cache_scope
from unspool.server.http.body import Body, parse_json
from unspool.server.http.errors import APIError

_JSON_TYPES: dict[type, Any] = {int: "integer", float: "number", bool: "boolean", str: "string", dict: "object"}
_WRAPPING = {"name", "description", "strict", "schema"}  # any other key shows that `json_schema` is the schema itself

ANY_OBJECT = {"type": "object"}
"""The schema of a reply that is to be JSON, where a request gives none."""

History = Annotated[
    list[Any], Field(min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]])
]
Alternatives = Annotated[StrictInt, Field(ge=0, le=limits.ALTERNATIVES, description="Alternatives to report.")]


class ForModel(Body):
    """A request that one of the served models answers."""

    model: str | None = Field(None, description="Default: the first that the server was started with.")

    def seconds(self) -> float | None:
        """How long the model is to stay loaded afterwards, in a protocol that can say so."""
        return None


class Generating(ForModel):
    """Fields that every protocol's generating routes take. Any other is an option, or is ignored."""

    stream: StrictBool | None = None
    preset: str | None = Field(None, description="The name of a preset that the server was started with.")
    return_progress: StrictBool | None = Field(None, description="A stream reports how much of its prompt is read.")

    @property
    def is_streamed(self) -> bool:
        return bool(self.stream)


class Completing(Generating):
    """llama-server's fields for raw prompts."""

    n_indent: StrictInt | None = Field(None, description="The reply ends before a line that is indented less.")
    t_max_predict_ms: StrictFloat | None = Field(None, description="After this long, it ends at the next newline.")

    @property
    def lines(self) -> tuple[int, float]:
        """For `TextRequest`."""
        return max(0, self.n_indent or 0), max(0, self.t_max_predict_ms or 0) / 1000


class Chatting(Generating):
    """Fields that every protocol's chat routes take."""

    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Also accepted as template_options.")
    template_options: dict[str, Any] | None = None
    recall: StrictBool | Annotated[StrictInt, Field(ge=0)] | None = Field(
        None, description="Bring back messages that have left the window; a number is their budget in tokens."
    )
    summarize: StrictBool | None = Field(None, description="Keep a summary of what has left the window.")

    def for_template(self, effort: str | bool | None) -> dict[str, Any]:
        """Templates know the reasoning effort by OpenAI's name, or only as a switch."""
        implied = {"enable_thinking": effort not in ("none", False)} if effort not in (None, "") else {}
        named = {"reasoning_effort": effort} if effort and isinstance(effort, str) else {}
        return named | implied | (self.template_options or self.chat_template_kwargs or {})


class ResponseFormat(Body):
    """Whether the reply is JSON, and by which schema."""

    type: Literal["", "text", "json", "json_object", "json_schema", "structural_tag"] | None = None
    json_schema: dict[str, Any] | None = Field(None, description="The schema, or an object with it as `schema`.")
    bare_schema: dict[str, Any] | str | None = Field(None, alias="schema")
    strict: StrictBool | None = None

    def options(self, beside: Mapping[str, Any]) -> dict[str, Any]:
        """To be checked. A schema among the fields `beside` it holds, unless it has its own."""
        if self.type == "structural_tag":
            return _structural_tags(self.model_extra or {})
        if self.type in (None, "", "text"):
            return {}
        wrapped = self.json_schema or {}
        schema = wrapped.get("schema") if "schema" in wrapped or wrapped.keys() <= _WRAPPING else wrapped
        schema = schema or self.bare_schema or beside.get("json_schema") or ANY_OBJECT
        return {"json_schema": schema} | ({"strict": True} if self.strict or wrapped.get("strict") else {})


def _structural_tags(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's: free text, in which each trigger starts one of some tags that hold JSON."""
    from llguidance import StructTag

    form = given.get("format")
    try:
        if form and form["type"] != "triggered_tags":
            return {f"response_format.{form['type']}": True}  # which is named as ignored
        tags = [
            StructTag(
                trigger=next(one for one in (form or given)["triggers"] if tag["begin"].startswith(one)),
                begin=tag["begin"],
                grammar=dict(tag["content"]["json_schema"] if form else tag.get("schema") or ANY_OBJECT),
                end=tag["end"],
            )
            for tag in (form["tags"] if form else given["structures"])
        ]
        return {"grammar": StructTag.to_grammar(tags, assume_special=False)}
    except (AssertionError, AttributeError, KeyError, StopIteration, TypeError, ValueError):
        message = "A structural_tag needs triggers, and structures that each have a begin, a JSON schema and an end."
        raise APIError(f"{message} Each begin starts with a trigger.", "response_format") from None


def offered() -> dict[str, Param]:
    """The options that a request may set: none that is code, or names a file."""
    declared = request_options.request_options()
    return {
        name: one for name, one in declared.items() if one.kind is not object and name not in ("preset", "logprobs")
    }


def documented(kind: type[Body], *, options: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`: its body's schema with definitions written in place, and perhaps the options."""
    schema = kind.model_json_schema()
    schema = _inlined(schema, schema.pop("$defs", {}))
    for name, declared in offered().items() if options else ():
        described: dict[str, Any] = {"description": declared.help, "type": _JSON_TYPES.get(declared.kind)}
        if declared.kind is tuple:
            described |= {"type": ["string", "array"], "items": {"type": "string"}}
        elif name == "json_schema":
            described["type"] = "object"
        bounds = {"minimum": declared.low, "maximum": declared.high, "enum": list(declared.choices) or None}
        schema["properties"].setdefault(
            name, described | {key: value for key, value in bounds.items() if value is not None}
        )
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(one, definitions) for one in schema]
    if not isinstance(schema, dict):
        return schema
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return {key: _inlined(one, definitions) for key, one in schema.items() if key != "discriminator"}


def options_of(
    fields: Mapping[str, Any], presets: Mapping[str, Sampler], preset: str | None, account: str
) -> tuple[dict[str, Any], list[str]]:
    """Checked options, and the names of the fields that were ignored."""
    known = offered()
    options: dict[str, Any] = {}
    ignored = []
    for field, value in fields.items():
        name = ALIASES.get(field, field)
        if value is None or field in request_options.HINTS or (name, value) == ("best_of", 0):
            continue
        if name not in known or (name == "sampler_order" and isinstance(value, list)):  # KoboldCpp's is a list
            ignored.append(field)
        # Front ends send one setting under several names, and empty values for those not in use.
        elif value not in ("", [], {}) and (name not in options or field in (name, "max_completion_tokens")):
            options[name] = _checked(field, name, known[name], value)
    if preset:
        if preset not in presets:
            raise APIError(
                f"There is no preset {preset!r:.60}. This server has: {', '.join(presets) or 'none'}.", "preset"
            )
        options["preset"] = presets[preset]
    return options | cache_scope(account, *filter(None, [options.get("cache_salt")])), ignored


def _checked(field: str, name: str, declared: Param, value: Any) -> Any:
    if declared.kind is tuple and name in stage_options() and isinstance(value, str) and value.startswith("["):
        value = parse_json(b'{"list": %b}' % value.encode(errors="replace")).get("list")  # as SillyTavern sends it
    if name == "seed" and isinstance(value, int) and value < -1:  # OpenAI's seeds are signed
        value %= 2**64
    if isinstance(value, list | dict) and name != "json_schema":  # before any work on each entry
        limits.at_most(len(value), limits.STRINGS.get(name, limits.ENTRIES), field, "entries")
    try:
        value = declared.check(field, value)
    except OptionError as error:
        raise APIError(str(error), field) from None
    if name == "logit_bias":  # OpenAI's -100 is a ban
        return tuple((token, bias if bias > -100 else -float("inf")) for token, bias in value)
    if name in ("n", "best_of", "beams"):
        limits.at_most(value, limits.BEAMS if name == "beams" else limits.CHOICES, field, "sequences")
    elif name in limits.STRINGS:
        limits.at_most(max(map(len, value), default=0), limits.STRING_CHARACTERS, field, "characters in one entry")
    elif name == "json_schema":  # as JSON text, escapes would count a character several times
        limits.at_most(limits.text_size(json.loads(value)), limits.SCHEMA_CHARACTERS, field, "characters")
    elif isinstance(value, str):
        most = limits.TEXT_CHARACTERS if name in ("suffix", "negative_prompt") else limits.SCHEMA_CHARACTERS
        limits.at_most(len(value), most, field, "characters")
    return value
