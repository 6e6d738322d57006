"""Who is calling, and how much each caller may make the shard hold."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from grpc.aio import ServicerContext

from shardline_shard.service.batches import Batch
from shardline_shard.service.statuses import too_many

MAX_CALLERS = 4096
MAX_HELD_BYTES = 32 * 2**20  # in the messages of one caller's calls in progress
SMALL_MESSAGE_BYTES = 1024  # these always pass, so that a caller can go on collecting
MAX_BATCHES = 256
SPARE_CALLS = 2 * MAX_BATCHES  # beyond a Generate for each request
REST_FACTOR, MIN_REST_S = 9, 0.001

T = TypeVar("T")
Context: TypeAlias = "ServicerContext[Any, Any]"


@dataclass(eq=False)
class Caller:
    max_requests: int
    num_calls: int = 0
    num_bytes: int = 0
    num_streams: int = 0  # Generate calls, and TGI's requests that have yet to be admitted
    batches: dict[str, Batch] = field(default_factory=dict)  # those that Prefill has opened, by id
    streaming: dict[str, Batch] = field(default_factory=dict)  # Generate's, which no call may name
    line: asyncio.Lock = field(default_factory=asyncio.Lock)  # of its calls that wait for room
    _thread: asyncio.Lock = field(default_factory=asyncio.Lock)
    _loop: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def has_running(self) -> bool:
        return any(batch.running for batch in (self.batches | self.streaming).values())

    def require_room_for_batch(self) -> None:
        if len(self.batches) >= MAX_BATCHES:
            raise too_many(f"You have {MAX_BATCHES} open batches, the limit.")

    async def in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """It gets one at a time, even if it hangs up on work that has begun."""
        await self._thread.acquire()
        running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        running.add_done_callback(lambda _: self._thread.release())
        return await asyncio.shield(running)

    async def on_loop(self, work: Callable[[], T]) -> T:
        """For bulky work that holds the GIL. A rest follows, to keep its share of time small."""
        await self._loop.acquire()
        began_s = time.thread_time()
        try:
            return work()
        finally:
            rest_s = max(MIN_REST_S, REST_FACTOR * (time.thread_time() - began_s))
            asyncio.get_running_loop().call_later(rest_s, self._loop.release)

    @property
    def max_calls(self) -> int:
        return self.max_requests + SPARE_CALLS

    @property
    def free_requests(self) -> int:
        # A request that has ended gives up its place at once, so that a router can fill it. Its
        # outputs stay until they are confirmed, so those have a looser bound.
        running = self.num_streams + sum(len(batch.running) for batch in self.batches.values())
        held = sum(len(batch.members) for batch in self.batches.values())
        return max(0, min(self.max_requests - running, 2 * self.max_requests - held))


class Callers:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._callers: dict[str, Caller] = {}

    def find(self, context: Context) -> Caller:
        """A newcomer is refused, if there are as many callers as there may be."""
        if (name := _name(context)) not in self._callers:
            if len(self._callers) >= MAX_CALLERS:
                self._callers = {n: c for n, c in self._callers.items() if c.num_calls or c.batches}
            if len(self._callers) >= MAX_CALLERS:
                raise too_many(f"The shard has {MAX_CALLERS} other callers.")
            self._callers[name] = Caller(self._max_requests)
        return self._callers[name]


def _name(context: Context) -> str:
    """The names in its certificate, else its IP address. All on a Unix socket are one caller."""
    if identities := context.peer_identities():
        return repr(sorted(identities))
    peer = context.peer()  # such as ipv4:10.0.0.7:41234
    return peer.rpartition(":")[0] if peer.startswith("ipv") else "unix"
