import asyncio
import time
from dataclasses import replace
from itertools import pairwise

import pytest

from shardline_router.errors import GenerationFailed, Invalid
from shardline_router.generation import Candidate, Event, Parameters, Request, Sampling
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.port import NotNow, Room, ShardLost
from shardline_router.scheduling.prefixes import MAX_PREFIXES, PrefixMemory, prefixes_of


class FakeShard:
    """Answers as the test tells it to, and records what it is asked."""

    def __init__(self, free_requests=9, **room):
        self.room = replace(Room(True, free_requests, 100, 0, 100), **room)
        self.calls, self.refusals, self.news = [], {}, asyncio.Queue()
        self.is_dead = False

    async def prefill(self, requests):
        self.calls.append(("prefill", list(requests)))
        if self.is_dead:
            raise ShardLost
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
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.fixture
async def start():
    tasks = []

    async def start(*shards):
        dispatcher, reports = Dispatcher(resume_timeout_s=0.05), []
        tasks.extend(asyncio.create_task(dispatcher.use(shard)) for shard in shards)
        await settle()

        async def submit(*prompts):
            """Each prompt is its ids, or only its length."""
            ids = [[1] * prompt if isinstance(prompt, int) else prompt for prompt in prompts]
            requests = [Request(each, 1, Parameters(Sampling(0))) for each in ids]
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


async def test_a_lower_priority_number_leaves_the_queue_first(start):
    dispatcher, submit, _ = await start(shard := FakeShard(free_requests=1))
    await submit(1)
    for priority in (0, 5, -1, 0):
        dispatcher.submit(Request([1], 1, Parameters(Sampling(0), priority=priority)), print)
    shard.news.put_nowait(4)
    await settle()
    assert shard.calls == [("prefill", [0]), ("prefill", [3, 1, 4, 2])]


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


async def lose(shard):
    shard.news.put_nowait(ShardLost())
    await settle()


async def test_a_shard_that_ends_while_draining_is_no_loss(start):
    _, submit, reports = await start(*(shards := [FakeShard() for _ in range(4)]))
    await submit(1)
    for shard in shards[:3]:
        shard.room = replace(shard.room, is_ready=False, is_draining=True)
        await lose(shard)
    assert (shards[3].calls, reports) == ([("prefill", [0])], [])


async def test_shards_that_died_unnoticed_do_not_cost_a_resumed_request_its_life(start):
    _, submit, reports = await start(*(shards := [FakeShard() for _ in range(8)]))
    await submit(1)
    for shard in shards[1:7]:
        shard.is_dead = True
    await lose(shards[0])
    shards[7].news.put_nowait(9)
    await settle()
    assert [n for n, shard in enumerate(shards) if shard.calls] == [0, 1, 7]
    assert reports == []


async def test_a_request_that_kills_shards_before_they_answer_fails_at_the_third(start):
    _, submit, reports = await start(*(shards := [FakeShard() for _ in range(5)]))
    for shard in shards:
        shard.is_dead = True
    await submit(1)
    for shard in shards[1:]:
        shard.news.put_nowait(9)
        await settle()
    assert sum(bool(shard.calls) for shard in shards) == 3
    assert "3 shards were lost on being sent it" in str(*reports)


async def test_a_retiring_shard_gets_no_more_and_is_let_go_after_its_last_request(start):
    dispatcher, submit, reports = await start(old := FakeShard(), new := FakeShard())
    (job,) = await submit(1)
    dispatcher.retire(old)
    await submit(1, 1)
    assert (old.calls, new.calls) == ([("prefill", [0])], [("prefill", [1, 2])])
    assert len(dispatcher.lanes) == 2
    dispatcher.cancel(job)
    old.news.put_nowait(9)
    await settle()
    assert ([lane.shard for lane in dispatcher.lanes], reports) == ([new], [])


async def test_other_callers_requests_count_as_load(start):
    _, submit, _ = await start(shared := FakeShard(num_requests=5), FakeShard())
    await submit(1, 1, 1)
    assert shared.calls == []


async def test_a_prefill_stays_within_the_size_that_a_shard_accepts(start):
    _, submit, _ = await start(shard := FakeShard(free_tokens=10**7))
    await submit(*[300_000] * 3)
    assert shard.calls == [("prefill", [0, 1]), ("prefill", [2])]


