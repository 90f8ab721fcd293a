"""Each stage against llama.cpp's C sampler or transformers' processor."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.special import softmax
from scipy.stats import chisquare

from tests.sampling.support import chain_of, left_by, left_by_llama, random_logits
from tests.support.fake import IM_END, FakeTokenizer
from unspool import sampling as s
from unspool.backends.llamacpp.native import lib
from unspool.sampling.candidates import Candidates
from unspool.sampling.draw import draw

HISTORY = np.random.default_rng(1).integers(97, 103, 90).tolist()


def assert_same(ours, theirs, tolerance=1e-4):
    """Tied tokens may trade places, and rounding may move a cut by a sliver of probability."""
    ours, theirs = np.sort(ours)[::-1], np.sort(theirs)[::-1]
    assert np.abs(softmax(ours.astype(float)) - softmax(theirs.astype(float))).sum() < tolerance


@pytest.mark.parametrize(
    ("stage", "name", "arguments"),
    [
        *[(s.TopK(k), "top_k", [k]) for k in (1, 40, 299, 600, 10**6)],
        *[(s.TopP(p), "top_p", [p, 1]) for p in (0, 0.3, 0.95)],
        *[(s.MinP(p), "min_p", [p, 1]) for p in (0.05, 1)],
        *[(s.Typical(p), "typical", [p, 1]) for p in (0.2, 0.9)],
        *[(s.Temperature(t), "temp", [t]) for t in (0, 0.7, 3)],
        (s.DynamicTemperature(1, 0.6, 1.3), "temp_ext", [1, 0.6, 1.3]),
        (s.TopNSigma(1.5), "top_n_sigma", [1.5]),
        (s.XTC(1, 0.02), "xtc", [1, 0.02, 1, 0]),
    ],
    ids=lambda value: repr(value) if isinstance(value, s.Stage) else "",
)
def test_agrees_with_llama_cpp(stage, name, arguments):
    for logits in random_logits():
        # Its entropy and its count of tokens take masked ones in, so it gets only the others.
        visible = logits[logits > -np.inf]
        theirs, _ = left_by_llama(getattr(lib, f"llama_sampler_init_{name}")(*arguments), visible)
        if not np.isnan(theirs).any() and not (name == "typical" and visible.max() > 400):  # there it takes log(0)
            assert_same(
                left_by(stage, logits), np.pad(theirs, (0, len(logits) - len(theirs)), constant_values=-np.inf), 2e-3
            )


@pytest.mark.parametrize(
    ("stage", "processor"),
    [
        (s.Epsilon(0.003), hf.EpsilonLogitsWarper(0.003)),
        (s.Eta(0.003), hf.EtaLogitsWarper(0.003)),
        (s.MinP(0.1), hf.MinPLogitsWarper(0.1)),
        *[(s.NoRepeatNGram(n), hf.NoRepeatNGramLogitsProcessor(n)) for n in (1, 2, 3, 95)],
        (s.RepetitionPenalty(1.3, -1), hf.RepetitionPenaltyLogitsProcessor(1.3)),
        (s.LogitBias({5: 2.0, 7: -900.0}), hf.SequenceBiasLogitsProcessor([[[5], 2.0], [[7], -900.0]])),
    ],
    ids=lambda value: repr(value) if isinstance(value, s.Stage) else "",
)
def test_agrees_with_transformers(stage, processor):
    for logits in random_logits():
        theirs = copy.deepcopy(processor)(torch.tensor([HISTORY]), torch.tensor(logits)[None])[0].numpy()
        np.testing.assert_allclose(left_by(stage, logits, HISTORY), theirs, rtol=1e-6)
        np.testing.assert_array_equal(left_by(copy.deepcopy(processor), logits, HISTORY), theirs)


@pytest.mark.parametrize("window", [1, 20, 200])
def test_penalties_agree_with_llama_cpp(window):
    stages = [s.RepetitionPenalty(1.2, window), s.FrequencyPenalty(0.3, window), s.PresencePenalty(0.4, window)]
    for logits in random_logits():
        theirs, _ = left_by_llama(lib.llama_sampler_init_penalties(len(logits), window, 1.2, 0.3, 0.4), logits, HISTORY)
        for stage in stages:
            logits = left_by(stage, logits, HISTORY)
        np.testing.assert_allclose(logits, theirs, rtol=1e-5, atol=1e-5)


def test_dry_agrees_with_llama_cpp(smol):
    tokenizer, rng, penalised = smol.client.tokenizer, np.random.default_rng(2), 0
    words = smol.tokenize(" a b c") * 6 + smol.tokenize(":") + smol.tokenize('."')
    for _ in range(40):
        history = [*rng.choice(words, 40).tolist()] * 2
        history = history[: rng.integers(45, 80)]
        breakers = (ctypes.c_char_p * 2)(b":", b'"')
        reference = lib.llama_sampler_init_dry(tokenizer._vocab, 0.8, 1.75, 2, 64, breakers, 2)
        theirs, _ = left_by_llama(reference, np.zeros(tokenizer.size, np.float32), history)
        dry = s.Sampler(s.DRY(0.8, 1.75, 2, 64, (":", '"'), penalize_all=True))
        chain = s.chain.SamplerChain(dry, tokenizer, history, seed=0, eog_ids=frozenset())
        np.testing.assert_allclose(
            chain.pick(np.zeros(tokenizer.size, np.float32)).trace[-1][1].logits, theirs, rtol=1e-4
        )
        penalised += theirs.min() < 0
    assert penalised > 15


@pytest.mark.parametrize(
    ("stage", "name", "arguments"),
    [
        (s.Mirostat(1, 4, 0.2), "mirostat", [3000, 0, 4, 0.2, 100]),
        (s.Mirostat(2, 4, 0.2), "mirostat_v2", [0, 4, 0.2]),
        (s.AdaptiveP(0.3, 0.8), "adaptive_p", [0.3, 0.8, 0]),
    ],
)
def test_stages_with_state_follow_llama_cpp_over_many_draws(stage, name, arguments):
    reference, chain = getattr(lib, f"llama_sampler_init_{name}")(*arguments), chain_of(stage, size=3000)
    rng = np.random.default_rng(3)
    for _ in range(60):
        logits = (rng.normal(size=3000) * 3).astype(np.float32)
        theirs, token = left_by_llama(reference, logits)
        trace = chain.pick(logits).trace
        assert_same(trace[-1][1].spread(trace[-1][1].logits, 3000, -np.inf), theirs, 0.01)
        lib.llama_sampler_accept(reference, token)
        chain.accept(token, trace)


@pytest.mark.parametrize("z", [0, 0.5, 0.95])
def test_tail_free_and_top_a_follow_their_definitions(z):
    for logits in random_logits():
        probs = sorted(softmax(logits[logits > -np.inf].astype(float)), reverse=True)
        bends = [abs(probs[i] - 2 * probs[i + 1] + probs[i + 2]) for i in range(len(probs) - 2)]
        whole, total, kept = sum(bends), 0, 0
        while (total := total + bends[kept] / whole) <= z:
            kept += 1
        assert np.isfinite(left_by(s.TailFree(z), logits)).sum() == pytest.approx(max(1, kept), rel=1e-3)
        if z:
            assert np.isfinite(left_by(s.TopA(z), logits)).sum() == sum(p >= z * probs[0] ** 2 for p in probs)


def test_top_keeps_the_lowest_ids_among_ties():
    for logits in random_logits():
        for k in (2, 40, 512, 513):
            assert Candidates(logits).top(k).ids.tolist() == sorted(np.argsort(-logits, kind="stable")[:k])


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits = np.random.default_rng(4).normal(size=30).astype(np.float32)
    candidates = Candidates(logits, np.arange(30) * 1000)
    draws = [draw(candidates, **{"seed": 5, "position": 5, varying: n}) // 1000 for n in range(20_000)]
    assert chisquare(np.bincount(draws, minlength=30), softmax(logits.astype(float)) * len(draws)).pvalue > 0.01


def test_a_draw_does_not_depend_on_which_losers_were_cut():
    candidates = Candidates(np.random.default_rng(5).normal(size=500).astype(np.float32))
    for seed in range(50):
        winner = draw(candidates, seed, 0)
        assert all(
            draw(candidates.keep((candidates.ids % step == 0) | (candidates.ids == winner)), seed, 0) == winner
            for step in (3, 50)
        )


@pytest.mark.parametrize("kind", [s.RepetitionPenalty, s.FrequencyPenalty, s.PresencePenalty])
def test_penalties_spare_a_dialogues_structure(kind):
    history = [*FakeTokenizer().encode("Bo: hi\nЯна: yes, so: no\n"), IM_END]
    spared = {*"Bo:\nЯна ".encode(), IM_END}
    for penalize_all in (False, True):
        logits = left_by(kind(2, penalize_all=penalize_all), np.ones(300, np.float32), history)
        assert set(np.flatnonzero(logits < 1)) == set(history) - (set() if penalize_all else spared)


def test_stages_compose_in_any_order():
    stages = [
        s.TopK(50), s.TopP(0.9), s.MinP(0.02), s.Typical(0.9), s.TailFree(0.95), s.TopA(0.1), s.Epsilon(1e-3), s.Eta(1e-3),
        s.TopNSigma(2), s.XTC(0.5), s.Temperature(1.5), s.DynamicTemperature(1, 0.5), s.Mirostat(1), s.Mirostat(2),
        s.AdaptiveP(0.4), s.DRY(1), s.RepetitionPenalty(1.2), s.FrequencyPenalty(0.1), s.LogitBias({3: 1}), s.TopK(1),
    ]  # fmt: skip
    rng = np.random.default_rng(6)
    for logits in random_logits():
        for _ in range(10):
            chain = chain_of(
                *(stages[at] for at in rng.permutation(len(stages))[:8]), size=len(logits), history=HISTORY
            )
            for _ in range(3):
                token, trace = chain.pick(logits)
                assert logits[token] > -np.inf
                chain.accept(token, trace)
