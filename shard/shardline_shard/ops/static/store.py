"""The tensors that stay on the device. Every graph takes them as arguments, never as constants."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

# Moves a tensor to the devices: split along the given axis or, without one, whole to each.
Place = Callable[[Tensor, int | None], Tensor]
Fetch = Callable[[Tensor, int | None], Tensor]  # brings it back


@dataclass
class Region:
    """Some rows of a pool of state. The devices divide the second axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pool: Tensor = field(init=False)
    first: int = 0


class Store:
    """The model holds handles, which have a shape and no values. A tracer binds them to its own."""

    def __init__(self, place: Place, fetch: Fetch = lambda values, axis: values) -> None:
        self.weights: dict[Tensor, Tensor] = {}  # by handle
        self.caches: dict[Tensor, Tensor] = {}
        self._place, self._fetch = place, fetch
        self._axes: dict[Tensor, int | None] = {}
        self._mirrors: dict[Tensor, Tensor] = {}  # on the host, of weights that change in parts
        self._stale: set[Tensor] = set()  # their mirrors are newer
        self._bound: dict[Tensor, Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        """A tracer in another process gets only the handles."""
        return {"weights": dict.fromkeys(self.weights), "caches": dict.fromkeys(self.caches)}

    def add_weight(self, values: Tensor, split_axis: int | None = None) -> Tensor:
        self.weights[handle := values.to("meta")] = self._place(values, split_axis)
        self._axes[handle] = split_axis
        return handle

    def changing(self, handle: Tensor) -> Tensor:
        """The values of a weight that began as zeros. What is written there takes a `flush`."""
        if handle not in self._mirrors:
            self._mirrors[handle] = torch.zeros_like(handle, device="cpu")
        self._stale.add(handle)
        return self._mirrors[handle]

    def flush(self) -> None:
        """A change on the device would need a graph, so the weights are sent again, whole."""
        while self._stale:
            self._send(handle := self._stale.pop(), self._mirrors[handle])

    def exchange(self, handle: Tensor, values: Tensor) -> None:
        kept = self._fetch(self.weights[handle], self._axes[handle])
        self._send(handle, values)
        values.copy_(kept)

    def _send(self, handle: Tensor, values: Tensor) -> None:
        self.weights[handle] = self._place(values.clone(), self._axes[handle])

    def add_pools(self, regions: Sequence[Region], least_bytes: int) -> None:
        """Regions of one kind share pools of equal size: the smallest with so many bytes."""
        for shape, dtype in dict.fromkeys((each.shape, each.dtype) for each in regions):
            alike = [each for each in regions if (each.shape, each.dtype) == (shape, dtype)]
            size, total = math.prod(shape) * dtype.itemsize, len(alike)
            enough = (n for n in range(1, total) if n * size >= least_bytes)
            count = next((n for n in enough if total % n == 0), total)
            for index, region in enumerate(alike):
                if index % count == 0:
                    zeros = torch.zeros(count * shape[0], *shape[1:], dtype=dtype)
                    self.caches[pool := zeros.to("meta")] = self._place(zeros, 1)
                region.pool, region.first = pool, index % count * shape[0]

    @contextmanager
    def binding(self, weights: Sequence[Tensor], caches: Sequence[Tensor]) -> Iterator[None]:
        self._bound = dict(zip([*self.weights, *self.caches], [*weights, *caches], strict=True))
        try:
            yield
        finally:
            self._bound = {}

    def __getitem__(self, handle: Tensor) -> Tensor:
        return self._bound[handle]

    def read(self, region: Region, rows: Tensor) -> Tensor:
        return self[region.pool].index_select(0, _several(rows) + region.first)[: len(rows)]

    def write(self, region: Region, rows: Tensor, values: Tensor) -> None:
        places = (_several(rows) + region.first,)
        self._bound[region.pool] = self[region.pool].index_put(places, _several(values))


def _several(rows: Tensor) -> Tensor:
    """XLA makes a slice of a gather or a scatter of one row, and fuses that into each of its users.
    The old pool is then still needed after it is written, which costs a copy of all of it."""
    return torch.cat([rows, rows]) if len(rows) == 1 else rows


class HostStore(Store):
    """Each weight is its own handle."""

    def __init__(self) -> None:
        super().__init__(lambda values, axis: values)

    def add_weight(self, values: Tensor, split_axis: int | None = None) -> Tensor:
        return values
