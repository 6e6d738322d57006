"""Start a shard for one job and no callers, with its usual ranks, progress and deadlines."""

import asyncio

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.service.lifecycle import Lifecycle, Load, Serving


class Interrupted(Refusal):
    """The shard was told to stop, which says nothing about the model or the device."""


async def run_errand(config: ShardConfig, stop: asyncio.Event, job: Load | None = None) -> None:
    """The job is to load the model, unless another is given. Raises what ended the shard first."""
    errand = _Errand(config, stop, job)
    errand.start()
    endings = [asyncio.create_task(event.wait()) for event in (errand.settled, stop)]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    errand.close()
    if errand.failure.done():
        # The signal may have reached a compiler or a rank as well, and ended it.
        raise Interrupted("Stopped before the end.") if stop.is_set() else errand.failure.result()
    if not errand.settled.is_set():
        raise Interrupted(f"Stopped while {errand.phase.name.lower()} ({errand.detail}).")


class _Errand(Lifecycle):
    def _become_ready(self, serving: Serving) -> None:
        self.settled.set()
