"""Play probes on an engine that another thread is stepping, among the requests of its callers."""

import queue
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Request
from shardline_shard.base.versions import Version
from shardline_shard.engine.engine import Engine, StepOutputs
from shardline_shard.engine.sequence import Sequence


@contextmanager
def as_guest(
    engine: Engine, versions: tuple[Version, ...]
) -> Iterator[tuple[Engine, Callable[[], None]]]:
    """The engine for probes of the last of these versions, and how to tell it that they are done.

    Swapping weights may take seconds, so new ones keep the device from the first probe until then.
    """
    guest = _Guest(engine, versions)
    engine.on_step = guest.note
    try:
        yield cast(Engine, guest), lambda: engine.run_only(None)
    finally:
        engine.on_step = None
        engine.run_only(None)


class _Guest:
    def __init__(self, engine: Engine, versions: tuple[Version, ...]) -> None:
        self.last_plan: dict[Sequence, Chunk] = {}
        self._engine, self._versions = engine, versions
        self._own: set[Sequence] = set()
        self._steps = queue.SimpleQueue[tuple[dict[Sequence, Chunk], StepOutputs]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, request: Request) -> Sequence:
        weights = self._versions[0].key
        reply = self._engine.prepare(replace(request, weights=weights, versions=self._versions))
        self._own.add(reply.sequence)
        if not self._versions[-1].is_adapter:
            self._engine.run_only(weights)
        return self._engine.admit(reply, waits=True)

    def step(self) -> StepOutputs:
        """Wait for the next that has a probe."""
        self.last_plan, outputs = self._steps.get()
        return outputs

    def note(self, outputs: StepOutputs) -> None:
        if not self._own.isdisjoint(plan := self._engine.last_plan):
            self._steps.put((plan, outputs))

    def rehearsing(self, step_tokens: int) -> AbstractContextManager[None]:
        """The start has checked the chunks and the block tables, which no update changes."""
        return nullcontext()
