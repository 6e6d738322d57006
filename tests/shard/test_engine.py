import os
import random
from collections import defaultdict

import pytest

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Finish, FinishReason, Request
from tests.support.engines import (
    VOCABULARY,
    fake_continuation,
    fake_engine,
    finish_all,
    generate,
    tokens_of,
)


def request(length, new=4, first=10, **fields):
    return Request(tuple(range(first, first + length)), new, **fields)


def ids(tokens):
    return [token.id for token in tokens]


def test_a_long_prompt_is_chunked_and_shares_its_steps_with_running_requests():
    engine, device = fake_engine(step_tokens=8)
    engine.submit(request(2, new=10))
    engine.step()
    engine.submit(request(20, first=50))
    finish_all(engine)
    assert device.plans[1:4] == [[(2, 3), (0, 8)], [(3, 4), (8, 16)], [(4, 5), (16, 20)]]


def test_without_chunking_a_prompt_runs_whole():
    engine, device = fake_engine(step_tokens=8, chunks=False)
    generate(engine, [request(3, new=1), request(20, new=1, first=50)])
    assert device.plans == [[(0, 3)], [(0, 20)]]


@pytest.mark.parametrize(("reuses", "start"), [(True, 12), (False, 0)])
def test_requests_that_arrive_together_share_their_prefix(reuses, start):
    engine, device = fake_engine(step_tokens=64, reuses=reuses)
    generate(engine, [request(14), request(15)])
    assert device.plans[0] == [(0, 14), (start, 15)]


def test_a_fully_cached_prompt_still_computes_its_last_token():
    engine, _ = fake_engine()
    generate(engine, [request(12)])
    sequence = engine.submit(request(12))
    assert finish_all(engine)[sequence][-1].end.cached_tokens == 8


def test_the_next_turn_reuses_what_was_generated():
    engine, _ = fake_engine()
    [tokens] = generate(engine, [first := request(4, new=9)])
    sequence = engine.submit(Request((*first.prompt_ids, *ids(tokens)), 1))
    assert finish_all(engine)[sequence][-1].end.cached_tokens == 12


def test_eviction_keeps_the_start_of_a_prefix_longest():
    engine, _ = fake_engine(num_blocks=4)
    generate(engine, [request(13, new=1)])
    generate(engine, [request(8, new=1, first=50)])
    sequence = engine.submit(request(13, new=1))
    assert finish_all(engine)[sequence][-1].end.cached_tokens == 8


def test_when_kv_runs_out_the_newest_is_preempted_and_recomputed():
    engine, _ = fake_engine(num_blocks=6)
    requests = [request(4, new=18), request(4, new=18, first=50)]
    oldest, newest = map(engine.submit, requests)
    outputs = defaultdict(list)
    for _ in range(18):
        for sequence, output in engine.step():
            outputs[sequence].append(output)
    assert outputs[oldest][-1].end.reason is FinishReason.LENGTH
    assert engine.counters().set_asides == 1
    tokens = tokens_of(finish_all(engine, outputs)[newest])
    assert ids(tokens) == fake_continuation(requests[1].prompt_ids, 18)


def test_a_lower_priority_number_is_computed_sooner_and_preempted_later():
    engine, _ = fake_engine(num_blocks=6, step_tokens=4)
    requests = [request(4, new=18), request(4, new=18, first=50, priority=-1)]
    early, urgent = map(engine.submit, requests)
    steps = [engine.step() for _ in range(18)]
    assert [sequence for sequence, _ in steps[0]] == [urgent]
    assert [sequence for sequence, output in steps[-1] if output.end] == [urgent]
    assert engine.counters().set_asides == 1
    assert finish_all(engine)[early][-1].end.generated_tokens == 18


def test_a_request_runs_only_so_far_ahead_of_its_caller():
    engine, _ = fake_engine(max_outputs_ahead=3)
    sequence = engine.submit(request(2, new=20))
    assert sum(len(engine.step()) for _ in range(10)) == 3
    engine.confirm(sequence)
    assert sum(len(engine.step()) for _ in range(10)) == 1


def test_a_caller_that_stops_collecting_cannot_keep_memory_from_others():
    engine, _ = fake_engine(num_blocks=4, step_tokens=16, max_outputs_ahead=1)
    engine.submit(request(14, new=2))
    engine.step()
    other = engine.submit(request(14, new=1, first=50))
    assert [sequence for sequence, _ in engine.step()] == [other]


