"""Batches: which requests belong to whom, and the outputs that wait to be collected.

Everything here runs on the event loop's thread.
"""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from shardline_proto import shard_pb2 as pb
from shardline_proto.telemetry.tracing import begin_span
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Output
from shardline_shard.engine.engine import Engine, StepOutputs
from shardline_shard.engine.reply import Reply
from shardline_shard.engine.sequence import Sequence
from shardline_shard.service.messages import output_message
from shardline_shard.service.spans import Trace

log = logging.getLogger(__name__)

MAX_REPLY_BYTES = 2**20  # well under the 4 MB that a gRPC client accepts by default


@dataclass(frozen=True)
class Member:
    """A request, from its admission until its caller has confirmed its last output."""

    digest: bytes  # a message would keep alive the whole call that it came in
    seed: int | None


def digest_of(message: pb.Request) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


@dataclass(frozen=True, slots=True)
class Entry:
    cursor: int
    output: pb.Output
    is_last: bool


class Batch:
    """Its id cannot be guessed, which keeps apart even clients that count as one caller."""

    def __init__(self, batches: "Batches", owned: dict[str, "Batch"]) -> None:
        """It is among `batches`, and among its owner's in `owned`, until it closes."""
        self.id = secrets.token_hex(16)
        self.members: dict[int, Member] = {}
        self.running: dict[int, Sequence] = {}
        self.cursor = 0  # of the newest output
        self._batches, self._owned, self._engine = batches, owned, batches.engine
        self._admitted_at: dict[int, float] = {}  # of running requests, until their first output
        self._paused_at: dict[int, tuple[float, int]] = {}  # when, and at what length
        self._entries: deque[Entry] = deque()
        self._sent = 0  # the newest cursor that has gone out in a reply
        self._news = asyncio.Event()
        self._traces: dict[int, Trace] = {}  # empty unless traces are on
        self._last_used = time.monotonic()
        batches.open[self.id] = owned[self.id] = self

    @property
    def is_open(self) -> bool:
        return self.id in self._owned

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self._last_used

    @property
    def waiting_ids(self) -> list[int]:
        return [each for each in self._admitted_at if self.running[each].started_at is None]

    def renew(self, after_s: float = 0) -> None:
        self._last_used = time.monotonic() + after_s

    def num_unfinished(self, cursor: int | None = None) -> int:
        """Requests that have more to say after `cursor`, by default the last one sent."""
        cursor = self._sent if cursor is None else cursor
        return len(self.running) + sum(e.is_last for e in self._entries if e.cursor > cursor)

    def add(self, message: pb.Request, reply: Reply) -> None:
        """Raises RequestError if the engine does not admit the request."""
        now, sequence = time.monotonic(), self._engine.admit(reply)
        self._admitted_at[message.id] = now
        self.members[message.id] = Member(digest_of(message), sequence.request.seed)
        self.running[message.id] = sequence
        self._batches.routes[sequence] = (self, message.id)
        if span := begin_span("shard", message.traceparent):
            self._traces[message.id] = Trace(span, sequence)

    def append(self, request_id: int, output: Output) -> None:
        is_last = output.end is not None
        self.cursor += 1
        message = output_message(request_id, output)
        if message.HasField("finish"):
            ids = (each.id for each in self.running[request_id].request.versions)
            message.weights_version, message.adapter_version = (
                next(ids),
                next(ids, ""),
            )
        if admitted_at := self._admitted_at.pop(request_id, None):
            started_at = self.running[request_id].started_at or time.monotonic()
            message.queue_s = started_at - admitted_at
        self._entries.append(Entry(self.cursor, message, is_last))
        if trace := self._traces.get(request_id):
            trace.note(output)
        if is_last:
            self._stop(request_id)
        self._news.set()

    def drop(self, request_ids: Iterable[int]) -> None:
        for request_id in self.members.keys() & request_ids:
            self._stop(request_id)
            del self.members[request_id]
        self._entries = deque(e for e in self._entries if e.output.request_id in self.members)
        self._news.set()

    def close(self) -> None:
        self.drop(list(self.members))
        self._owned.pop(self.id, None)
        self._batches.open.pop(self.id, None)

    async def collect(self, cursor: int, max_wait_s: float) -> tuple[list[pb.Output], int]:
        """Forget the outputs up to `cursor`, and return those after it with the next cursor."""
        while self._entries and self._entries[0].cursor <= cursor:
            entry = self._entries.popleft()
            if sequence := self.running.get(entry.output.request_id):
                self._engine.confirm(sequence)
            if entry.is_last:
                del self.members[entry.output.request_id]

        if self.running and not self._entries:
            self.renew(max_wait_s)
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(max_wait_s, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
        self.renew()

        outputs, size = [], 0
        for entry in self._entries:
            if size > MAX_REPLY_BYTES:
                break
            outputs.append(entry.output)
            size += entry.output.ByteSize()
            cursor = entry.cursor
        self._sent = max(self._sent, cursor)
        return outputs, cursor

    def find_laggards(self, lease_s: float) -> list[Sequence]:
        """Those that have been paused at each call for so long, with little collected meanwhile."""
        now, most, marks = time.monotonic(), self._engine.limits.max_outputs_ahead, {}
        for request_id, sequence in self.running.items():
            if sequence.num_uncollected >= most:
                mark = self._paused_at.get(request_id)
                is_behind = mark and sequence.length - mark[1] < most
                marks[request_id] = mark if mark and is_behind else (now, sequence.length)
        self._paused_at = marks
        return [self.running[each] for each, (since, _) in marks.items() if now - since > lease_s]

    def _stop(self, request_id: int) -> None:
        self._admitted_at.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self._engine.cancel(sequence)
            del self._batches.routes[sequence]
        if trace := self._traces.pop(request_id, None):
            trace.end()


class Batches:
    """Those of all callers."""

    def __init__(self, engine: Engine, lease_s: float) -> None:
        self.engine = engine
        self.open: dict[str, Batch] = {}
        self.routes: dict[Sequence, tuple[Batch, int]] = {}  # where running sequences report
        self._lease_s = lease_s

    def deliver(self, outputs: StepOutputs) -> None:
        for sequence, output in outputs:
            if route := self.routes.get(sequence):  # none if it was dropped meanwhile
                batch, request_id = route
                batch.append(request_id, output)

    def fail_running(self, error: RequestError) -> None:
        self.deliver([(sequence, Output(end=error)) for sequence in self.routes])

    async def wait_until_collected(self, timeout_s: float) -> None:
        """Until every request has ended and its caller has been told, or the time is up."""
        deadline, batches = time.monotonic() + timeout_s, self.open.values()
        while any(batch.num_unfinished() for batch in batches) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(self._lease_s / 4)
            for batch in [b for b in self.open.values() if b.idle_s > self._lease_s]:
                if count := batch.num_unfinished():
                    log.warning("Dropped %d request(s) whose caller has gone silent.", count)
                batch.close()
            # Naming a batch keeps it, but must not keep the places that others could use.
            slow = [s for b in self.open.values() for s in b.find_laggards(self._lease_s)]
            if slow and not self.engine.load().free_requests:
                log.warning("Ended %d request(s) whose caller collects too slowly.", len(slow))
                message = "The shard is full, and this request's output is collected too slowly."
                error = RequestError(ErrorCode.BUSY, f"{message} Resume it when you can keep up.")
                self.deliver([(sequence, Output(end=error)) for sequence in slow])
