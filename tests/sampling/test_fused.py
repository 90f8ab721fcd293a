"""The native default chain, against the NumPy stages."""

import itertools

import numpy as np
import pytest

import unspool
from tests.kernels.support import new_session
from tests.sampling.support import chain_of, random_logits, tokenizer_of
from unspool.sampling import LogitBias, MinP, Mirostat, RepetitionPenalty, Sampler, Temperature, TopK, TopP, Typical
from unspool.sampling.chain import AllTokensMasked, SamplerChain
from unspool.sampling.fused import fuse

DEFAULT = TopK(40), TopP(0.95), MinP(0.05), Temperature(0.8)


@pytest.fixture(autouse=True)
def _needs_kernels():
    new_session()


def assert_same_draws(chain, logits, count):
    for _ in range(count):
        pick = chain.pick(logits, traced=False)
        assert pick.token == chain.pick(logits).token
        chain.accept(*pick)


def test_every_combination_draws_the_same_tokens():
    settings = list(itertools.product([1, 2, 40, 500], [0, 0.5, 0.95, 1], [0, 0.05, 1], [0, 1e-9, 0.8, 1, 50]))
    for number, logits in enumerate(random_logits()):
        for seed, (k, p, floor, heat) in enumerate(settings[number % 3 :: 3]):
            chain = chain_of(TopK(k), TopP(p), MinP(floor), Temperature(heat), size=len(logits), seed=seed * 2**57)
            assert chain._fused.draw(logits, chain.seed, 0) is not None
            assert_same_draws(chain, logits, 3)


@pytest.mark.parametrize(
    "before",
    [
        (),
        (RepetitionPenalty(1.5),),
        (LogitBias({5: 30}),),
        (Typical(0.9),),
        (Mirostat(),),
        (lambda ids, logits: np.nan_to_num(logits, neginf=9),),
    ],
)
def test_other_stages_and_ignored_ends_come_first(before):
    for logits in random_logits():
        eog_ids = frozenset(np.argsort(logits)[-3:].tolist())
        chain = SamplerChain(
            Sampler(*before, *DEFAULT), tokenizer_of(len(logits)), [1], seed=7, eog_ids=eog_ids, ignore_eos=True
        )
        assert chain._fused.count == len(DEFAULT)
        assert_same_draws(chain, logits, 12)


def test_only_stages_in_the_default_order_are_fused():
    class _Own(TopK):
        pass

    assert fuse([Temperature(0)], ()).count == 1
    assert fuse([Temperature(2), TopK(5)], ()).count == 1
    assert [fuse(stages, ()) for stages in ([], DEFAULT[1:], DEFAULT[::-1][:2], [TopK(5000)], [_Own(5)])] == [None] * 5


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 5000, 20_010])
def test_broken_logits_are_reported(bad, at):
    logits = np.random.default_rng(0).normal(size=20_011).astype(np.float32)
    logits[at] = bad
    with pytest.raises(unspool.SamplingError, match="NaN or infinity"):
        chain_of(*DEFAULT, size=len(logits)).pick(logits, traced=False)


def test_leaving_nothing_is_reported():
    logits = np.where(np.arange(300) == 2, 0, -np.inf).astype(np.float32)
    chain = SamplerChain(Sampler(*DEFAULT), tokenizer_of(300), [1], seed=0, eog_ids=frozenset([2]), ignore_eos=True)
    with pytest.raises(AllTokensMasked, match="ignore_eos"):
        chain.pick(logits, traced=False)
