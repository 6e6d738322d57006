"""Queue and place requests in order of arrival, each on the least busy shard with room."""

import itertools
import time
from collections.abc import Callable

from shardline_router.errors import GenerationFailed, RouterError, Unavailable
from shardline_router.generation import Event, Request
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.lane import Lane
from shardline_router.scheduling.port import ShardPort


class Dispatcher:
    def __init__(self) -> None:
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
                job.report(GenerationFailed("the shard was lost. The server's log has the cause."))
            self._place([])

    def _place(self, returned: list[Job]) -> None:
        if returned:
            self._queue = dict(sorted((self._queue | {job.id: job for job in returned}).items()))
        while self._queue:
            job = next(iter(self._queue.values()))
            if not self.is_ready:
                job.report(Unavailable("no shard is ready."))
            elif lanes := [lane for lane in self.lanes if lane.has_room_for(job)]:
                job.started_at = time.monotonic()
                min(lanes, key=lambda lane: len(lane.jobs)).add(job)
            else:
                return
            del self._queue[job.id]
