"""Requests come and go on transformers-neuronx's slots, and each gets transformers' answer."""

import random
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from shardline_proto.shard_pb2 import Grammar
from shardline_shard.base.errors import ErrorCode, Refusal, RequestError
from shardline_shard.base.plan import ChunkResult
from shardline_shard.base.request import Request
from shardline_shard.engine.engine import Engine
from shardline_shard.sampling.grammar import Guide
from tests.support import legacy_device
from tests.support.engines import finish_all, generate, random_prompts, tokens_of
from tests.support.models import Reference

TOTAL = 160  # so that there are two buckets


@pytest.fixture(scope="module", autouse=True)
def _library():
    with legacy_device.installed():
        yield


@pytest.fixture(scope="module")
def loaded(_library, tiny_model, tmp_path_factory):
    """Three slots, for up to six requests."""
    sizes = {"max_total_tokens": TOTAL, "max_batch_total_tokens": 3 * TOTAL, "max_batch_size": 6}
    return legacy_device.start(tiny_model, tmp_path_factory.mktemp("cache"), **sizes)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model)


def fresh_engine(loaded, executor=None, **limits):
    """It stalls a request after two uncollected outputs. The slots keep what they last held."""
    old = loaded.engine
    limits = replace(old.limits, **{"max_outputs_ahead": 2} | limits)
    return Engine(executor or old._executor, old.capabilities, limits, old.vocabulary)


def assert_right(reference, request, outputs, *, is_whole=True):
    tokens, prompt = tokens_of(outputs), request.prompt_ids
    assert not any(isinstance(output.end, RequestError) for output in outputs)
    known = (*prompt, *request.generated_ids)
    if tokens:
        reference.assert_greedy(known, [t.id for t in tokens], [t.logprob for t in tokens])
    scored = [token for output in outputs for token in output.prompt_tokens]
    if scored:
        assert [token.id for token in scored] == list(prompt[: len(scored)])
        expected = reference.logprobs(prompt)[range(len(scored) - 1), prompt[1 : len(scored)]]
        assert [t.logprob for t in scored[1:]] == pytest.approx(expected.tolist(), abs=2e-3)
    if is_whole:
        assert len(request.generated_ids) + len(tokens) == request.max_new_tokens
        assert len(scored) == len(prompt) * request.prompt_logprobs


def random_request(rng):
    scores = rng.random() < 0.3
    length = rng.choice([1, 1, 2, 3, 9] if scores else [1, 1, 2, 7, 30, 124, 128, 140])
    num_resumed = 0 if scores else rng.choice([0, 0, 1, 3])  # the protocol allows only one of them
    prompt, resumed = random_prompts([length, num_resumed], rng.random())
    return Request(
        prompt, len(resumed) + rng.randint(1, 12), resumed, ignore_eos=True, prompt_logprobs=scores
    )


def churn(engine, seed):
    """Returns each request, its outputs, and whether it was left to finish."""
    rng, requests, outputs = random.Random(seed), {}, defaultdict(list)
    running, stalled, cancelled = [], set(), set()
    for _ in range(90):
        action = rng.choice(["join", "join", "join", "leave", "stall", "stall", "wake", "step"])
        if action == "join":
            try:
                running.append(engine.submit(request := random_request(rng)))
                requests[running[-1]] = request
            except RequestError as error:
                if error.code is not ErrorCode.BUSY:
                    raise
        elif action == "leave" and running:
            engine.cancel(leaver := running.pop(rng.randrange(len(running))))
            cancelled.add(leaver)
        elif action == "stall" and running:
            stalled.add(rng.choice(running))
        elif action == "wake":
            stalled.clear()
        for sequence, output in engine.step():
            outputs[sequence].append(output)
            if output.end:
                running.remove(sequence)
        for sequence in set(running) - stalled:
            while sequence.num_uncollected:
                engine.confirm(sequence)
    for sequence in running:
        while sequence.num_uncollected:
            engine.confirm(sequence)
    finish_all(engine, outputs)
    return [(request, outputs[s], s not in cancelled) for s, request in requests.items()]


@pytest.mark.parametrize("seed", range(6))
def test_requests_that_join_leave_and_stall_all_agree_with_transformers(loaded, reference, seed):
    engine = fresh_engine(loaded, max_batch_prefill_tokens=[8, 256][seed % 2])
    results = churn(engine, seed)
    assert sum(is_whole for _, _, is_whole in results) >= 5
    for request, outputs, is_whole in results:
        assert_right(reference, request, outputs, is_whole=is_whole)
    assert engine.load().kv_tokens_used == 0


