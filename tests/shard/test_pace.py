"""How long a step may take before its shard counts as stalled."""

import math

from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Request
from shardline_shard.service.pace import MIN_STALL_S, Pace


def step(start, end, prompt_length):
    return [Chunk(Request((1,) * prompt_length, 1), [], start, end, [], range(0))]


DECODE, LONG_PROMPT = step(10, 11, 5), step(0, 8000, 8000)


def test_a_first_long_prompt_is_given_time_by_its_size_and_a_later_one_by_the_first():
    pace = Pace()
    assert pace.patience_s(DECODE) == math.inf
    pace.note(DECODE, 0.05)
    assert pace.patience_s(DECODE) == MIN_STALL_S
    assert pace.patience_s(LONG_PROMPT) > 8000 * 0.05
    pace.note(LONG_PROMPT, 20)
    assert (pace.patience_s(LONG_PROMPT), pace.patience_s(DECODE)) == (200, MIN_STALL_S)


def test_one_step_that_stalled_does_not_become_the_usual():
    pace = Pace()
    for seconds in (2, 2, 250):
        pace.note(DECODE, seconds)
    assert pace.patience_s(DECODE) == 20