def test_cancelling_mid_prompt_returns_every_block():
    engine, _ = fake_engine(step_tokens=4)
    sequence = engine.submit(request(10))
    engine.step()
    engine.cancel(sequence)
    assert engine.load().kv_tokens_used == 0


@pytest.mark.parametrize(
    ("refused", "code"),
    [
        (request(16, new=1), ErrorCode.NEVER_FITS),
        (request(10, new=7), ErrorCode.NEVER_FITS),
        (request(9, new=1, first=50), ErrorCode.BUSY),
    ],
)
def test_admission_tells_busy_from_never(refused, code):
    engine, _ = fake_engine(num_blocks=4)
    engine.submit(request(8))
    with pytest.raises(RequestError) as caught:
        engine.submit(refused)
    assert caught.value.code is code


def test_a_request_whose_output_raises_fails_alone(monkeypatch):
    engine, _ = fake_engine()
    bad, good = request(3), request(3, first=50)
    monkeypatch.setitem(VOCABULARY.pieces, fake_continuation(bad.prompt_ids, 2)[1], None)
    failing, current = engine.submit(bad), engine.submit(good)
    outputs = finish_all(engine)
    assert outputs[failing][-1].end.code is ErrorCode.INTERNAL
    assert ids(tokens_of(outputs[current])) == fake_continuation(good.prompt_ids, 4)
    assert generate(engine, [good]) == [tokens_of(outputs[current])]
    assert engine.load().kv_tokens_used == 0


def test_a_resumed_request_goes_on_at_the_next_token():
    engine, _ = fake_engine()
    [whole] = generate(engine, [request(5, new=9)])
    [rest] = generate(engine, [request(5, new=9, generated_ids=tuple(ids(whole[:4])))])
    assert rest == whole[4:]


def test_a_request_that_has_ended_cannot_be_resumed():
    engine, _ = fake_engine()
    with pytest.raises(RequestError, match="already ended at position 1"):
        engine.submit(request(5, new=2, generated_ids=(20, 21)))


def test_an_asynchronous_device_has_the_next_step_before_the_last_ones_tokens_are_read():
    engine, device = fake_engine(ahead=True)
    engine.submit(Request((10, 11), 3, stop=("no such text",)))
    assert [(len(engine.step()), len(device.plans)) for _ in range(3)] == [(1, 2), (1, 3), (1, 3)]
    assert device.launched_when_read == [2, 3, 3]


def test_a_step_has_no_more_requests_than_a_batch_even_if_some_wait_for_room():
    engine, device = fake_engine(max_batch_size=2)
    for first in (10, 30, 50):
        engine.admit(engine.prepare(request(2, first=first)), waits=True)
    assert [len(own) for own in finish_all(engine).values()] == [4] * 3
    assert max(map(len, device.plans)) == 2


@pytest.mark.parametrize("mode", [{}, {"ahead": True}, {"max_draft_tokens": 4}], ids=str)
@pytest.mark.parametrize("layers", ["full", "mixed"])
def test_random_arrivals_cancellations_and_too_little_memory(mode, layers):
    for seed in range(int(os.environ.get("ENGINE_SEEDS", 40))):
        print("seed", seed)
        play_randomly(random.Random(seed), mode, layers == "mixed")