def roomy(**room):
    return FakeShard(999, free_tokens=10**6, kv_tokens_total=10**6, **room)


@pytest.mark.parametrize(("reuses", "expected"), [(True, [[0], [1, 2]]), (False, [[0, 2], [1]])])
async def test_a_prompt_follows_its_longest_prefix_to_shards_that_reuse_it(start, reuses, expected):
    dispatcher, submit, _ = await start(*(roomy(reuses_prefixes=reuses) for _ in range(2)))
    system = [5] * 32
    await submit(system + [6] * 500, system + [7] * 500, system + [7] * 500 + [8] * 50)
    assert [list(lane.jobs) for lane in dispatcher.lanes] == expected


async def test_a_popular_prefix_spills_to_every_shard(start):
    dispatcher, submit, _ = await start(*(roomy(reuses_prefixes=True) for _ in range(4)))
    await submit(*[4000] * 40)
    assert [len(lane.jobs) for lane in dispatcher.lanes] == [10] * 4


@pytest.mark.parametrize(("capacity", "num_later"), [(320, 10), (10**9, MAX_PREFIXES)])
def test_prefixes_are_forgotten_oldest_first_within_two_bounds(capacity, num_later):
    memory, prompts = PrefixMemory(capacity), [prefixes_of([n] * 40) for n in range(num_later + 1)]
    for prefixes in prompts:
        memory.add(prefixes)
    assert [memory.num_shared(prefixes) for prefixes in prompts] == [0] + [32] * num_later


def test_prompt_logprobs_that_a_second_shard_repeats_are_reported_once():
    reports, scored = [], [Candidate(i, "", -1.0, False) for i in range(9)]
    job = Job(0, Request([1] * 9, 1, Parameters(Sampling(0), prompt_logprobs=True)), reports.append)
    for stretches in ([scored[:5]], [scored[:2], scored[2:7], scored[7:]]):
        assert job.resume().parameters.prompt_logprobs
        for stretch in stretches:
            job.receive(Event(prompt_tokens=stretch))
    assert [token for event in reports for token in event.prompt_tokens] == scored


@pytest.mark.parametrize("num_turns", range(6))
async def test_a_lane_that_is_stopped_as_work_arrives_calls_its_shard_no_more(num_turns):
    class IdleShard(FakeShard):
        async def decode(self):
            return [], False

    dispatcher, others = Dispatcher(resume_timeout_s=0.05), asyncio.all_tasks()
    using = asyncio.create_task(dispatcher.use(IdleShard()))
    await settle()
    dispatcher.submit(Request([1], 1, Parameters(Sampling(0))), print)
    for _ in range(num_turns):
        await asyncio.sleep(0)
    using.cancel()
    await settle()
    assert asyncio.all_tasks() == others


async def stall(shard, **room):
    shard.room = replace(shard.room, is_ready=False, is_stalled=True, **room)
    shard.news.put_nowait(0)
    await settle()


async def test_a_request_that_may_stall_shards_moves_once_and_one_that_only_waited_always(start):
    _, submit, reports = await start(*(shards := [FakeShard(n) for n in (9, 0, 0)]))
    await submit(1, 1)
    for stalled, following in pairwise(shards):
        following.news.put_nowait(9)
        await stall(stalled, waiting_ids={1})
    assert shards[0].calls == [("prefill", [0, 1]), ("filter", [0, 1])]
    assert shards[1].calls == [("prefill", [0, 1]), ("filter", [1])]
    assert (shards[2].calls, reports) == ([("prefill", [1])], [])


async def test_requests_wait_for_a_lone_stalled_shard_until_it_is_lost(start):
    dispatcher, submit, reports = await start(shard := FakeShard(free_requests=1))
    await submit(1, 1)
    await stall(shard)
    await asyncio.sleep(0.1)
    assert (dispatcher.is_ready, reports, shard.calls) == (False, [], [("prefill", [0])])
    await lose(shard)
    await asyncio.sleep(0.1)
    assert [type(report) for report in reports] == [GenerationFailed] * 2


async def test_time_in_the_queue_goes_on_after_a_shard_has_said_busy(start):
    _, submit, _ = await start(shard := FakeShard())
    shard.refusals = {0: NotNow()}
    [job] = await submit(1)
    assert job.started_at is None
    room_at = time.monotonic()
    shard.news.put_nowait(9)
    await settle()
    assert job.started_at >= room_at