def test_that_property_fails_if_stalled_requests_are_left_out_of_a_step(loaded, reference):
    class Forgetful:
        def run(self, plan):
            active = [chunk for chunk in plan if chunk.end > chunk.start]
            answers = iter(loaded.engine._executor.run(active))
            return [next(answers) if c.end > c.start else ChunkResult() for c in plan]

    def check():
        for request, outputs, is_whole in churn(fresh_engine(loaded, Forgetful()), seed=1):
            assert_right(reference, request, outputs, is_whole=is_whole)

    with pytest.raises(AssertionError):
        check()


def stall(engine, requests):
    sequences, outputs = [engine.submit(request) for request in requests], defaultdict(list)
    while step := engine.step():
        for sequence, output in step:
            outputs[sequence].append(output)
    return sequences, outputs


@pytest.mark.parametrize(("num_stalled", "num_set_aside"), [(2, 0), (3, 1)])
def test_a_stalled_request_keeps_its_slot_until_another_needs_it(
    loaded, reference, num_stalled, num_set_aside
):
    engine = fresh_engine(loaded)
    requests = [Request(p, 10, ignore_eos=True) for p in random_prompts([1, 20, 4][:num_stalled])]
    sequences, outputs = stall(engine, requests)

    newcomer, own = engine.submit(Request((9,), 6, ignore_eos=True)), []
    for _ in range(6):
        ((_, output),) = engine.step()
        engine.confirm(newcomer)
        own.append(output)
    assert_right(reference, newcomer.request, own)
    assert engine.counters().set_asides == num_set_aside

    for sequence in sequences * 2:
        engine.confirm(sequence)
    finish_all(engine, outputs)
    for sequence in sequences:
        assert_right(reference, sequence.request, outputs[sequence])


def test_scoring_a_prompt_holds_up_no_stream(loaded, reference):
    engine, (long, short) = fresh_engine(loaded, max_outputs_ahead=32), random_prompts([20, 5])
    stream = engine.submit(Request(short, 12, ignore_eos=True))
    scored = engine.submit(Request(long, 3, ignore_eos=True, prompt_logprobs=True))
    outputs = finish_all(engine)
    assert engine.counters().steps == len(long) + 2
    for sequence in (stream, scored):
        assert_right(reference, sequence.request, outputs[sequence])


def test_a_request_that_waits_for_its_grammar_corrupts_nobody(loaded, reference):
    engine, later, outputs = fresh_engine(loaded), Future(), defaultdict(list)
    waiting = engine.submit(Request((5,), 6, guide=Guide(later, ())))
    other = engine.submit(Request((5, 6, 7), 10, ignore_eos=True))
    for _ in range(3):
        ((_, output),) = engine.step()
        engine.confirm(other)
        outputs[other].append(output)
    later.set_result(loaded.grammars.guide(Grammar(regex="[0-9]+x"), ()).compiled.result())
    finish_all(engine, outputs)
    assert_right(reference, other.request, outputs[other])
    assert tokens_of(outputs[waiting])[0].text.isdigit()


def test_a_request_can_be_resumed_at_its_last_token(loaded, reference):
    prompt, generated = random_prompts([10, TOTAL - 11])
    engine = fresh_engine(loaded)
    sequence = engine.submit(Request(prompt, TOTAL - 10, generated, ignore_eos=True))
    assert_right(reference, sequence.request, finish_all(engine)[sequence])


def test_nan_ends_one_request_and_spares_the_next_in_its_slot(tiny_model, tmp_path, reference):
    sizes = {"max_total_tokens": TOTAL, "max_batch_size": 2}
    engine = legacy_device.start(tiny_model, tmp_path, **sizes).engine
    engine._executor._model.cores.embedding[1] = torch.nan
    neighbour = engine.submit(Request((5, 6), 4, ignore_eos=True))
    spoiler = engine.submit(Request((1,) * 150, 4))
    outputs = finish_all(engine)
    assert outputs[spoiler][-1].end.code is ErrorCode.NON_FINITE
    assert_right(reference, neighbour.request, outputs[neighbour])

    # These grow out of the bucket that their prefill overwrites.
    heirs = [Request(prompt, 8, ignore_eos=True) for prompt in random_prompts([125, 126])]
    for heir, tokens in zip(heirs, generate(engine, heirs), strict=True):
        assert len(tokens) == 8
        reference.assert_greedy(
            heir.prompt_ids, *zip(*((t.id, t.logprob) for t in tokens), strict=True)
        )


def test_the_self_check_finds_one_bad_slot_among_many(tiny_model, tmp_path, monkeypatch):
    model = legacy_device.library().LlamaForSampling
    decode = model._decode

    def forgetful(self, *inputs):
        self.cores.cache[:, :, 11] = 0
        return decode(self, *inputs)

    monkeypatch.setattr(model, "_decode", forgetful)
    with pytest.raises(Refusal, match=r"slot \d+ of a batch differs.*Alone, all agree"):
        legacy_device.start(tiny_model, tmp_path, max_batch_size=12, skip_self_check=False)
