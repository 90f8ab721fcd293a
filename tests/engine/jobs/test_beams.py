import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import unspool
from tests.support.fake import END, checksum, fake_model
from unspool import sampling

LETTERS = [97, 98, 99]


def few(tokens, size):
    logits = np.full(size, -np.inf, np.float32)
    logits[[*LETTERS, END]] = np.random.default_rng(checksum(tokens)).normal(size=4) * 1.5
    return logits


def exhaustive(prompt, longest, length_penalty):
    found = []
    for length in range(longest + 1):
        for body in itertools.product(LETTERS, repeat=length):
            path = [*body, END] if length < longest else body
            total = sum(log_softmax(few([*prompt, *path[:at]], 300))[token] for at, token in enumerate(path))
            found.append((total / len(path) ** length_penalty, list(body)))
    return sorted(found, reverse=True)


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
@pytest.mark.parametrize("pool", [{}, {"max_sequences": 2, "cache_tokens": 64}])
def test_a_wide_beam_equals_exhaustive_search(length_penalty, pool):
    with fake_model(few, **pool) as model:
        reply = model.generate([1, 2], beams=128, n=10, max_tokens=4, length_penalty=length_penalty)
        expected = exhaustive([1, 2], 4, length_penalty)[:10]
        assert [choice.tokens for choice in reply.choices] == [tokens for _, tokens in expected]
        assert [choice.score for choice in reply.choices] == pytest.approx([score for score, _ in expected], abs=1e-5)


def test_beams_share_the_prompt_and_stream_what_they_agree_on():
    model = fake_model(context=256)
    reply = model.generate("p" * 100, beams=4, max_tokens=60)
    pieces = list(reply)
    assert "".join(pieces) == reply.text and len(pieces) > 3
    assert model.stats().evaluated == 100 + 59 * 4


@pytest.mark.parametrize("pool", [{}, {"cache_tokens": 64}, {"can_shift": False}])
def test_beams_go_past_the_context(pool):
    reply = fake_model(**pool).generate("start", beams=3, max_tokens=150)
    assert len(reply.tokens) == 150 and reply.usage.dropped_tokens >= 155 - 64


def test_beams_obey_transforms_stops_bans_and_constraints():
    model = fake_model(few)

    def no_a(input_ids, next_probs, token):
        return sampling.REDRAW if token == 97 else token

    def texts(**options):
        return [choice.text for choice in model.generate("p", beams=4, n=4, max_tokens=8, **options).choices]

    assert all("a" not in text for text in texts(transform=no_a, ignore_eos=True))
    assert all("ab" not in text and len(text) == 8 for text in texts(banned="AB", ignore_eos=True))
    assert all("c" not in text for text in texts(stop="c"))
    assert sorted(texts(regex="[ab]{2}")) == ["aa", "ab", "ba", "bb"]
    assert texts(temperature=0) == texts()
    with pytest.raises(unspool.SamplingError, match="transform"):
        texts(transform=lambda *_: sampling.REDRAW)


def test_n_samples_cost_one_evaluation_of_the_prompt():
    model = fake_model(context=256)
    reply = model.generate("p" * 100, n=5, max_tokens=10, seed=4)
    assert len({choice.text for choice in reply.choices}) == 5 and reply.usage.completion_tokens == 50
    assert model.stats().evaluated == 100 + len({c.text[:at] for c in reply.choices for at in range(1, 10)})
    assert reply.text == model.generate("p" * 100, max_tokens=10, seed=4).text
