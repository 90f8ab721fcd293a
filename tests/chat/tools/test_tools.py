import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unspool
from tests.support.fake import CHATML, FakeTokenizer, babble, fake_model, last_view, only
from tests.text.test_detokenizer import in_pieces
from unspool.text.parsers import hermes
from unspool.text.parsers.base import ToolCallParser

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 5}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}, {"name": "time"}]
CALLS = "{{ tools | map(attribute='function.name') | join('+') }}{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}{% endfor %}"
TEMPLATES = {
    "fallback": (CHATML, '<tool_call>\n{"name": "weather", "arguments": {"city": "}\\""}}\n</tool_call>'),
    "hermes": (
        "{# <tool_call> #}" + CALLS + CHATML,
        'Let me look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "}\\""}}\n</tool_call>',
    ),
    "llama": ('{# ipython "parameters" #}' + CALLS + CHATML, '{"name": "weather", "parameters": {"city": "}\\""}}'),
    "mistral": (
        "{# [TOOL_CALLS] #}" + CALLS + CHATML,
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "}\\""}}]',
    ),
    "mistral-args": ("{# [TOOL_CALLS] [ARGS] #}" + CALLS + CHATML, '[TOOL_CALLS]weather[ARGS]{"city": "}\\""}'),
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
        (call,) = model.chat(tools=TOOLS).send("a", tool_choice=choice, parallel_tool_calls=False, seed=seed).tool_calls
        assert list(json.loads(call["function"]["arguments"])) == (
            ["city"] if call["function"]["name"] == "weather" else []
        )
        assert choice in ("required", call["function"]["name"])
    assert len(model.chat(tools=TOOLS).send("a", max_tokens=9).tokens) == 9


@given(st.lists(st.integers(0, 300), max_size=40))
def test_calls_are_read_however_the_text_is_split(cuts):
    arguments = [{"a": ["}", '\\"']}, {}]
    text = "See <tool\n" + "\n".join(hermes.write_call(f"f{at}", one) for at, one in enumerate(arguments))
    reader = ToolCallParser(hermes.HERMES)
    results = [reader.push(piece) for piece in in_pieces(text, cuts)] + [reader.push("", last=True)]
    assert "".join(shown for shown, _ in results) == "See <tool"
    streamed = [
        json.loads("".join(p.arguments for _, pieces in results for p in pieces if p.number == at)) for at in (0, 1)
    ]
    assert streamed == [json.loads(call["function"]["arguments"]) for call in reader.calls] == arguments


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
