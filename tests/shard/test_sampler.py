import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Request, Sampling
from shardline_shard.sampling import sampler

SIZE = 200


def logits_for(seed):
    return np.random.default_rng(seed).normal(scale=3, size=SIZE).astype(np.float32)


def choose(logits, prompt=(0,), generated=(), processed=True, top=SIZE, **sampling):
    request = Request(
        prompt, 1, (), Sampling(**sampling), top_n_tokens=top, sampler_logprobs=processed
    )
    return sampler.choose(logits, request, [*prompt, *generated])


@given(
    seed=st.integers(0, 999),
    penalty=st.sampled_from([0.7, 1.0, 1.4]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([1, 7, 60, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    typical_p=st.sampled_from([0.2, 0.8, 1.0]),
)
def test_the_distribution_is_that_of_transformers(
    seed, penalty, temperature, top_k, top_p, typical_p
):
    logits, prompt = logits_for(seed), tuple(range(0, SIZE, 3))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    scores = torch.from_numpy(logits.copy())[None]
    for step in steps:
        scores = step(torch.tensor([prompt]), scores)
    expected = {i: lp for i, lp in enumerate(scores[0].log_softmax(0).tolist()) if lp > -math.inf}

    filters = {"top_k": top_k, "top_p": top_p, "typical_p": typical_p}
    choice = choose(logits, prompt, repetition_penalty=penalty, temperature=temperature, **filters)
    assert dict(choice.top) == pytest.approx(expected, abs=1e-4)
    assert choice.logprob == pytest.approx(expected[choice.id], abs=1e-4)
    assert [logprob for _, logprob in choice.top] == sorted(dict(choice.top).values(), reverse=True)


def test_draws_follow_the_probabilities_across_seeds_and_across_positions():
    probabilities = [0.1, 0.6, 0.05, 0.25]
    logits = np.log(np.array(probabilities, dtype=np.float32))
    by_seed = [choose(logits, top=0, temperature=1, seed=seed).id for seed in range(3000)]
    by_position = [choose(logits, (0,), [0] * n, top=0, temperature=1).id for n in range(3000)]
    for draws in (by_seed, by_position):
        assert np.bincount(draws) / 3000 == pytest.approx(probabilities, abs=0.03)


def test_frequency_and_presence_penalties_count_only_generated_tokens():
    flat = np.zeros(4, dtype=np.float32)
    choice = choose(flat, (0, 0, 0), (1, 2, 2, 2), frequency_penalty=0.5, presence_penalty=0.25)
    logprobs = dict(choice.top)
    assert [logprobs[i] - logprobs[3] for i in range(3)] == pytest.approx([0, -0.75, -1.75])


def test_model_logprobs_take_no_notice_of_penalties_or_filters():
    logits = logits_for(0)
    best = int(logits.argmax())
    choice = choose(logits, (best,), processed=False, repetition_penalty=9, temperature=2, top_k=1)
    expected = torch.from_numpy(logits).log_softmax(0)
    assert choice.id != best
    assert choice.logprob == pytest.approx(expected[choice.id].item(), abs=1e-5)
    assert choice.top[0] == (best, pytest.approx(expected[best].item(), abs=1e-5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [5e-324, 1e-30, 1e300])
@pytest.mark.parametrize("penalty", [5e-324, 1.0, 1e300])
@pytest.mark.parametrize("mass", [1e-12, 1 - 1e-12, 1.0])
def test_extreme_settings_still_give_a_token_and_finite_logprobs(temperature, penalty, mass):
    settings = {"temperature": temperature, "repetition_penalty": penalty}
    choice = choose(logits_for(1), tuple(range(50)), top_p=mass, typical_p=mass, **settings)
    assert choice.id in dict(choice.top)
    assert all(math.isfinite(logprob) for _, logprob in choice.top)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_never_become_a_token(bad):
    logits = logits_for(0)
    logits[17] = bad
    with pytest.raises(RequestError) as caught:
        choose(logits)
    assert caught.value.code is ErrorCode.NON_FINITE


@pytest.mark.parametrize("spread", [0.1, 1, 2, 3, 6])
def test_top_p_keeps_the_nucleus_of_a_large_vocabulary_however_flat(spread):
    logits = np.random.default_rng(0).normal(0, spread, 5000).astype(np.float32)
    warped = transformers.TopPLogitsWarper(0.9)(None, torch.from_numpy(logits)[None].double())
    kept = dict(choose(logits, top=5000, temperature=1, top_p=0.9).top)
    assert sorted(kept) == warped[0].isfinite().nonzero().flatten().tolist()
