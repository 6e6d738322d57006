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
        """Each shard's in turn, of those that have the adapter if one of these names is one's.

        Raises GenerationFailed for an adapter that is listed, and that no shard holds.
        """
        batches = self._ready()
        if name := next((n for n in names if any(n in b.model.adapters for b in batches)), None):
            batches = [
                each for each in batches if each.model.adapters.get(name) in each.room.versions
            ]
            if not batches:
                raise GenerationFailed(
                    f"no shard could load the adapter {name!r} again, as the log says. Reload it."
                )
        models = [batch.model for batch in batches]
        return models[next(self._turns) % len(models)] if models else self.last

    def _ready(self) -> list[RemoteBatch]:
        """One that has yet to get the latest update takes no new request."""
        ready = [cast(RemoteBatch, lane.shard) for lane in self._dispatcher.lanes if lane.is_ready]
        latest = max((batch.model.recency[0] for batch in ready), default=0)
        return [batch for batch in ready if batch.model.recency[0] == latest]
