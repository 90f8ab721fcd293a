"""Users' stages, transforms, bans, constraints and reports."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pydantic
import pytest
from scipy.special import log_softmax

import unspool
from tests.support.fake import END, FakeTokenizer, babble, fake_model, only
from unspool import sampling
from unspool.sampling import REDRAW, EndOn, Sampler, Stage, TopK, param


@dataclass(frozen=True)
class Below(Stage):
    limit: int = param(0, "Only ids below this.", option="test_below", low=0, off=0)

    def apply(self, candidates, step):
        return candidates.keep(candidates.ids < self.limit)


@dataclass(frozen=True)
class Counting(Stage):
    """Its state must always be the reply itself."""

    def initial(self):
        return ()

    def apply(self, candidates, step):
        assert list(step.state) == step.recent(step.position).tolist()
        return candidates

    def advance(self, state, before, after, token):
        return (*state, token)


def below_d(input_ids, logits):
    logits[100:] = -np.inf
    return logits


@pytest.mark.parametrize("how", [{"sampler": Sampler(below_d)}, {"stages": [Below(100)]}, {"test_below": 100}])
@pytest.mark.parametrize("mode", [{}, {"beams": 3}, {"n": 2}])
def test_a_users_stage_works_in_every_mode(how, mode):
    model = fake_model()
    for reply in (
        model.generate("p", max_tokens=20, **how, **mode),
        model.chat(**how).send("p", max_tokens=20, **mode),
    ):
        assert all(re.fullmatch("[abc ]{10,}", choice.text) for choice in reply.choices)


def test_a_transform_sees_everything_and_may_replace_the_token():
    calls = []

    def shout(input_ids, next_probs, next_token):
        calls.append((input_ids.tolist(), next_probs.copy(), next_token))
        return ord(chr(next_token).upper())

    reply = fake_model().generate("pq", transform=[shout, lambda ids, probs, token: token], top_k=3, max_tokens=90)
    assert reply.text.isupper() and len(calls) == 90 and calls[-1][0] == [112, 113, *reply.tokens[:-1]]
    for _, probs, token in calls:
        assert probs.shape == (FakeTokenizer().size,) and probs.sum() == pytest.approx(1)
        assert np.count_nonzero(probs) <= 3 and probs[token] > 0


def test_redraw_runs_the_stages_again_and_state_advances_once():
    model = fake_model()
    best = np.argsort(-babble([112], 300))

    def not_the_best_two(input_ids, next_probs, token):
        return REDRAW if token in best[:2] else token

    reply = model.generate("p", sampler=Sampler(Counting(), TopK(1)), transform=not_the_best_two, max_tokens=20)
    assert reply.tokens[0] == best[2] and len(reply.tokens) == 20


def test_end_on_bad_tokens():
    model = fake_model()
    whole = model.generate("p", seed=1, max_tokens=30).tokens
    reply = model.generate("p", seed=1, transform=EndOn([whole[9], *range(1000, 11_000)]))
    assert (reply.tokens, reply.finish_reason) == (whole[: whole.index(whole[9])], "transform")


def nan(input_ids, logits):
    return logits * np.nan


def narrow(input_ids, logits):
    return logits[:5]


def nothing(input_ids, logits):
    return np.full_like(logits, -np.inf)


def picky(input_ids, next_probs, next_token):
    return REDRAW


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"sampler": Sampler(nan, TopK(3))}, "nan returned NaN"),
        ({"sampler": Sampler(narrow)}, r"narrow returned shape \(5,\)"),
        ({"sampler": Sampler(lambda ids, logits: None)}, "returned None"),
        ({"sampler": Sampler(nothing)}, "nothing left no token"),
        ({"logit_bias": dict.fromkeys(range(FakeTokenizer().size), False)}, "LogitBias left no token"),
        ({"transform": picky}, "transform picky left no token"),
        *[
            ({"transform": lambda *_, value=value: value}, "Return a token id")
            for value in (None, "a", -1, 999, 1.0, True)
        ],
    ],
)
def test_a_misbehaving_hook_is_named_and_others_go_on(options, said):
    model = fake_model()
    other = model.generate("a", max_tokens=30)
    with pytest.raises(unspool.SamplingError, match=said):
        model.generate("b", **options).wait()
    assert len(other.tokens) == 30


def catty(tokens, size):
    """Writes "cat" in many ways, and little else."""
    logits = babble(tokens, size) - 4
    logits[[FakeTokenizer().ids[piece] for piece in (b" cat", b"cat", b" Cat", b"ca", b"at", b"c", b"A", b"T")]] = 2
    return logits


@pytest.mark.parametrize("pool", [{"context": 512}, {"context": 8}, {"recurrent": True}])
def test_a_banned_phrase_never_appears_in_any_tokenization_or_case(pool):
    model = fake_model(catty, **pool)
    assert model.generate("p", seed=0, max_tokens=150).text.lower().count("cat") > 20
    for seed in range(4):
        reply = model.generate("p", seed=seed, max_tokens=150, banned=["CAT", "at ca"], stages=[Counting()])
        streamed = "".join(reply)
        assert streamed == reply.text == model.detokenize(reply.tokens) and len(reply.tokens) == 150
        assert not re.search("cat|at ca", streamed.lower()) and "ca" in streamed


def test_a_banned_phrase_split_within_a_character():
    def llamas(tokens, size):
        data = "🦙".encode()
        return only(data[data.index(tokens[-1]) + 1] if tokens[-1] in data[:3] else data[0], size) + babble(
            tokens, size
        )

    assert fake_model(llamas).generate("p", max_tokens=8).text == "🦙🦙"
    assert "🦙" not in fake_model(llamas).generate("p", max_tokens=8, banned="🦙").text


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.mark.parametrize("seed", range(3))
def test_constraints(seed):
    model = fake_model(context=256, defaults={"seed": seed})
    for schema in (Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())):
        reply = model.generate("p", json_schema=schema)
        assert Pet.model_validate_json(reply.text) and reply.finish_reason == "stop"
    assert re.fullmatch(r"é[a-f]{3}-\d", model.generate("p", regex=r"é[a-f]{3}-[0-9]").text)
    assert model.chat().send("p", choices=['"yes"', "нет", "a|b"]).text in ('"yes"', "нет", "a|b")
    assert re.fullmatch(r"\((x|y)\)", model.generate("p", grammar='root ::= "(" ("x" | "y") ")"').text)
    assert re.fullmatch("[ab]{2}", model.generate("p", grammar="start: A A\nA: /[ab]/").text)
    assert model.generate("p", choices=["ab", "ac", "bc"], banned=["ab", "ac"]).text == "bc"


def test_a_constraint_may_end_early_with_any_end_token():
    model = fake_model(lambda tokens, size: only(END + 2, size))
    assert model.generate("p", regex="a+", temperature=0).text == "a"


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json_schema": "{"},
        {"regex": "("},
        {"grammar": "root ::= x"},
    ],
)
def test_a_constraint_that_cannot_be_met_is_refused_at_once(options):
    with pytest.raises(unspool.OptionError, match=next(iter(options))):
        fake_model().generate("p", **options)


def test_reports_give_the_models_odds_and_what_each_stage_did():
    reply = fake_model().generate("p", sampler=Sampler(TopK(4), sampling.Temperature(0)), logprobs=5, max_tokens=3)
    expected = log_softmax(babble([112], FakeTokenizer().size))
    first = reply.logprobs[0]
    assert [report.token for report in reply.logprobs] == reply.tokens and first.probability == 1
    assert [odds.logprob for odds in first.top] == pytest.approx(np.sort(expected)[::-1][:5], abs=1e-5)
    assert first.stages == (("TopK", 4), ("Temperature", 1))
    assert [odds.removed_by for odds in first.top] == [None, *["Temperature"] * 3, "TopK"]


def test_score_gives_each_tokens_logprob_past_the_context():
    model, tokens = fake_model(), [97 + number % 20 for number in range(200)]
    scores = model.score(tokens, after="p")
    expected = [
        log_softmax(babble(view, 300))[token] for (view, _), token in zip(model.backend.views, tokens, strict=True)
    ]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert all(view[-1] == token for (view, _), token in zip(model.backend.views[1:], tokens, strict=False))


def test_a_users_class_takes_no_built_in_stages_name_or_keyword(tmp_path):
    model, before = fake_model(), dict(sampling.STAGES)
    plain = model.generate("a", seed=1, top_k=3, max_tokens=20).text
    try:

        class TopK(sampling.Stage):
            pass

        class Broken(sampling.TopK):
            rank = 0

            def apply(self, candidates, step):
                raise AssertionError

        assert model.generate("a", seed=1, top_k=3, max_tokens=20).text == plain
        with pytest.raises(unspool.OptionError, match="Rename it"):
            sampling.Sampler(TopK()).save(tmp_path / "preset")
    finally:
        sampling.STAGES.clear()
        sampling.STAGES.update(before)
