"""Room on a shard is counted without the prefix that a request shares with others there."""

import asyncio
from dataclasses import replace

import pytest

from shardline_router.generation import Parameters, Request, Sampling
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.lane import Lane
from shardline_router.scheduling.port import NotNow
from shardline_router.telemetry.metrics import Metrics
from tests.router.test_dispatcher import FakeShard, settle

PREFIX = list(range(15_000))


def job(number, prefix=PREFIX, **fields):
    request = Request([*prefix, *[number] * 20], 1, Parameters(Sampling(0), **fields))
    return Job(number, request, lambda event: None)


@pytest.fixture
async def lane():
    """It runs one long prompt, and has little room besides."""
    shard = FakeShard(free_tokens=300, kv_tokens_total=16_384, reuses_prefixes=True)
    lane = Lane(shard, lambda returned: None, Metrics())
    lane.add(job(0))
    running = asyncio.create_task(lane.run())
    await settle()
    yield lane
    running.cancel()


async def test_only_the_tokens_that_are_its_own_must_fit(lane):
    for number in range(1, 7):  # each has 44 past the last whole link
        assert lane.has_room_for(job(number))
        lane.add(job(number))
    assert not lane.has_room_for(job(7))


async def test_what_the_shard_will_not_share_is_not_counted_as_shared(lane):
    assert not lane.has_room_for(job(1, [9, *PREFIX[1:]]))
    assert not lane.has_room_for(job(1, adapter="other"))
    assert not lane.has_room_for(job(1, prompt_logprobs=True))


async def test_a_shard_that_counts_otherwise_is_not_asked_again_until_it_has_more_room(lane):
    lane.shard.refusals = {1: NotNow()}
    lane.add(job(1))
    await settle()
    lane.shard.news.put_nowait(9)
    await settle()
    assert not lane.has_room_for(job(1))
    lane.shard.room = replace(lane.shard.room, free_tokens=316)
    assert lane.has_room_for(job(1))
