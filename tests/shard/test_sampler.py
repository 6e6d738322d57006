import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Request, Sampling
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.sampling import NUM_UNFILTERED, SamplerGraph, sample
from shardline_shard.sampling import sampler
from shardline_shard.sampling.answers import Answers, Places, answer
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.narrowing import Narrowing
from tests.support.sampling import Sieve, assert_as_reference, random_step

SIZE = 200
slow = partial(pytest.param, marks=pytest.mark.slow)


def on_the_cpu(chooser, plan, logits):
    return answer(chooser, plan, logits.split(48))


def in_fixed_shapes(chooser, plan, logits, stages=None):
    """As a static device does, in runs of 16 rows. Adds the graphs that it ran to `stages`."""
    graph = SamplerGraph(mask := torch.from_numpy(chooser.spelled_mask), chooser.vocab_size, 16)
    answers, stages = Answers(chooser, plan), [] if stages is None else stages

    def run(stage, inputs):
        stages.append(stage)
        given = [mask[None] if each is None else each for each in inputs]
        return graph.run(Bucket(16, 1, 0, stage), (), (), given)

    for start in range(0, len(answers.places.rows), 16):
        _, chunks, positions = (each[start : start + 16] for each in answers.places)
        places, rows = Places(range(len(chunks)), chunks, positions), logits[start:][: len(chunks)]
        settings = answers.settings(places, len(rows))
        plain = torch.from_numpy(settings[:, :NUM_UNFILTERED]).float()
        choices, _ = graph.choose(rows, rows, mask[None], plain)
        answers.settle(places, rows, settings, partial(sample, run, chooser, choices))
    return answers.results()


WAYS = [on_the_cpu, in_fixed_shapes]
both_ways = pytest.mark.parametrize("way", WAYS)


def chunk_for(prompt=(0,), generated=(), drafts=(), **request):
    ids = [*prompt, *generated, *drafts]
    start = len(ids) - len(drafts) - 1
    own, end = Request(prompt, 9, **request), len(ids)
    return Chunk(own, ids, start, end, [], range(0), len(drafts), length=end)


def logits_for(seed):
    return np.random.default_rng(seed).normal(scale=3, size=SIZE).astype(np.float32)


def choose(logits, prompt=(0,), generated=(), processed=True, top=SIZE, way=on_the_cpu, **sampling):
    options = {"sampling": Sampling(**sampling), "top_n_tokens": top, "sampler_logprobs": processed}
    chooser = Chooser(len(logits), range(len(logits)))
    [result] = way(chooser, [chunk_for(prompt, generated, **options)], torch.tensor(logits)[None])
    if isinstance(result, RequestError):
        raise result
    return result.choice