def play_randomly(rng, mode, is_mixed):
    num_blocks, block_size = rng.randint(4, 12), rng.choice([2, 4, 5])
    capacity, step_tokens, chunks = num_blocks * block_size, rng.randint(1, 12), rng.random() < 0.8
    if is_mixed:
        window = rng.randint(1, 9)
        windows = rng.choice([(None,), (window,), (None, window), (None, None, window, 3)])
        mode = mode | {"windows": windows, "max_total_tokens": capacity}
        if rng.random() < 0.7:
            batch_size = rng.randint(1, 6)
            mode |= {"max_batch_size": batch_size, "num_slots": batch_size + rng.choice([1, 2, 9])}
        longest_step = max(step_tokens, 5) if chunks else capacity  # 5, with drafts to redo
        shape = fake_engine(block_size=block_size, **mode)[0].limits
        num_blocks = shape.blocks_held(capacity, longest_step) * rng.choice([1, 1, 3])
    engine, device = fake_engine(
        num_blocks=num_blocks,
        block_size=block_size,
        step_tokens=step_tokens,
        chunks=chunks,
        reuses=rng.random() < 0.8,
        max_outputs_ahead=rng.randint(1, 6),
        **mode,
    )
    openings = [[rng.randrange(10, 13) for _ in range(capacity)] for _ in range(2)]
    outputs, unconfirmed, cancelled = {}, [], set()

    def arrive():
        length = rng.randint(1, capacity - 1)
        shared = rng.choice(openings)[: rng.randint(0, length)]
        prompt = (*shared, *(rng.randrange(10, 100) for _ in range(length - len(shared))))
        new = Request(prompt, rng.randint(1, capacity - length), prompt_logprobs=rng.random() < 0.2)
        try:
            outputs[engine.submit(new)] = []
        except RequestError as error:
            if error.code is not ErrorCode.BUSY:
                raise

    def disturb():
        if rng.random() < 0.4:
            arrive()
        if outputs and rng.random() < 0.1:
            engine.cancel(victim := rng.choice(list(outputs)))
            cancelled.add(victim)
        while unconfirmed and rng.random() < 0.6:
            engine.confirm(unconfirmed.pop(rng.randrange(len(unconfirmed))))

    device.during_step = disturb
    for _ in range(150):
        disturb()
        for sequence, output in engine.step():
            outputs[sequence].append(output)
            unconfirmed.append(sequence)
    device.during_step = lambda: None
    for sequence in unconfirmed:
        engine.confirm(sequence)
    finish_all(engine, outputs)

    for sequence, own in outputs.items():
        asked, tokens = sequence.request, tokens_of(own)
        assert ids(tokens) == fake_continuation(asked.prompt_ids, len(tokens))
        assert [token.position for token in tokens] == list(range(len(tokens)))
        if sequence not in cancelled:
            assert isinstance(own[-1].end, Finish)
            assert len(tokens) == asked.max_new_tokens
            scores = [token.logprob for output in own for token in output.prompt_tokens]
            expected = [None, *range(-1, -len(asked.prompt_ids), -1)]
            assert scores == (expected if asked.prompt_logprobs else [])

    # No block has leaked or is listed twice: one request can still use them all.
    assert engine.load().kv_tokens_used == 0
    assert (slots := engine._scheduler.states.slots).num_free == slots.num_blocks
    [tokens] = generate(engine, [Request((99,), capacity - 1)])
    assert ids(tokens) == fake_continuation([99], capacity - 1)


def sharing(index, **fields):
    """36 tokens in common, in a pool of 64, and three of its own."""
    return Request((*range(10, 46), 50 + index, 60, 61), 5, **fields)


@pytest.mark.parametrize("steps_between", [0, 1, 6])
def test_requests_that_share_a_prefix_need_room_for_it_only_once(steps_between):
    engine, device = fake_engine()
    outputs = {engine.submit(sharing(0)): []}
    for _ in range(steps_between):
        for sequence, output in engine.step():
            outputs[sequence].append(output)
    outputs |= {engine.submit(sharing(index)): [] for index in (1, 2)}
    assert engine.load().free_tokens >= 12
    for sequence, own in finish_all(engine, outputs).items():
        assert ids(tokens_of(own)) == fake_continuation(sequence.request.prompt_ids, 5)
    assert max(map(len, device.plans)) == 3
    assert engine.counters().set_asides == 0


@pytest.mark.parametrize(
    ("reuses", "fields"), [(False, {}), (True, {"adapter": "a"}), (True, {"prompt_logprobs": True})]
)
def test_a_prefix_that_cannot_be_shared_needs_its_own_room(reuses, fields):
    engine, _ = fake_engine(reuses=reuses)
    engine.submit(sharing(0))
    with pytest.raises(RequestError, match="no KV room"):
        engine.submit(sharing(1, **fields))


def test_stalled_requests_offer_their_shared_blocks_only_once():
    engine, _ = fake_engine(step_tokens=64, max_outputs_ahead=1)
    for index in range(3):
        engine.submit(sharing(index))
    engine.step()
    assert engine.load().free_tokens == 64


def test_a_stalled_request_offers_a_shared_prefix_once_nobody_else_uses_it():
    engine, _ = fake_engine(step_tokens=64, max_outputs_ahead=1)
    first, _ = engine.submit(sharing(0)), engine.submit(sharing(1))
    engine.step()
    engine.confirm(first)
    assert engine.load().free_tokens == 64 - 40
    engine.cancel(first)
    assert engine.load().free_tokens == 64
    other = engine.submit(request(40, new=1, first=50))
    assert [sequence for sequence, _ in engine.step()] == [other]
