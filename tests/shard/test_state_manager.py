"""Windows and recurrent state, on the fake device, which checks every block and slot it reads."""

import pytest

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Request
from shardline_shard.base.states import Paged, Recurrent, StateLayout
from shardline_shard.engine.blocks import BlockPool
from tests.support.engines import fake_continuation, fake_engine, finish_all, generate, tokens_of

RECURRENT = {"num_blocks": 200, "step_tokens": 64, "num_slots": 12, "max_batch_size": 4}


def text(length, first=10):
    return tuple(range(first, first + length))


def cached_tokens(engine, prompt, new=1):
    sequence = engine.submit(Request(prompt, new))
    outputs = finish_all(engine)[sequence]
    assert [token.id for token in tokens_of(outputs)] == fake_continuation(prompt, new)
    return outputs[-1].end.cached_tokens


@pytest.mark.parametrize(
    ("num_full", "num_windowed", "num_tables", "depth"),
    [(30, 0, 1, 30), (0, 32, 1, 32), (13, 13, 2, 13), (4, 22, 7, 4), (10, 52, 5, 13)],
)
def test_layers_form_few_groups_with_little_padding(num_full, num_windowed, num_tables, depth):
    states = [Paged(2, 8, 512)] * num_windowed + [Recurrent(((3, 5),))] + [Paged(2, 8)] * num_full
    layout = StateLayout.of(states)
    assert (len(layout.windows), len(layout.caches), layout.slot_bytes) == (num_tables, depth, 60)
    assert len(set(layout.places.values())) == num_full + num_windowed
    assert all(layout.windows[t] == states[i].window for i, (t, _) in layout.places.items())


def test_a_window_frees_its_old_blocks():
    engine, _ = fake_engine(num_blocks=30, windows=(None, 8, 8), max_total_tokens=80)
    engine.submit(Request(text(60), 20))
    used = []
    while engine.load().num_requests:
        engine.step()
        used.append(engine.load().kv_tokens_used)
    assert used[-2] == 80 + 2 * 12
    assert engine.counters().set_asides == 0


def test_a_cached_prefix_needs_only_the_blocks_of_its_last_window():
    engine, _ = fake_engine(num_blocks=24, windows=(None, 8), max_total_tokens=80)
    generate(engine, [Request(text(65), 1)])  # whose early windows' blocks were used again
    assert cached_tokens(engine, (*text(64), 99)) == 64
    assert cached_tokens(engine, (*text(16), 99)) == 0


def test_a_shared_prefix_within_a_window_needs_room_only_once():
    engine, _ = fake_engine(windows=(100,))
    for index in range(3):
        engine.submit(Request((*text(36), 50 + index), 5))
    finish_all(engine)
    assert engine.counters().set_asides == 0


@pytest.mark.parametrize("mode", [{}, {"ahead": True}, {"max_draft_tokens": 3}], ids=str)
def test_a_chats_second_turn_does_not_compute_its_first_again(mode):
    engine, _ = fake_engine(**RECURRENT, **mode)
    [reply] = generate(engine, [Request(text(42), 25)])
    assert cached_tokens(engine, (*text(42), *(token.id for token in reply), 99)) == 64


@pytest.mark.parametrize("chunks", [True, False])
@pytest.mark.parametrize("length", range(40, 44))
def test_nor_if_the_template_rewrites_the_end_of_the_prompt_and_the_reply(length, chunks):
    engine, _ = fake_engine(**RECURRENT, chunks=chunks)
    generate(engine, [Request(text(length), 90)])
    assert cached_tokens(engine, (*text(length - 5), *text(20, first=70))) == 32


def test_a_copy_is_kept_where_two_prompts_were_seen_to_part():
    engine, _ = fake_engine(**RECURRENT)
    prompts = [(*text(21), *text(30, first)) for first in (40, 50, 60)]
    assert [cached_tokens(engine, prompt) for prompt in prompts] == [0, 0, 20]


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, _ = fake_engine(**RECURRENT)
    sequences = [engine.submit(Request((*text(21), *text(30, f)), 2)) for f in (40, 50, 60)]
    outputs = finish_all(engine)
    assert [outputs[each][-1].end.cached_tokens for each in sequences] == [0, 20, 20]


def test_a_request_does_not_wait_for_a_copy_that_will_never_come():
    engine, _ = fake_engine(**RECURRENT | {"step_tokens": 8})
    leader, follower = (engine.submit(Request((*text(21), first), 2)) for first in (40, 50))
    engine.step()
    engine.cancel(leader)
    assert len(tokens_of(finish_all(engine)[follower])) == 2


def test_a_long_reply_does_not_push_others_copies_out():
    engine, _ = fake_engine(**RECURRENT | {"num_slots": 5})
    generate(engine, [Request(text(20), 1)])
    generate(engine, [Request(text(3, first=60), 200)])
    assert cached_tokens(engine, text(20)) == 12


def test_without_the_prefix_cache_a_prompt_is_not_cut():
    engine, device = fake_engine(**RECURRENT, reuses=False)
    generate(engine, [Request(text(40), 1)])
    assert device.plans == [[(0, 40)]]


def test_right_drafts_reach_the_state_in_the_next_step():
    engine, device = fake_engine(**RECURRENT, block_size=16, max_draft_tokens=4)
    sequence = engine.submit(Request((10, 11) * 6, 60))
    end = finish_all(engine)[sequence][-1].end
    assert end.drafted_tokens > 10
    assert len(device.plans) == 60 - end.drafted_tokens


def test_a_fault_takes_the_copies_that_led_to_it_out_of_the_cache():
    engine, device = fake_engine(**RECURRENT)
    answer = device._answer
    device._answer = lambda c: RequestError(ErrorCode.NON_FINITE, "") if c.samples else answer(c)
    generate(engine, [Request(text(40), 1)])
    device._answer = answer
    device._states.clear()
    generate(engine, [Request(text(36), 1)])  # which computes the blocks again
    assert cached_tokens(engine, text(40)) == 28


@pytest.mark.parametrize("window", [2, 5])
def test_blocks_that_drafts_have_outrun_are_not_offered_once_freed(window):
    engine, _ = fake_engine(num_blocks=64, windows=(window,), max_draft_tokens=7)
    pool, publish = engine._scheduler.states.blocks, BlockPool.publish

    def publish_held(block, key):
        assert block in pool._num_holders
        publish(pool, block, key)

    pool.publish = publish_held
    for first in range(10, 40):
        assert cached_tokens(engine, (first, first + 1) * 10, new=30) == 0
