"""The ops that read weights, for a step whose rows belong to different adapters.

The base model computes every row, and each adapter then mends its own. That takes only the device's
ops and arithmetic on single values, so a row depends on its company no more than the ops make it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor

from shardline_shard.ops.interface import MatrixT, Norm, Ops


@dataclass(frozen=True)
class Mend(Generic[MatrixT]):
    """A `Correction`, on the device."""

    factors: tuple[MatrixT, MatrixT] | None  # down, and then up
    gain: Tensor | None
    offset: Tensor | None


@dataclass(frozen=True, eq=False)
class AdapterWeights(Generic[MatrixT]):
    """Each is keyed by the `id` of the base's weight. A tied one is both a table and a matrix."""

    tables: dict[int, MatrixT] = field(default_factory=dict)
    matrices: dict[int, MatrixT] = field(default_factory=dict)
    mends: dict[int, Mend[MatrixT]] = field(default_factory=dict)
    norms: dict[int, Norm] = field(default_factory=dict)


class Adapted(Generic[MatrixT]):
    def __init__(
        self, ops: Ops[MatrixT, Any, Any], owners: Sequence[AdapterWeights[MatrixT] | None]
    ) -> None:
        """`owners` has each row's adapter, or None for the base model."""
        self._ops = ops
        self._owners = owners
        self._groups: list[tuple[AdapterWeights[MatrixT], slice | Tensor]] | None = None

    def take(self, rows: Tensor) -> "Adapted[MatrixT]":
        """For activations that hold only these rows."""
        return Adapted(self._ops, [self._owners[row] for row in rows.tolist()])

    def embed(self, table: MatrixT, ids: Tensor) -> Tensor:
        out = self._ops.embed(table, ids)
        for adapter, rows in self._grouped(out.device):
            if (own := adapter.tables.get(id(table))) is not None:
                out[rows] = self._ops.embed(own, ids)[rows]
        return out

    def linear(self, x: Tensor, matrix: MatrixT) -> Tensor:
        ops = self._ops
        out = ops.linear(x, matrix)
        for adapter, rows in self._grouped(out.device):
            if (own := adapter.matrices.get(id(matrix))) is not None:
                out[rows] = ops.linear(x[rows], own)
            elif mend := adapter.mends.get(id(matrix)):
                mended = out[rows]
                if mend.factors:
                    down, up = mend.factors
                    mended = mended + ops.linear(ops.linear(x[rows], down), up)
                if mend.gain is not None:
                    mended = mended * mend.gain
                if mend.offset is not None:
                    mended = mended + mend.offset
                out[rows] = mended.to(out.dtype)
        return out

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual, out = self._ops.add_norm(residual, update, norm)
        for adapter, rows in self._grouped(out.device):
            if own := adapter.norms.get(id(norm)):
                out[rows] = self._ops.add_norm(residual[rows], None, own)[1]
        return residual, out

    def _grouped(
        self, device: torch.device
    ) -> list[tuple[AdapterWeights[MatrixT], slice | Tensor]]:
        if self._groups is None:
            self._groups = list(_group(self._owners, device))
        return self._groups


def _group(
    owners: Sequence[AdapterWeights[MatrixT] | None], device: torch.device
) -> Iterator[tuple[AdapterWeights[MatrixT], slice | Tensor]]:
    rows_of: defaultdict[AdapterWeights[MatrixT], list[int]] = defaultdict(list)
    for row, owner in enumerate(owners):
        if owner:
            rows_of[owner].append(row)
    for owner, rows in rows_of.items():
        if rows[-1] - rows[0] + 1 == len(rows):  # neighbours need no gathering
            yield owner, slice(rows[0], rows[-1] + 1)
        else:
            yield owner, torch.tensor(rows, device=device)
