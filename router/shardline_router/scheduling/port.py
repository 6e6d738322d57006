"""What scheduling needs from a shard, whatever carries the calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from shardline_router.errors import RouterError
from shardline_router.generation import Event, Request


class ShardLost(Exception):
    """The shard cannot be reached, or no longer has our batch."""


@dataclass(frozen=True, slots=True)
class Room:
    """The shard's last word on its load. It is a hint: only Prefill's answer counts."""

    is_ready: bool
    free_requests: int
    free_tokens: int
    kv_tokens_used: int
    kv_tokens_total: int
    num_requests: int = 0  # of all its callers
    is_draining: bool = False
    reuses_prefixes: bool = False
    is_stalled: bool = False  # in a step that is far past its usual time, but may yet end
    waiting_ids: Collection[int] = ()  # of our requests, those that no step has taken yet
    versions: frozenset[str] = frozenset()  # that a request may name


SHARD_STATES = (
    "unreachable starting downloading loading compiling checking ready stalled draining "
    "failed refused duplicate"
).split()


@dataclass(frozen=True, slots=True)
class Sighting:
    """What was last seen at a shard's address."""

    state: str  # one of SHARD_STATES
    room: Room | None = None  # while it is in use


class NotNow:
    """The answer for a request that this shard may take later, or another may take now."""


@dataclass(frozen=True, slots=True)
class Waited:
    """How long a request was on the shard before a step took it. This precedes its first event."""

    seconds: float


News = Event | Waited | NotNow | RouterError


class ShardPort(Protocol):
    """One open batch on one shard. Each call may raise ShardLost, and refreshes `room`."""

    room: Room

    async def prefill(self, requests: Mapping[int, Request]) -> Mapping[int, NotNow | RouterError]:
        """Add requests to the batch, and return those that were not accepted."""

    async def decode(self) -> tuple[list[tuple[int, News]], bool]:
        """Wait for news, by request id. Also says whether any request is still unfinished."""

    async def filter(self, request_ids: Collection[int]) -> None:
        """Drop these requests."""
