"""Which versions the shard holds, and which of them requests get. This imports no torch.

A version that is not served is kept for a while: a router may have requests for it in its queue, or
may be about to publish it. After that, it lasts as long as the requests that began with it.
"""

import hashlib
import threading
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from shardline_shard.base.errors import ErrorCode, Refusal, RequestError
from shardline_shard.base.versions import Version

KEPT_S = 300
MOST_KEPT = 16


class Source(Struct, frozen=True):
    id: str = ""
    path: str = ""


class Catalog(Struct, frozen=True):
    """As in shard.proto."""

    number: int = 0
    weights: Source = Source()
    replaces: Sequence[str] = ()
    adapters: Mapping[str, Source] = {}


class Served(Struct, frozen=True):
    """Ids."""

    weights: str
    adapters: Mapping[str, str]  # by name

    @property
    def fingerprint(self) -> str:
        content = repr((self.weights, sorted(self.adapters.items())))
        return hashlib.sha256(content.encode()).hexdigest()[:32]


class Versions:
    """Any thread may call it."""

    def __init__(self, model_id: str, weights: Version, adapters: Mapping[str, Version]) -> None:
        self.served = Served(weights.id, {name: each.id for name, each in adapters.items()})
        self.catalog = Catalog()
        self.changes = 0
        self._model_id, self.started = model_id, self.served
        self._held = {each.id: each for each in (weights, *adapters.values())}
        self._used_at = dict.fromkeys(self._held, time.monotonic())
        self._lock = threading.Lock()

    @property
    def usable(self) -> list[str]:
        """The ids that a request may name, with the weights that are served."""
        fitting = None, self.served.weights
        return [each.id for each in [*self._held.values()] if each.only_with in fitting]

    def find(self, version_id: str) -> Version | None:
        """It is then kept for a while more."""
        with self._lock:
            if found := self._held.get(version_id):
                self._used_at[version_id] = time.monotonic()
            return found

    def choose(self, name: str, weights_id: str, adapter_id: str) -> tuple[Version, ...]:
        """A request's weights, and then any adapter. Raises RequestError."""
        served = self.served
        if name and not adapter_id and name not in served.adapters:
            cause = f"There is no adapter {name[:100]!r}. This shard has {[*served.adapters][:50]}."
            raise RequestError(ErrorCode.INVALID, cause)
        weights = self._require(weights_id or served.weights, None)
        if adapter_id := adapter_id or served.adapters.get(name, ""):
            return weights, self._require(adapter_id, weights)
        return (weights,)

    def add(self, version: Version) -> None:
        with self._lock:
            self._held[version.id], self._used_at[version.id] = version, time.monotonic()
            self.changes += 1

    def publish(self, catalog: Catalog) -> None:
        """Raises Refusal, and then changes nothing."""
        applies = catalog.weights.id and self._model_id in (catalog.replaces or [self._model_id])
        weights_id = catalog.weights.id if applies else self.started.weights
        ids = {**self.started.adapters, **{n: each.id for n, each in catalog.adapters.items()}}
        with self._lock:
            if catalog.number <= self.catalog.number and catalog != self.catalog:
                raise Refusal(f"The shard has catalog {self.catalog.number}. Give a higher number.")
            if not (weights := self._held.get(weights_id)) or weights.is_adapter:
                raise Refusal(f"The shard does not hold the weights {weights_id[:64]!r}.")
            self._used_at |= dict.fromkeys(self._in_service(), time.monotonic())
            self.served = Served(weights_id, {name: own for name, own in ids.items() if own})
            self.catalog, self.changes = catalog, self.changes + 1

    def let_go(self, *, spare_weights: int = MOST_KEPT) -> None:
        """Of those that are not served and are old or many, and of any more weights than these."""
        with self._lock:
            spare = self._held.keys() - self._in_service()
            by_use = sorted(spare, key=self._used_at.__getitem__, reverse=True)
            for number, own in enumerate(by_use):
                is_old = number >= MOST_KEPT or time.monotonic() - self._used_at[own] > KEPT_S
                is_weights = not self._held[own].is_adapter
                if is_old or (is_weights and (spare_weights := spare_weights - 1) < 0):
                    del self._held[own], self._used_at[own]
                    self.changes += 1

    def _in_service(self) -> set[str]:
        return {self.served.weights, *self.served.adapters.values()} & self._held.keys()

    def _require(self, version_id: str, base: Version | None) -> Version:
        found = self.find(version_id)
        if not found or found.is_adapter != bool(base):
            kind = "adapter" if base else "weights"
            cause = f"This shard does not hold version {version_id[:64]!r} of the {kind}."
            raise RequestError(ErrorCode.NO_VERSION, cause)
        if base and found.only_with not in (None, base.id):  # and waiting would not mend it
            cause = "The adapter was loaded for other weights than this request's. Send it again."
            raise RequestError(ErrorCode.INVALID, cause)
        return found
