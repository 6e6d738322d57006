"""Start a shard for one job and no callers, with its usual ranks, progress and deadlines."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.phases import Phase
from shardline_shard.service.lifecycle import Lifecycle, Serving
from shardline_shard.startup.loaded import LoadedModel

if TYPE_CHECKING:
    from shardline_shard.base.group import Group

Enter = Callable[[Phase, str], None]
Job = Callable[[ShardConfig, Enter, "Group"], LoadedModel]  # in place of `load_model`


class Interrupted(Refusal):
    """The shard was told to stop, which says nothing about the model or the device."""


async def run_errand(config: ShardConfig, job: Job, stop: asyncio.Event) -> None:
    """Raises what ended the shard before the job was done."""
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
    def __init__(self, config: ShardConfig, stop: asyncio.Event, job: Job) -> None:
        super().__init__(config, stop)
        self._job = job

    def _load(self, enter: Enter, group: "Group") -> LoadedModel:
        return self._job(self.config, enter, group)

    def _become_ready(self, serving: Serving) -> None:
        self.settled.set()
