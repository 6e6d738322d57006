"""The products of a model whose adapter is merged into packed weights.

Codes are far coarser than an adapter's change, and would round it away. So its factors stay beside
them. This calls nothing but ops, so a step is recorded, captured and traced as it is without them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline_shard.ops.interface import Matrix, Ops


@dataclass(frozen=True)
class Corrected:
    base: Matrix
    down: Matrix
    up: Matrix


class CorrectingOps:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(self._ops.linear, x, matrix)

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        return self._product(lambda x, own: self._ops.grouped_linear(x, own, chosen), x, stack)

    def _product(self, by: Callable[[Tensor, Matrix], Tensor], x: Tensor, w: Matrix) -> Tensor:
        if not isinstance(w, Corrected):
            return by(x, w)
        return self._ops.add(by(x, w.base), by(by(x, w.down), w.up))
