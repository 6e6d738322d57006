"""Queue and place requests by priority and arrival, and take back those of a lost shard."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator

from shardline_router.errors import GenerationFailed, Outdated, RouterError
from shardline_router.generation import Event, Request
from shardline_router.scheduling.job import Job
from shardline_router.scheduling.lane import Lane
from shardline_router.scheduling.placement import choose
from shardline_router.scheduling.port import ShardLost, ShardPort
from shardline_router.telemetry.metrics import Metrics

# A request may be what kills a shard, and must not take down them all. One that was never accepted
# has more likely been sent to a shard that was dead already, so that is counted apart.
MAX_SHARDS_LOST = 2
MAX_UNANSWERED = 3


class Dispatcher:
    def __init__(self, resume_timeout_s: float) -> None:
        self._resume_timeout_s = resume_timeout_s
        self._deadline: asyncio.TimerHandle | None = None  # while jobs wait for a ready shard
        self.metrics = Metrics()
        self.lanes: list[Lane] = []
        self._queue: dict[int, Job] = {}  # in the order that they will leave it
        self._ids = itertools.count()
        self._offers: object = None  # what the lanes held when the queue was last looked through
        self.is_paused = False

    @property
    def is_ready(self) -> bool:
        return any(lane.is_ready for lane in self.lanes)

    @property
    def num_queued(self) -> int:
        """Those that no step has taken yet, whether they wait here or on a shard."""
        return len(self._queue) + sum(len(lane.waiting) for lane in self.lanes)

    @property
    def num_running(self) -> int:
        return sum(len(lane.jobs) - len(lane.waiting) for lane in self.lanes)

    def submit(
        self,
        request: Request,
        report: Callable[[Event | RouterError], None],
        received_at: float | None = None,
    ) -> Job:
        """`report` is told of each event. The last is one with `finish`, or an error."""
        job = Job(next(self._ids), request, report, received_at or time.monotonic())
        last = next(reversed(self._queue.values()), job)
        self._queue[job.id] = job
        is_in_order = job.place_in_line >= last.place_in_line
        self._place([] if is_in_order and not self._is_stranded(job) else [job])
        return job

    def resubmit(self, job: Job, request: Request) -> None:
        """One that was told `Outdated` takes its old place."""
        job.begin_with(request)
        self._place([job])

    def pause(self, *, takes_back: bool) -> None:
        """Jobs that it takes back go on later, as those of a lost shard do."""
        self.is_paused, taken = True, list[Job]()
        for lane in self.lanes if takes_back else ():
            for job in list(lane.jobs.values()):
                lane.remove(job)
                taken.append(job)
        self._place(taken)

    def resume(self) -> None:
        self.is_paused = False
        self._place([])

    def cancel(self, job: Job) -> None:
        """Does nothing if the job has ended."""
        self._queue.pop(job.id, None)
        for lane in self.lanes:
            lane.remove(job)

    def fail_all(self, error: RouterError, *, spares_queue: bool = False) -> None:
        queued = () if spares_queue else self._queue.values()
        for job in [*queued, *(j for lane in self.lanes for j in lane.jobs.values())]:
            self.cancel(job)
            job.report(error)

    async def use(self, shard: ShardPort) -> None:
        """Place requests on this shard until it has retired, or raise why it was lost."""
        lane = Lane(shard, self._place, self.metrics)
        self.lanes.append(lane)
        try:
            await lane.run()
        except ShardLost:
            if lane.jobs and not shard.room.is_draining:
                self.metrics.add_failed_step("prefill" if lane.unanswered else "decode")
            raise
        finally:
            self.lanes.remove(lane)
            survivors = [job for job in list(lane.jobs.values()) if _survives(job, lane)]
            unaccepted = lane.unsent.keys() | lane.unanswered
            lane.count_resumes(job for job in survivors if job.id not in unaccepted)
            self._place(survivors)

    def retire(self, shard: ShardPort) -> None:
        """Place no more on this shard, and let it finish what it has."""
        for lane in self.lanes:
            lane.is_retiring |= lane.shard is shard
        self._place([])

    def _place(self, returned: list[Job]) -> None:
        stalled = [lane for lane in self.lanes if lane.shard.room.is_stalled]
        for each in () if self.is_paused else stalled:
            self._rescue(each)
        for job in returned:
            if not job.has_output:
                job.started_at = None
        if returned:
            jobs = sorted([*self._queue.values(), *returned], key=lambda job: job.place_in_line)
            self._queue = {job.id: job for job in jobs}
        offers = [(lane.is_ready, lane.shard.room.versions) for lane in self.lanes]
        if returned or offers != self._offers:
            self._offers = offers
            self._turn_away_stranded()
        for job in [] if self.is_paused else [*self._fill_lanes()]:
            del self._queue[job.id]

        # A stalled shard is worth waiting for, since it soon goes on or fails.
        if self._queue and not (self.is_ready or stalled):
            loop = asyncio.get_running_loop()
            self._deadline = self._deadline or loop.call_later(
                self._resume_timeout_s, self._give_up
            )
        elif self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _fill_lanes(self) -> Iterator[Job]:
        """A job overtakes another only to a shard that lacks that one's versions."""
        open_lanes = [lane for lane in self.lanes if lane.is_ready]
        for job in self._queue.values():
            if not open_lanes:
                return
            if lane := choose(open_lanes, job):
                lane.add(job)
                yield job
            else:
                open_lanes = [each for each in open_lanes if not each.holds(job.request.versions)]

    def _is_stranded(self, job: Job) -> bool:
        staying = (e for e in self.lanes if not (e.is_retiring or e.shard.room.is_draining))
        return not any(lane.holds(job.request.versions) for lane in staying) and self.is_ready

    def _turn_away_stranded(self) -> None:
        for job in [job for job in self._queue.values() if self._is_stranded(job)]:
            del self._queue[job.id]
            cause = "the shards now have another model, or another version of it, than it began on."
            job.report((GenerationFailed if job.has_output else Outdated)(cause))

    def _rescue(self, stalled: Lane) -> None:
        """Move its jobs to where there is room. Any that has run may be what it is stuck on, so
        that counts as a loss, and a job that has had one stays."""
        waiting_ids = stalled.shard.room.waiting_ids
        for job in list(stalled.jobs.values()):
            is_accepted = job.id not in stalled.unsent and job.id not in stalled.unanswered
            may_have_run = is_accepted and job.id not in waiting_ids
            if (may_have_run and job.num_shards_lost) or not (lane := choose(self.lanes, job)):
                continue
            job.num_shards_lost += may_have_run
            stalled.count_resumes([job] if is_accepted else [])
            stalled.remove(job)
            lane.add(job)

    def _give_up(self) -> None:
        queue, self._queue, self._deadline = self._queue, {}, None
        for job in queue.values():
            job.report(
                GenerationFailed(f"no shard has been ready for {self._resume_timeout_s:g} s.")
            )


def _survives(job: Job, lost: Lane) -> bool:
    """Count the loss against the job if it can be to blame, and fail it if that is one too many."""
    if lost.shard.room.is_draining or job.id in lost.unsent:
        return True
    if job.id in lost.unanswered:
        job.num_unanswered += 1
        job.unanswered_at = time.monotonic()
    else:
        job.num_shards_lost += 1
    if job.num_shards_lost >= MAX_SHARDS_LOST:
        job.report(GenerationFailed("a second shard was lost while running it."))
    elif job.num_unanswered >= MAX_UNANSWERED:
        job.report(GenerationFailed(f"{MAX_UNANSWERED} shards were lost on being sent it."))
    else:
        return True
    return False
