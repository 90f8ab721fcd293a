import json
from datetime import date

import pytest

import unspool
from tests.support.fake import CHATML, FakeTokenizer, babble, fake_model, last_view, only
from tests.support.families import FAMILIES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 5}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}, {"name": "time"}]
TEMPLATES = {
    "fallback": (CHATML, '<tool_call>\n{"name": "weather", "arguments": {"city": "}\\""}}\n</tool_call>'),
    "hermes": (
        FAMILIES["hermes"],
        'Let me look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "}\\""}}\n</tool_call>',
    ),
    "llama": (FAMILIES["llama"], '{"name": "weather", "parameters": {"city": "}\\""}}'),
    "mistral": (
        FAMILIES["mistral-list"],
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "}\\""}}]',
    ),
    "mistral-args": (
        FAMILIES["mistral-args"].replace("[CALL_ID]{{ c.id }}", ""),
        '[TOOL_CALLS]weather[ARGS]{"city": "}\\""}',
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_call_comes_back_parsed_and_its_result_goes_in(kind):
    template, said = TEMPLATES[kind]
    model = fake_model(template=template, context=1024, defaults={"temperature": 0})
    model.backend.logits = scripted(model.backend.tokenizer, [said, "Sunny."])
    chat = model.chat(tools=TOOLS)
    reply = chat.send("Weather?")
    assert "".join(reply) == ("Let me look." if kind == "hermes" else "")
    (call,) = reply.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("weather", {"city": '}"'})
    assert chat.send_results({call["id"]: {"sky": "clear"}}).text == "Sunny."
    assert '{"sky": "clear"}' in last_view(model) and "time" in last_view(model)
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]


def test_a_sent_result_is_written_as_a_functions_would_be():
    chat = fake_model(context=1024).chat(tools=TOOLS)
    (call,) = chat.send("a", tool_choice="time", parallel_tool_calls=False).tool_calls
    circular = []
    circular.append(circular)
    with pytest.raises(unspool.InputError, match="result cannot be written as JSON"):
        chat.send_results({call["id"]: circular})
    chat.send_results({call["id"]: {"today": date(2030, 1, 2)}}, max_tokens=1).wait()
    assert chat.message(2)["content"] == '{"today": "2030-01-02"}'


def scripted(tokenizer, replies):
    """Prefers the longest token that goes on with its script, whatever the grammar has forced so far."""

    def logits(tokens, size):
        turns = tokenizer.decode(tokens).split("<|im_start|>assistant\n")
        rest = replies[len(turns) - 2][len(turns[-1]) :] + "<|im_end|>"
        return only(tokenizer.encode(rest)[0], size)

    return logits


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("kind", TEMPLATES)
@pytest.mark.parametrize("choice", ["required", "weather"])
def test_even_a_babbling_model_keeps_to_the_schema(kind, choice, control):
    tokenizer = FakeTokenizer(extra=["[TOOL_CALLS]", "<tool_call>"])
    tokenizer.control_ids |= {tokenizer.size - 1, tokenizer.size - 2} if control else set()
    model = fake_model(babble, template=TEMPLATES[kind][0], context=1024, tokenizer=tokenizer)
    for seed in range(3):
        options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_budget": 12, "seed": seed}
        (call,) = model.chat(tools=TOOLS).send("a", **options).tool_calls
        assert list(json.loads(call["function"]["arguments"])) == (
            ["city"] if call["function"]["name"] == "weather" else []
        )
        assert choice in ("required", call["function"]["name"])
    assert len(model.chat(tools=TOOLS).send("a", max_tokens=9).tokens) == 9


@pytest.mark.parametrize(
    ("given", "options", "said"),
    [
        ([{"name": "a b"}], {}, "letters"),
        (TOOLS * 2, {}, "same name"),
        (TOOLS, {"tool_choice": "wether"}, "Did you mean"),
        (None, {"tool_choice": "required"}, "no tools"),
    ],
)
def test_bad_tools_are_clear_errors(given, options, said):
    with pytest.raises(unspool.OptionError, match=said):
        fake_model(context=1024).chat(tools=given).send("a", **options)
