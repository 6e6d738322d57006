"""A request on its way through the queue and a shard."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline_router.errors import RouterError
from shardline_router.generation import Event, Request


@dataclass(eq=False, slots=True)
class Job:
    id: int  # rises with the order of arrival
    request: Request
    report: Callable[[Event | RouterError], None]
    started_at: float | None = None  # when it last left the queue, by time.monotonic
