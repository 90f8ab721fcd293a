"""JSON schemas: reading them, and the defaults that suit generation."""

import json
from collections.abc import Mapping
from typing import Any

# Left free, a small model can write whitespace until it runs out of tokens.
COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class ModelSchema(str):
    """A JSON schema as text, with the Pydantic model that it came from."""

    model: Any


def parse_schema(value: Any) -> str:
    """A JSON schema as text, from text, a mapping or a Pydantic model."""
    if isinstance(value, ModelSchema):
        return value
    if hasattr(value, "model_json_schema"):
        text = ModelSchema(parse_schema(value.model_json_schema()))
        text.model = value
        return text
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if isinstance(schema, Mapping):
            return json.dumps(schema, allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply. Use $ref for repeated parts.") from None
    raise TypeError(f"give a JSON schema or a Pydantic model, not {value!r:.60}.")


def closed(schema: Any) -> Any:
    """Allow only the listed properties where a schema is silent on others, which a model would go on inventing."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    result = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        result[key] = closed(schema[key])
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[key], dict):
            result[key] = {name: closed(inner) for name, inner in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = not schema.keys() & {"minProperties", "anyOf", "oneOf", "$ref", "patternProperties"}
    if (
        listed
        and plain
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(n) in listed for n in required)
    ):
        result.setdefault("additionalProperties", False)
    return result
