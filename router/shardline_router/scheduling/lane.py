"""Drive one shard's batch with Prefill, Decode and Filter.

Two loops run side by side, so that a new or abandoned request never waits behind a Decode.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from shardline_router.generation import Event
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.port import News, NotNow, ShardPort, Waited
from shardline_router.scheduling.prefixes import PrefixMemory, longest_shared
from shardline_router.telemetry.metrics import Metrics

# An idle lane still calls Decode: that renews the batch's lease, shows that the shard is alive, and
# brings news of room that other callers have freed.
IDLE_POLL_S = 0.25
MAX_PREFILL_BYTES = 3 * 2**20  # keeps a call within the size that a shard accepts


class Lane:
    def __init__(
        self, shard: ShardPort, on_change: Callable[[list[Job]], None], metrics: Metrics
    ) -> None:
        """`on_change` is called when there may be new room, with any jobs that must queue again."""
        self.shard = shard
        self.jobs: dict[int, Job] = {}
        self.unsent: dict[int, Job] = {}  # of those jobs, the ones that wait for a Prefill
        self.unanswered: set[int] = set()  # and the ones in the Prefill that is on its way
        self.prefixes = PrefixMemory(shard.room.kv_tokens_total)
        self.is_retiring = False  # it takes no more, and ends with its last job
        self._on_change = on_change
        self._metrics = metrics
        self._joining: dict[int, tuple[int, int]] = {}  # tokens and bytes that `room` lacks yet
        self._joining_tokens = self._joining_bytes = 0
        self._short_of_room: dict[int, int] = {}  # the free tokens at which it last refused jobs
        self._heard_at = time.monotonic()
        self._leaving: set[int] = set()
        self._fading: set[int] = set()  # ids that have left, of which a Decode may still bring news
        self._has_changes = asyncio.Event()
        self._has_work = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.shard.room.is_ready and not self.is_retiring

    @property
    def load(self) -> int:
        """Requests on the shard, other callers' among them."""
        return max(len(self.jobs), self.shard.room.num_requests + len(self._joining))

    @property
    def waiting(self) -> list[Job]:
        """The jobs that the shard has accepted, and not yet begun."""
        return [self.jobs[each] for each in self.shard.room.waiting_ids if each in self.jobs]

    def holds(self, versions: Iterable[str]) -> bool:
        return self.shard.room.versions.issuperset(versions)

    def has_room_for(self, job: Job) -> bool:
        room = self.shard.room
        return (
            len(self._joining) < room.free_requests
            and self.is_ready
            and job.id not in self._fading
            and self._joining_tokens + self._num_own_tokens(job) <= room.free_tokens
            and (not self._joining or self._joining_bytes + job.num_bytes <= MAX_PREFILL_BYTES)
            # Shards often die together, so a job that has met a dead one waits for a sign of life.
            and self._heard_at > job.unanswered_at
        )

    def add(self, job: Job) -> None:
        self._set_joining(job.id, (self._num_own_tokens(job), job.num_bytes))
        self.jobs[job.id] = self.unsent[job.id] = job
        job.placed_at = time.monotonic()
        if not job.has_output:
            job.started_at = job.placed_at
        if self.shard.room.reuses_prefixes:
            self.prefixes.add(job.prefixes)
        self._has_changes.set()

    def remove(self, job: Job) -> None:
        if self.jobs.pop(job.id, None):
            self._set_joining(job.id, None)
            if not self.unsent.pop(job.id, None):
                self._leaving.add(job.id)
                self._fading.add(job.id)
            self._has_changes.set()

    def count_resumes(self, jobs: Iterable[Job]) -> None:
        """The shard had accepted these, and will not finish them."""
        room = self.shard.room
        reason = "drained" if room.is_draining else "stalled" if room.is_stalled else "lost"
        for job in jobs:
            job.num_resumes += 1
            self._metrics.resumes[reason].value += 1

    async def run(self) -> None:
        """Returns when it has retired. Raises when the shard is lost."""
        loops = [asyncio.create_task(loop()) for loop in (self._send_changes, self._collect)]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
            if errors := [error for task in done if (error := task.exception())]:
                raise errors[0]
        finally:
            for task in loops:
                task.cancel()

    def _num_own_tokens(self, job: Job) -> int:
        """Those that need room: all, unless they do not fit and other jobs here begin alike."""
        room = self.shard.room
        if (
            self._joining_tokens + job.num_tokens <= room.free_tokens
            or not room.reuses_prefixes
            or job.request.parameters.prompt_logprobs
            # The shard may count otherwise, and is not asked again until it has more room.
            or self._short_of_room.get(job.id, -1) >= room.free_tokens
        ):
            return job.num_tokens
        return job.num_tokens - longest_shared(job.chain, (j.chain for j in self.jobs.values()))

    def _set_joining(self, job_id: int, size: tuple[int, int] | None) -> None:
        old, new = self._joining.pop(job_id, (0, 0)), size or (0, 0)
        self._joining_tokens += new[0] - old[0]
        self._joining_bytes += new[1] - old[1]
        if size:
            self._joining[job_id] = size

    async def _send_changes(self) -> None:
        while True:
            await self._has_changes.wait()
            self._has_changes.clear()
            if leaving := self._leaving.copy():
                began_at = time.monotonic()
                await self.shard.filter(leaving)
                self._leaving -= leaving
                self._metrics.filter_s.observe(time.monotonic() - began_at)
            self._on_change(await self._prefill() if self.unsent else [])

    async def _prefill(self) -> list[Job]:
        requests = {job.id: job.resume() for job in self.unsent.values()}
        self.unsent, self.unanswered = {}, set(requests)
        joins_others, began_at = len(self.jobs) > len(requests), time.monotonic()
        refusals = await self.shard.prefill(requests)
        self._metrics.prefill_size.observe(len(requests))
        if joins_others:
            self._metrics.joins.value += 1
            self._metrics.join_s.observe(time.monotonic() - began_at)
        self._has_work.set()
        self.unanswered = set()
        if refusals:
            self._short_of_room = dict.fromkeys(refusals, self.shard.room.free_tokens)
        for job_id in requests:
            self._set_joining(job_id, None)
        return self._deliver(refusals.items())

    async def _collect(self) -> None:
        while self.jobs or not self.is_retiring:
            self._has_work.clear()
            news, has_more = await self.shard.decode()
            self._heard_at = time.monotonic()
            self._fading &= self._leaving  # the next Decode comes after the others' Filter
            for job in self.waiting:
                if not job.has_output:
                    job.started_at = self._heard_at
            self.count_resumes(returned := self._deliver(news))
            self._on_change(returned)
            if not has_more:
                # Not wait_for, which before Python 3.12 drops a cancellation that meets a result.
                timer = asyncio.get_running_loop().call_later(IDLE_POLL_S, self._has_work.set)
                await self._has_work.wait()
                timer.cancel()

    def _deliver(self, news: Iterable[tuple[int, News]]) -> list[Job]:
        """Returns the jobs that the shard has handed back."""
        returned, now, observe_gap = [], self._heard_at, self._metrics.between_tokens_s.observe
        for job_id, event in news:
            if (job := self.jobs.get(job_id)) is None:  # its client has left
                continue
            if not isinstance(event, Event):
                if isinstance(event, Waited):
                    if not job.has_output:
                        job.started_at = min(job.placed_at + event.seconds, now)
                    continue
                del self.jobs[job_id]
                if isinstance(event, NotNow):
                    returned.append(job)
                else:
                    job.report(event)
                continue
            if event.token:
                if job.last_token_at:
                    observe_gap(now - job.last_token_at)
                else:
                    job.first_token_at = now
                    self._metrics.first_token_s.observe(now - job.received_at)
                job.last_token_at = now
            if event.finish:
                job.finish = event.finish
                del self.jobs[job_id]
            job.receive(event)
        return returned
