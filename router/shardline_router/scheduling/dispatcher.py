"""Queue and place requests in order of arrival, each on the least busy shard with room."""

import asyncio
import itertools
import time
from collections.abc import Callable

from shardline_router.errors import GenerationFailed, RouterError
from shardline_router.generation import Event, Request
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.lane import Lane
from shardline_router.scheduling.port import ShardPort


class Dispatcher:
    def __init__(self, resume_timeout_s: float) -> None:
        self._resume_timeout_s = resume_timeout_s
        self._deadline: asyncio.TimerHandle | None = None  # while jobs wait for a ready shard
        self.lanes: list[Lane] = []
        self._queue: dict[int, Job] = {}  # oldest first
        self._ids = itertools.count()

    @property
    def is_ready(self) -> bool:
        return any(lane.shard.room.is_ready for lane in self.lanes)

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    @property
    def num_running(self) -> int:
        return sum(len(lane.jobs) for lane in self.lanes)

    def submit(self, request: Request, report: Callable[[Event | RouterError], None]) -> Job:
        """`report` is told of each event. The last is one with `finish`, or an error."""
        job = Job(next(self._ids), request, report)
        self._queue[job.id] = job
        self._place([])
        return job

    def cancel(self, job: Job) -> None:
        """Does nothing if the job has ended."""
        self._queue.pop(job.id, None)
        for lane in self.lanes:
            lane.remove(job)

    def fail_all(self, error: RouterError) -> None:
        for job in [*self._queue.values(), *(j for lane in self.lanes for j in lane.jobs.values())]:
            self.cancel(job)
            job.report(error)

    async def use(self, shard: ShardPort) -> None:
        """Place requests on this shard until it is lost, and then raise what was wrong."""
        lane = Lane(shard, self._place)
        self.lanes.append(lane)
        try:
            await lane.run()
        finally:
            self.lanes.remove(lane)
            for job in lane.jobs.values():
                job.num_shards_lost += 1
                if job.num_shards_lost > 1:  # it may be the cause, and must not take down them all
                    job.report(GenerationFailed("a second shard was lost while running it."))
            self._place([job for job in lane.jobs.values() if job.num_shards_lost == 1])

    def _place(self, returned: list[Job]) -> None:
        if returned:
            self._queue = dict(sorted((self._queue | {job.id: job for job in returned}).items()))
        while self._queue:
            job = next(iter(self._queue.values()))
            if not (lanes := [lane for lane in self.lanes if lane.has_room_for(job)]):
                break
            job.started_at = job.started_at or time.monotonic()
            min(lanes, key=lambda lane: len(lane.jobs)).add(self._queue.pop(job.id))

        if self._queue and not self.is_ready:
            loop = asyncio.get_running_loop()
            self._deadline = self._deadline or loop.call_later(
                self._resume_timeout_s, self._give_up
            )
        elif self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _give_up(self) -> None:
        queue, self._queue, self._deadline = self._queue, {}, None
        for job in queue.values():
            job.report(
                GenerationFailed(f"no shard has been ready for {self._resume_timeout_s:g} s.")
            )
