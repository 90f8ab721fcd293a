"""Through Anthropic's own client, which checks each answer against its types."""

import json

import anthropic
import pytest

from tests.server.support import CITY, call, scripted
from tests.support.fake import last_view

HELLO = {"model": "any", "max_tokens": 300, "messages": [{"role": "user", "content": "Hello"}]}
WEATHER = {"name": "weather", "description": "Now.", "input_schema": CITY}


def client(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True).messages


def streamed(api, **body):
    with api.stream(**body) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("ask", [streamed, lambda api, **body: api.create(**body)], ids=["stream", "whole"])
def test_a_tool_loop_with_thinking(ask):
    calls = call("weather", city="Oslo") + "\n" + call("weather", city="Riga")
    with scripted(f"<think>\nHm.\n</think>\n\nWait.\n{calls}", "Cold.") as (url, model):
        body = HELLO | {"tools": [WEATHER], "thinking": {"type": "enabled", "budget_tokens": 100}}
        first = ask(client(url), **body)
        thought, text, *uses = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert [(use.name, use.input) for use in uses] == [("weather", {"city": city}) for city in ("Oslo", "Riga")]
        results = [
            {"type": "tool_result", "tool_use_id": uses[0].id, "content": "Snow"},
            {
                "type": "tool_result",
                "tool_use_id": uses[1].id,
                "content": [{"type": "text", "text": "Lost"}],
                "is_error": True,
            },
            {"type": "text", "text": "Well?"},
        ]
        history = [
            *body["messages"],
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = ask(client(url), **body | {"messages": history})
        seen = last_view(model)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    assert seen.startswith("[True]") and seen.index("Snow") < seen.index("Error:\nLost") < seen.index("Well?")
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens > second.usage.input_tokens > 0


def test_prefill_stop_sequences_and_the_bound():
    with scripted(" two, three") as (url, model):
        prefilled = HELLO | {"messages": [*HELLO["messages"], {"role": "assistant", "content": "one,"}]}
        reply = streamed(client(url), **prefilled, stop_sequences=["zz", "thr"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" two, ", "stop_sequence", "thr")
        assert last_view(model).startswith("[False]") and "assistant\none, two" in last_view(model)
        assert client(url).create(**HELLO | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_counting_agrees_with_usage_and_a_changing_header_is_left_out():
    system = [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Be brief."}]
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Rex"},
    }
    body = {"model": "m", "system": system, "tools": [WEATHER], "messages": [{"role": "user", "content": [document]}]}
    with scripted("Yes.") as (url, model):
        assert (
            client(url).count_tokens(**body).input_tokens == client(url).create(**body, max_tokens=9).usage.input_tokens
        )
        assert (
            "billing" not in last_view(model) and "Be brief." in last_view(model) and "Notes\nRex" in last_view(model)
        )


def test_a_forced_tool_a_format_and_a_hosted_tool():
    yes = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}
    tools = [WEATHER, {"name": "agree", "input_schema": yes}, {"type": "web_search_20250305", "name": "web_search"}]
    with scripted(call("agree", ok=True), '{"ok": true}') as (url, _):
        raw = client(url).with_raw_response.create(**HELLO, tools=tools, tool_choice={"type": "tool", "name": "agree"})
        assert [(one.name, one.input) for one in raw.parse().content] == [("agree", {"ok": True})]
        assert raw.headers["x-unspool-ignored"] == "tools.web_search_20250305"
        shaped = client(url).create(**HELLO, output_config={"format": {"type": "json_schema", "schema": yes}})
        assert json.loads(shaped.content[0].text) == {"ok": True}


def test_errors_and_models_have_its_shapes():
    far = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "a.png"}}]}]
    with scripted("Yes.", api_key="secret") as (url, _):
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client(url).create(**HELLO)
        with pytest.raises(anthropic.BadRequestError, match="base64 image"):
            streamed(client(url, "secret"), **HELLO | {"messages": far})
        listed = anthropic.Anthropic(base_url=url, api_key="secret", _strict_response_validation=True).models.list()
        assert [one.type for one in listed] == ["model"]
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
