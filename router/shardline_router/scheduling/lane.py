"""Drive one shard's batch with Prefill, Decode and Filter.

Two loops run side by side, so that a new or abandoned request never waits behind a Decode.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from shardline_router.errors import RouterError
from shardline_router.generation import Event
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.port import NotNow, ShardPort

# An idle lane still calls Decode: that renews the batch's lease, shows that the shard is alive, and
# brings news of room that other callers have freed.
IDLE_POLL_S = 0.25
MAX_PREFILL_TOKENS = 10**6  # keeps a call within the size that a shard accepts


class Lane:
    def __init__(self, shard: ShardPort, on_change: Callable[[list[Job]], None]) -> None:
        """`on_change` is called when there may be new room, with any jobs that must queue again."""
        self.shard = shard
        self.jobs: dict[int, Job] = {}
        self._on_change = on_change
        self._joining: dict[int, Job] = {}  # placed here, but not yet accepted by the shard
        self._leaving: set[int] = set()
        self._has_changes = asyncio.Event()
        self._has_work = asyncio.Event()

    def has_room_for(self, job: Job) -> bool:
        joining, room = [job, *self._joining.values()], self.shard.room
        num_tokens = sum(each.num_tokens for each in joining)
        if len(joining) > 1 and num_tokens > MAX_PREFILL_TOKENS:
            return False
        return len(joining) <= room.free_requests and num_tokens <= room.free_tokens

    def add(self, job: Job) -> None:
        self.jobs[job.id] = self._joining[job.id] = job
        self._has_changes.set()

    def remove(self, job: Job) -> None:
        if self.jobs.pop(job.id, None):
            self._joining.pop(job.id, None)
            self._leaving.add(job.id)
            self._has_changes.set()

    async def run(self) -> None:
        """Ends only by raising, when the shard is lost."""
        loops = [asyncio.create_task(loop()) for loop in (self._send_changes, self._collect)]
        try:
            await asyncio.gather(*loops)
        finally:
            for task in loops:
                task.cancel()

    async def _send_changes(self) -> None:
        while True:
            await self._has_changes.wait()
            self._has_changes.clear()
            if leaving := self._leaving:
                self._leaving = set()
                await self.shard.filter(leaving)
            self._on_change(await self._prefill() if self._joining else [])

    async def _prefill(self) -> list[Job]:
        requests = {job.id: job.resume() for job in self._joining.values()}
        refusals = await self.shard.prefill(requests)
        self._has_work.set()
        for job_id in requests:
            self._joining.pop(job_id, None)
        return self._deliver(refusals.items())

    async def _collect(self) -> None:
        while True:
            self._has_work.clear()
            news, has_more = await self.shard.decode()
            self._on_change(self._deliver(news))
            if not has_more:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), IDLE_POLL_S)

    def _deliver(self, news: Iterable[tuple[int, Event | NotNow | RouterError]]) -> list[Job]:
        """Returns the jobs that the shard has handed back."""
        returned = []
        for job_id, event in news:
            if (job := self.jobs.get(job_id)) is None:  # its client has left
                continue
            if not isinstance(event, Event) or event.finish:
                del self.jobs[job_id]
            if isinstance(event, Event):
                job.receive(event)
            elif isinstance(event, NotNow):
                returned.append(job)
            else:
                job.report(event)
        return returned
