import pytest

import unspool
from tests.support.fake import FakeTokenizer, babble, fake_model, last_view, only

STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"]


def coder(markers, logits=babble, **more):
    tokenizer = FakeTokenizer(extra=markers, **more)
    tokenizer.control_ids |= set(tokenizer.added_tokens.values())
    return fake_model(logits, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (STARCODER, "<s><fim_prefix>a = <fim_suffix>\nb<fim_middle>"),
        (["[PREFIX]", "[SUFFIX]"], "<s>[SUFFIX]\nb[PREFIX]a = "),
    ],
)
def test_each_family_gets_its_own_form(markers, prompt):
    model = coder(markers, adds_bos=True)
    for prefix in ("a = ", model.tokenize("a = ")):
        model.generate(prefix, suffix="\nb", max_tokens=1).wait()
        assert last_view(model) == prompt


def test_what_is_nearest_to_the_gap_stays_and_the_rest_is_reported():
    model = coder(STARCODER)
    prefix, suffix = "".join(map(str, range(100))), "".join(map(str, range(100, 200)))
    reply = model.generate(prefix, suffix=suffix, max_tokens=1).wait()
    before, after = last_view(model).removeprefix("<fim_prefix>").removesuffix("<fim_middle>").split("<fim_suffix>")
    assert prefix.endswith(before) and suffix.startswith(after) and len(before) > 2 * len(after) > 20
    assert reply.usage.dropped_tokens == len(prefix + suffix) - len(before + after)
    assert len(model.generate(prefix, suffix=suffix, max_tokens=200).tokens) == 200


def test_the_next_file_ends_the_reply_and_markers_in_the_code_stay_text():
    model = coder(STARCODER, lambda tokens, size: only(size - 1 if tokens[-1] == 120 else 120, size))
    assert model.generate("<fim_middle>", suffix="<fim_middle>").text == "x"
    assert model.backend.views[-1][0].count(model.tokenize("<fim_middle>")[0]) == 1


def test_a_model_or_a_call_that_cannot_fill_in_says_so():
    with pytest.raises(unspool.OptionError, match="trained to fill in the middle"):
        fake_model().generate("a", suffix="b")
    with pytest.raises(unspool.OptionError, match=r"model\.generate"):
        coder(STARCODER).chat().send("a", suffix="b")
