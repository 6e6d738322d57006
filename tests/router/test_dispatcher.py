import asyncio
from dataclasses import replace

import pytest

from shardline_router.errors import GenerationFailed, Invalid
from shardline_router.generation import Candidate, Event, Parameters, Request, Sampling
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.port import NotNow, Room, ShardLost


class FakeShard:
    """Answers as the test tells it to, and records what it is asked."""

    def __init__(self, free_requests=9):
        self.room = Room(True, free_requests, 100, 0, 100)
        self.calls, self.refusals, self.news = [], {}, asyncio.Queue()

    async def prefill(self, requests):
        self.calls.append(("prefill", list(requests)))
        refusals, self.refusals = self.refusals, {}
        free = 0 if refusals else self.room.free_requests - len(requests)
        self.room = replace(self.room, free_requests=free)
        return refusals

    async def filter(self, request_ids):
        self.calls.append(("filter", list(request_ids)))

    async def decode(self):
        if isinstance(free := await self.news.get(), Exception):
            raise free
        self.room = replace(self.room, free_requests=free)
        return [], True


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def start():
    tasks = []

    async def start(*shards):
        dispatcher, reports = Dispatcher(resume_timeout_s=0.05), []
        tasks.extend(asyncio.create_task(dispatcher.use(shard)) for shard in shards)
        await settle()

        async def submit(*lengths):
            requests = [Request([1] * n, 1, Parameters(Sampling(0))) for n in lengths]
            jobs = [dispatcher.submit(request, reports.append) for request in requests]
            await settle()
            return jobs

        return dispatcher, submit, reports

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_requests_that_wait_together_share_a_prefill_and_none_overtakes(start):
    dispatcher, submit, _ = await start(shard := FakeShard())
    await submit(10, 10, 101, 10)
    assert shard.calls == [("prefill", [0, 1])]
    assert (dispatcher.num_running, dispatcher.num_queued) == (2, 2)


async def test_a_busy_request_keeps_its_place_and_a_refused_one_is_told(start):
    _, submit, reports = await start(shard := FakeShard(free_requests=3))
    shard.refusals = {0: (refusal := Invalid("no")), 2: NotNow()}
    await submit(1, 1, 1, 1)
    shard.news.put_nowait(2)
    await settle()
    assert shard.calls == [("prefill", [0, 1, 2]), ("prefill", [2, 3])]
    assert reports == [refusal]


async def test_only_a_request_that_reached_the_shard_needs_a_filter(start):
    dispatcher, submit, _ = await start(shard := FakeShard(free_requests=1))
    for job in await submit(1, 1):
        dispatcher.cancel(job)
    await settle()
    assert shard.calls == [("prefill", [0]), ("filter", [0])]
    assert (dispatcher.num_running, dispatcher.num_queued) == (0, 0)


async def test_requests_go_to_the_least_busy_shard(start):
    _, submit, _ = await start(first := FakeShard(), second := FakeShard())
    await submit(1, 1, 1, 1)
    assert (first.calls, second.calls) == ([("prefill", [0, 2])], [("prefill", [1, 3])])


async def test_without_a_shard_requests_wait_only_until_a_deadline(start):
    dispatcher, submit, reports = await start(shard := FakeShard(free_requests=1))
    await submit(1, 1)
    shard.news.put_nowait(ShardLost())
    await settle()
    assert (dispatcher.num_queued, reports) == (2, [])
    await asyncio.sleep(0.1)
    assert [type(report) for report in reports] == [GenerationFailed] * 2


async def test_a_request_fails_at_its_second_lost_shard(start):
    _, submit, reports = await start(*(shards := [FakeShard() for _ in range(3)]))
    await submit(1)
    for shard in shards[:2]:
        assert (shard.calls, reports) == ([("prefill", [0])], [])
        shard.news.put_nowait(ShardLost())
        await settle()
    assert "second shard was lost" in str(*reports)
    assert shards[2].calls == []


def test_prompt_logprobs_that_a_second_shard_repeats_are_reported_once():
    reports, scored = [], [Candidate(i, "", -1.0, False) for i in range(9)]
    job = Job(0, Request([1] * 9, 1, Parameters(Sampling(0), prompt_logprobs=True)), reports.append)
    for stretches in ([scored[:5]], [scored[:2], scored[2:7], scored[7:]]):
        assert job.resume().parameters.prompt_logprobs
        for stretch in stretches:
            job.receive(Event(prompt_tokens=stretch))
    assert [token for event in reports for token in event.prompt_tokens] == scored
