"""JSON schemas as users give them, and the whitespace that suits generation."""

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
