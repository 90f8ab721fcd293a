"""llama-server's routes, over plain HTTP."""

import json

import httpx
import pytest

from tests.server.support import hosted, scripted
from tests.support.fake import CHATML, FakeTokenizer, fake_model, last_view


@pytest.fixture(scope="module")
def model():
    tokenizer = FakeTokenizer(adds_bos=True, extra=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    with fake_model(context=256, tokenizer=tokenizer, defaults={"top_k": 7}) as one:
        yield one


@pytest.fixture(scope="module")
def http(model):
    with hosted(model) as url, httpx.Client(base_url=url) as client:
        yield client


def test_a_completion_whole_and_streamed_is_the_librarys(http, model):
    body = {"prompt": "Once", "n_predict": 6, "seed": 2, "n_probs": 3, "return_tokens": True, "cache_prompt": True}
    wanted, whole = model.generate("Once", max_tokens=6, seed=2).wait(), http.post("/completion", json=body).json()
    assert (whole["content"], whole["tokens"], whole["stop_type"]) == (wanted.text, wanted.tokens, "limit")
    assert (whole["tokens_evaluated"], whole["tokens_cached"], whole["timings"]["predicted_n"]) == (5, 4, 6)
    assert [(one["id"], len(one["top_logprobs"])) for one in whole["completion_probabilities"]] == [
        (id, 3) for id in wanted.tokens
    ]
    *parts, last = (
        json.loads(line[6:]) for line in http.post("/completion", json=body | {"stream": True}).text.split("\n\n")[:-1]
    )
    assert "".join(part["content"] for part in parts) == wanted.text and not any(part["stop"] for part in parts)
    assert [id for part in parts for id in part["tokens"]] == wanted.tokens
    assert (last["stop"], last["content"], last["generation_settings"]["seed"]) == (True, "", 2)


@pytest.mark.parametrize(("stop", "ending"), [([], ("one two", "eos", "")), (["x", " t"], ("one", "word", " t"))])
def test_why_it_stopped(stop, ending):
    with scripted("one two") as (url, _):
        answer = httpx.post(f"{url}/completion", json={"prompt": "a", "stop": stop}).json()
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == ending


def test_prompts_may_be_mixed_and_several(http, model):
    http.post("/completion", json={"prompt": ["a", 98, "c"], "n_predict": 1}).raise_for_status()
    assert last_view(model) == "<s>abc"
    several = http.post("/completion", json={"prompt": ["a", [98, "c"]], "n_predict": 1, "n_cmpl": 2}).json()
    assert [(one["index"], one["prompt"]) for one in several] == list(enumerate(["a", "a", "bc", "bc"]))
    assert http.post("/completion", json={"prompt": [[98], 98]}).json()["error"]["code"] == 400


@pytest.mark.parametrize("suffix", ["", "end"])
def test_infill(http, model, suffix):
    body = {
        "input_prefix": "x",
        "prompt": " = ",
        "input_suffix": suffix,
        "input_extra": [{"filename": "b.py", "text": "y"}],
    }
    assert http.post("/infill", json=body | {"n_predict": 1}).json()["tokens_predicted"] == 1
    assert last_view(model) == f"<s><fim_prefix>b.py\ny\n\nx = <fim_suffix>{suffix}<fim_middle>"


def test_props_and_a_prompt_that_equals_the_chats(http, model):
    props, messages = http.get("/props").json(), [{"role": "user", "content": "Hi"}]
    settings = props["default_generation_settings"]
    assert (props["chat_template"], props["total_slots"], settings["n_ctx"], settings["params"]["top_k"]) == (
        CHATML,
        8,
        256,
        7,
    )
    http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    assert "<s>" + http.post("/apply-template", json={"messages": messages}).json()["prompt"] == last_view(model)
