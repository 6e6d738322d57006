"""The ops that read weights, for a step whose rows belong to different adapters.

The base model computes every row. Each row's slot then picks its factors from a stack, as a token
picks its expert, so a product costs two more calls however many adapters the step mixes.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shardline_shard.model.lora.slots import Lora
from shardline_shard.ops.interface import Matrix, Norm, Ops


class LoraOps:
    def __init__(self, ops: Ops, lora: Lora, slots: Tensor) -> None:
        """`slots` is [rows, 1], with -1 for the base model."""
        self._ops = ops
        self._lora = lora
        self._slots = slots
        self._stacks = {id(stack.base): stack for stack in lora.stacks.values()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self._ops.embed(table, ids)
        for own, rows in self._rows_with(table, is_table=True):
            out[rows] = self._ops.embed(own, ids)[rows]
        return out

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual, out = self._ops.add_norm(residual, update, norm)
        for own, rows in self._rows_with(norm):
            out[rows] = self._ops.add_norm(residual[rows], None, own)[1]
        return residual, out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._corrected(x, self._ops.linear(x, matrix), matrix, None)
        for own, rows in self._rows_with(matrix):
            out[rows] = self._ops.linear(x[rows], own)
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = self._ops.linear_by_head(x, stack)
        for own, rows in self._rows_with(stack):
            out[rows] = self._ops.linear_by_head(x[rows], own)
        return out

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        out = self._corrected(x, self._ops.grouped_linear(x, stack, chosen), stack, chosen)
        for own, rows in self._rows_with(stack):
            by_token = *chosen.shape, -1
            theirs = self._ops.grouped_linear(x, own, chosen)
            out.view(by_token)[rows] = theirs.view(by_token)[rows]
        return out

    def _corrected(self, x: Tensor, out: Tensor, weight: Matrix, experts: Tensor | None) -> Tensor:
        ops, chosen, dtype = self._ops, self._slots, out.dtype
        if (stack := self._stacks.get(id(weight))) is None:
            return out
        if experts is not None:
            chosen = (chosen * stack.shape[1] + experts).clamp(min=-1)
        if stack.factors:
            out = ops.add_low_rank(out, x, *stack.factors, chosen)
        if stack.gains is not None:
            out = (out * (1 + ops.rows(stack.gains, chosen.flatten() + 1))).to(dtype)
        if stack.offsets is not None:
            out = (out + ops.rows(stack.offsets, chosen.flatten() + 1)).to(dtype)
        return out

    def _rows_with(self, weight: object, is_table: bool = False) -> Iterator[tuple[Any, Tensor]]:
        """Each adapter's own copy of the weight, and the rows that it is for."""
        for slot, adapter in self._lora.with_copies:
            own = (adapter.tables if is_table else adapter.copies).get(id(weight))
            if own is not None and len(rows := (self._slots[:, 0] == slot).nonzero()[:, 0]):
                yield own, rows