@both_ways
@given(
    seed=st.integers(0, 999),
    penalty=st.sampled_from([0.7, 1.0, 1.4]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    min_p=st.sampled_from([0.0, 0.01, 0.4]),
    top_k=st.sampled_from([1, 7, 60, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    typical_p=st.sampled_from([0.2, 0.8, 1.0]),
)
def test_the_distribution_is_that_of_transformers(
    way, seed, penalty, temperature, min_p, top_k, top_p, typical_p
):
    logits, prompt = logits_for(seed), tuple(range(0, SIZE, 3))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.MinPLogitsWarper(min_p),  # in vLLM's order
        transformers.TopKLogitsWarper(top_k),
        *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    scores = torch.from_numpy(logits.copy())[None]
    for step in steps:
        scores = step(torch.tensor([prompt]), scores)
    expected = {i: lp for i, lp in enumerate(scores[0].log_softmax(0).tolist()) if lp > -math.inf}

    filters = {"min_p": min_p, "top_k": top_k, "top_p": top_p, "typical_p": typical_p, "way": way}
    choice = choose(logits, prompt, repetition_penalty=penalty, temperature=temperature, **filters)
    assert dict(choice.top) == pytest.approx(expected, abs=1e-4)
    assert choice.logprob == pytest.approx(expected[choice.id], abs=1e-4)
    assert [logprob for _, logprob in choice.top] == sorted(dict(choice.top).values(), reverse=True)


def test_draws_follow_the_probabilities_across_seeds_and_across_positions():
    probabilities = [0.1, 0.6, 0.05, 0.25]
    logits = np.log(np.array(probabilities, dtype=np.float32))
    by_seed = [chunk_for(sampling=Sampling(temperature=1, seed=seed)) for seed in range(3000)]
    by_position = [chunk_for((0,), [0] * n, sampling=Sampling(temperature=1)) for n in range(3000)]
    for plan in (by_seed, by_position):
        results = on_the_cpu(Chooser(4, range(4)), plan, torch.tensor(logits).expand(3000, 4))
        draws = [each.choice.id for each in results]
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
@both_ways
def test_extreme_settings_still_give_a_token_and_finite_logprobs(way, temperature, penalty, mass):
    settings = {"temperature": temperature, "repetition_penalty": penalty, "way": way}
    choice = choose(logits_for(1), tuple(range(50)), top_p=mass, typical_p=mass, **settings)
    assert choice.id in dict(choice.top)
    assert all(math.isfinite(logprob) for _, logprob in choice.top)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_p": 0.9, "typical_p": 0.9}])
@pytest.mark.filterwarnings("error")
@both_ways
def test_non_finite_logits_never_become_a_token(way, settings, bad):
    logits = logits_for(0)
    logits[17] = bad
    with pytest.raises(RequestError) as caught:
        choose(logits, way=way, **settings)
    assert caught.value.code is ErrorCode.NON_FINITE


@pytest.mark.parametrize("spread", [0.1, 1, 2, 3, 6])
@both_ways
def test_top_p_keeps_the_nucleus_of_a_large_vocabulary_however_flat(way, spread):
    logits = np.random.default_rng(0).normal(0, spread, 5000).astype(np.float32)
    warped = transformers.TopPLogitsWarper(0.9)(None, torch.from_numpy(logits)[None].double())
    kept = dict(choose(logits, top=5000, way=way, temperature=1, top_p=0.9).top)
    assert sorted(kept) == warped[0].isfinite().nonzero().flatten().tolist()


@both_ways
@pytest.mark.parametrize(
    ("size", "count", "spelled"),
    [
        (20, 150, range(20)),
        (1001, 150, range(990)),
        (1001, 50, range(0, 2000, 2)),
        (250_000, 2, range(249_000)),
        slow(300, 1500, range(1, 300)),
        slow(49_152, 100, range(49_152)),
        slow(250_000, 30, range(249_000)),
    ],
    ids=str,
)
def test_every_mix_of_settings_gives_the_references_answer(way, size, count, spelled):
    choosable = np.array([i for i in spelled if i < size])
    plan, logits = random_step(size + count, size, count, choosable)
    results = way(Chooser(size, spelled), plan, torch.cat(logits))
    num_excused = assert_as_reference(plan, logits, results, choosable)
    assert num_excused <= count * size / 5e6  # the more tokens, the more boundaries


@pytest.mark.parametrize(("size", "count"), [(70_001, 16), slow(151_937, 60), slow(333, 300)])
def test_on_a_cpu_no_bit_depends_on_the_batch_or_the_threads(size, count):
    plan, logits = random_step(0, size, count)
    chooser, before = Chooser(size, range(size - 9)), torch.get_num_threads()

    def exactly(results):
        return [each.code if isinstance(each, RequestError) else each for each in results]

    try:
        torch.set_num_threads(1)
        alone = [answer(chooser, [c], [x.clone()])[0] for c, x in zip(plan, logits, strict=True)]
        for threads in (2, 3):
            torch.set_num_threads(threads)
            assert exactly(on_the_cpu(chooser, plan, torch.cat(logits))) == exactly(alone)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("kind", [sampler.Candidates, Narrowing])
@pytest.mark.parametrize("distance", [1.2e-38, 1e-20, 1.0, 1.9999999, 3e9, 2e37])
def test_a_threshold_parts_two_neighbouring_floats_of_any_size(kind, distance):
    distances = (torch.tensor([distance]).view(torch.int32) + torch.tensor([[2, 0, 1, 1]])).int()
    for amount, expected in [(1, [1]), (2, [1, 2, 3]), (3, [1, 2, 3]), (4, [0, 1, 2, 3])]:
        kept = kind(torch.zeros(1, 4), None)
        kept.keep_nearest(distances.view(torch.float32), torch.ones(1, 4), amount)
        assert (kept.logprobs()[0] > -9).nonzero().flatten().tolist() == expected


class Spoilt(Sieve):
    def __init__(self, fault, after):
        super().__init__(SIZE)
        self._fault, self._after = fault, after

    def allowed(self, token_ids, prompt_length):
        if len(token_ids) <= self._after:
            return np.ones(SIZE, bool)
        if self._fault:
            raise self._fault
        return np.zeros(SIZE, bool)


@both_ways
def test_a_requests_fault_ends_only_it_and_only_once_its_earlier_drafts_are_out(way):
    logits = torch.tensor(logits_for(0)).repeat(9, 1)
    best, invalid = int(logits[0].argmax()), RequestError(ErrorCode.INVALID, "")
    plan = [
        chunk_for(guide=Spoilt(invalid, 0)),
        chunk_for(guide=Spoilt(KeyError(), 0)),
        chunk_for(guide=Spoilt(None, 0)),
        chunk_for(sampling=Sampling(logit_bias=((SIZE, 100.0),))),  # the next row's first
        chunk_for(),
        chunk_for(drafts=[best] * 3, guide=Spoilt(invalid, 2)),
    ]
    *failed, plain, drafted = way(Chooser(SIZE, range(SIZE)), plan, logits)
    assert [each.code for each in failed] == [ErrorCode.INVALID, *[ErrorCode.INTERNAL] * 3]
    assert [each.id for each in (*plain.choices, *drafted.choices)] == [best] * 3


def test_on_a_cpu_so_does_a_fault_of_the_samplers_own(monkeypatch):
    monkeypatch.delattr(Narrowing, "keep_nearest")
    monkeypatch.delattr(sampler.Candidates, "keep_nearest")
    plan = [chunk_for(sampling=Sampling(temperature=1, top_k=k)) for k in (2, None)]
    failed, fine = on_the_cpu(Chooser(4, range(4)), plan, torch.zeros(2, 4))
    assert (failed.code, len(fine.choices)) == (ErrorCode.INTERNAL, 1)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"sampling": Sampling(temperature=0.5), "sampler_logprobs": True}, []),
        ({"sampling": Sampling(top_p=0.5)}, []),
        ({"sampling": Sampling(temperature=1, top_p=0.5)}, ["filter"]),
        ({"top_n_tokens": 2}, ["choose"]),
        ({"guide": Sieve(2000)}, ["choose"]),
        ({"sampling": Sampling(repetition_penalty=2)}, ["penalise", "penalise", "choose"]),
    ],
)
def test_a_static_step_runs_only_the_graphs_that_it_needs(request_, expected):
    plan, stages = [chunk_for(tuple(range(1500)), **request_), chunk_for()], []
    logits = torch.randn(2, 1, 2000, generator=torch.Generator().manual_seed(0))
    results = in_fixed_shapes(Chooser(2000, range(2000)), plan, logits[:, 0], stages)
    assert stages == expected
    assert assert_as_reference(plan, logits, results) == 0


def test_a_stretch_of_logits_is_answered_before_the_next_is_computed():
    shown = []
    chunk = chunk_for(on_logits=shown.append)

    def stretches():
        for count in range(3):
            assert len(shown) == 2 * count
            yield torch.zeros(2, 4)

    assert len(answer(Chooser(4, range(4)), [chunk] * 6, stretches())) == 6
    assert len(shown) == 6


def test_logits_that_a_model_masks_with_the_least_float_are_sound():
    logits, chooser = torch.tensor([[torch.finfo().min] * 2 + [0.0, 1.0]]), Chooser(4, range(4))
    plan = [chunk_for()]
    for [result] in answer(chooser, plan, [logits]), in_fixed_shapes(chooser, plan, logits, []):
        assert result.choice.id == 3
