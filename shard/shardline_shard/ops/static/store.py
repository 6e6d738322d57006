"""The tensors that stay on the device. Every graph takes them as arguments, never as constants."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

# Moves a tensor to the devices: split along the given axis or, without one, whole to each.
Place = Callable[[Tensor, int | None], Tensor]


class Store:
    """The model holds handles, which have a shape and no values. A tracer binds them to its own."""

    def __init__(self, place: Place) -> None:
        self.weights: dict[Tensor, Tensor] = {}  # by handle
        self.caches: dict[Tensor, Tensor] = {}
        self._place = place
        self._bound: dict[Tensor, Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        """A tracer in another process gets only the handles."""
        return {"weights": dict.fromkeys(self.weights), "caches": dict.fromkeys(self.caches)}

    def add_weight(self, values: Tensor, split_axis: int | None = None) -> Tensor:
        self.weights[handle := values.to("meta")] = self._place(values, split_axis)
        return handle

    def add_cache(self, values: Tensor, split_axis: int) -> Tensor:
        self.caches[handle := values.to("meta")] = self._place(values, split_axis)
        return handle

    @contextmanager
    def binding(self, weights: Sequence[Tensor], caches: Sequence[Tensor]) -> Iterator[None]:
        self._bound = dict(zip([*self.weights, *self.caches], [*weights, *caches], strict=True))
        try:
            yield
        finally:
            self._bound = {}

    def __getitem__(self, handle: Tensor) -> Tensor:
        return self._bound[handle]

    def __setitem__(self, handle: Tensor, values: Tensor) -> None:
        self._bound[handle] = values
