import json
import pathlib
import warnings
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unspool
from tests.support.fake import fake_model
from tests.support.grammars import accepts, compiled
from unspool.sampling.constraints.normalize import normalize


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    path: pathlib.Path
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


K = {"type": "object", "properties": {"k": {"type": "string"}}}
A = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "relaxed"),
    [
        (Home, {"path": "a", "pet": {"kind": "dog"}, "id": 2**62}, {"path": "a", "pet": {"kind": "cow"}, "id": 1}, []),
        (K | {"required": ["k"], "anyOf": [A, {"properties": {"b": {}}}]}, {"k": "x", "a": 1}, {"k": "x", "z": 1}, []),
        (K | {"$ref": "#/$defs/a", "$defs": {"a": A}}, {"k": "x", "a": 1}, {"k": "x"}, []),
        ({"properties": {"p": {"$id": "p.json", "$defs": {"a": A}, "allOf": [{"$ref": "#/$defs/a"}]}}, "$defs": {"a": K}}, {"p": {"a": 1}}, {"p": {"k": "x"}}, []),
        ({"allOf": [K, A]}, {"k": "x", "a": 1}, {"k": 1, "a": 1}, []),
        ({"type": "string", "nullable": True}, None, 1, []),
        ({"properties": {"z": {"anyOf": [{"not": {}}, {"type": "string"}]}, "a": {"$ref": "#/properties/z"}}}, {"z": "", "a": "b"}, {"a": 1}, []),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True, "maximum": 1.7e308}, 2, 1, []),
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False, "uniqueItems": False}, [1], [1, 2], []),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "contains": {"const": 1}}, [1], ["a"], ["contains", "uniqueItems"]),
        ({"type": "string", "format": "uri-reference", "maxLength": 2}, "a", "abc", ["format"]),
        ({"type": "string", "pattern": "^(?!a)", "minLength": 1}, "b", "", ["pattern"]),
        ({"type": "string", "pattern": "a{,3}"}, "b", 1, ["pattern"]),
        (K | {"minProperties": 1, "if": A, "then": A, "not": A}, {"k": ""}, {"k": 1}, ["if", "minProperties", "not"]),
        ({"oneOf": [{"type": "string"}, {"maxLength": 1, "type": "string"}]}, "ab", 1, ["oneOf"]),
    ],
)  # fmt: skip
def test_real_schemas_are_enforced_as_far_as_they_can_be(schema, good, bad, relaxed):
    constraint, named = compiled(json_schema=schema)
    assert (accepts(constraint, json.dumps(good)), accepts(constraint, json.dumps(bad)), named) == (
        True,
        False,
        relaxed,
    )


def test_what_is_relaxed_is_a_warning_and_only_strict_refuses():
    schema = {"const": [1], "uniqueItems": True}
    with pytest.warns(unspool.UnspoolWarning, match="not enforced: uniqueItems"):
        assert fake_model().generate("a", json_schema=schema).parsed == [1]
    with pytest.raises(unspool.OptionError, match="uniqueItems cannot be enforced"):
        fake_model().generate("a", json_schema=schema, strict=True)
    with warnings.catch_warnings(action="error"):
        assert fake_model().generate("a", json_schema={"const": 1, "title": "t", "x-own": 1}, strict=True).parsed == 1


@pytest.mark.parametrize(
    "schema", [{"type": "str"}, {"$ref": "#/nowhere"}, {"properties": []}, {"minimum": "1"}, {"allOf": [False]}]
)
def test_an_invalid_schema_is_a_clear_error(schema):
    with pytest.raises(unspool.OptionError, match="invalid"):
        compiled(json_schema=schema | {"properties": {"a": 1}} if schema == {"properties": []} else schema)


KEYS = st.sampled_from("ab")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.5, "", "a", "ab"]),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v),
    max_leaves=3,
)
LEAVES = st.booleans() | st.fixed_dictionaries({}, optional={
    "type": st.sampled_from(["object", "array", "integer", ["number", "string"]]), "minimum": st.integers(0, 2), "maxLength": st.integers(0, 2),
    "required": st.lists(KEYS, max_size=1), "minItems": st.integers(0, 2), "maxProperties": st.integers(0, 2),
}) | st.builds(dict, enum=st.lists(VALUES, min_size=1, max_size=3))  # fmt: skip
SCHEMAS = st.recursive(LEAVES, lambda inner: st.fixed_dictionaries({}, optional={
    "properties": st.dictionaries(KEYS, inner), "additionalProperties": inner, "items": inner, "prefixItems": st.lists(inner, min_size=1, max_size=2),
    **dict.fromkeys(["anyOf", "oneOf", "allOf"], st.lists(inner, min_size=1, max_size=2)),
}), max_leaves=6)  # fmt: skip


@settings(max_examples=200)
@given(SCHEMAS, st.lists(VALUES, min_size=10, max_size=10))
def test_nothing_invalid_is_allowed_silently(schema, values):
    result = normalize(schema)
    for value in values if not result.relaxed else ():
        if jsonschema.Draft202012Validator(result.schema).is_valid(value):
            jsonschema.Draft202012Validator(schema).validate(value)
