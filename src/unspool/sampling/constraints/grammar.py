"""Each kind of constraint as an llguidance grammar."""

import json
from typing import Any

from unspool.sampling.constraints.schema import COMPACT_JSON, closed


def grammar_of(kind: str, value: Any) -> str:
    import llguidance

    if kind == "json_schema":
        value = value if '"allOf"' in value else json.dumps(closed(json.loads(value)))
        return llguidance.LLMatcher.grammar_from_json_schema(value, defaults=COMPACT_JSON)  # type: ignore[arg-type]
    if kind == "regex":
        return llguidance.LLMatcher.grammar_from_regex(value)
    if kind == "choices":
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    return llguidance.grammar_from("gbnf" if "::=" in value and "start:" not in value else "lark", value)
