"""Which model a new request gets, while the shards have several versions of it."""

import itertools
from collections.abc import Iterable
from typing import cast

from shardline_router.errors import GenerationFailed
from shardline_router.model import ServedModel
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.shards.batch import RemoteBatch


class Models:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.last: ServedModel | None = None  # the newest that a shard has had
        self._dispatcher = dispatcher
        self._turns = itertools.count()

    @property
    def in_use(self) -> list[ServedModel]:
        return [cast(RemoteBatch, lane.shard).model for lane in self._dispatcher.lanes]

    @property
    def newest(self) -> ServedModel | None:
        ready = (batch.model for batch in self._ready())
        self.last = max(ready, key=lambda model: model.recency, default=self.last)
        return self.last

    def choose(self, names: Iterable[str | None]) -> ServedModel | None:
        """Each shard's in turn, of those that know a name which the request gives.

        Raises GenerationFailed for an adapter that is listed, and that no shard holds.
        """
        batches = self._ready()
        if not (name := next((n for n in names if any(_knows(b.model, n) for b in batches)), "")):
            models = [batch.model for batch in batches]
        elif not (
            models := [b.model for b in batches if _knows(b.model, name) and _holds(b, name)]
        ):
            raise GenerationFailed(
                f"no shard could load the adapter {name!r} again. The log says why. Load it anew."
            )
        return models[next(self._turns) % len(models)] if models else self.last

    def _ready(self) -> list[RemoteBatch]:
        """One that has yet to get the latest update takes no new request."""
        ready = [cast(RemoteBatch, lane.shard) for lane in self._dispatcher.lanes if lane.is_ready]
        latest = max((batch.model.recency[0] for batch in ready), default=0)
        return [batch for batch in ready if batch.model.recency[0] == latest]


def _knows(model: ServedModel, name: str | None) -> bool:
    return name in model.adapters or name in model.names


def _holds(batch: RemoteBatch, name: str) -> bool:
    return batch.model.adapters.get(name, batch.model.weights) in batch.room.versions
