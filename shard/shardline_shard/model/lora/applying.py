"""The ops that read weights, for a step whose rows belong to different adapters.

The base model computes every row. Each row's slot then picks its factors from a stack, as a token
picks its expert, so a product costs two more calls however many adapters the step mixes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardline_shard.ops.interface import Matrix, Norm, Ops


@dataclass(frozen=True)
class Slots:
    """All adapters' corrections to one weight. A slot has an entry for each of its experts."""

    names: Sequence[str]  # of the adapter in each slot
    entries: int
    factors: tuple[Matrix, Matrix] | None  # stacks: down, and then up
    gains: Tensor | None  # [entries of all slots and then one for no adapter, outputs]
    offsets: Tensor | None


@dataclass(frozen=True)
class Lora:
    """Each is keyed by the `id` of the base's weight. A tied one is both a table and a matrix."""

    slots: dict[int, Slots] = field(default_factory=dict)
    copies: dict[int, dict[str, Matrix | Norm]] = field(default_factory=dict)  # by adapter
    tables: dict[int, dict[str, Matrix]] = field(default_factory=dict)


class LoraOps:
    def __init__(self, ops: Ops, lora: Lora, adapters: Sequence[str]) -> None:
        """`adapters` has each row's, or "" for the base model."""
        self._ops = ops
        self._lora = lora
        self._adapters = adapters
        self._indices: dict[Sequence[str], Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self._ops.embed(table, ids)
        for own, rows in self._rows_with(self._lora.tables.get(id(table)), out):
            out[rows] = self._ops.embed(own, ids)[rows]
        return out

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual, out = self._ops.add_norm(residual, update, norm)
        for own, rows in self._rows_with(self._lora.copies.get(id(norm)), out):
            out[rows] = self._ops.add_norm(residual[rows], None, own)[1]
        return residual, out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._corrected(x, self._ops.linear(x, matrix), matrix, None)
        for own, rows in self._rows_with(self._lora.copies.get(id(matrix)), out):
            out[rows] = self._ops.linear(x[rows], own)
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = self._ops.linear_by_head(x, stack)
        for own, rows in self._rows_with(self._lora.copies.get(id(stack)), out):
            out[rows] = self._ops.linear_by_head(x[rows], own)
        return out

    def grouped_linear(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        out = self._corrected(x, self._ops.grouped_linear(x, stack, chosen), stack, chosen)
        for own, rows in self._rows_with(self._lora.copies.get(id(stack)), out):
            by_token = *chosen.shape, -1
            theirs = self._ops.grouped_linear(x, own, chosen)
            out.view(by_token)[rows] = theirs.view(by_token)[rows]
        return out

    def _corrected(self, x: Tensor, out: Tensor, weight: Matrix, experts: Tensor | None) -> Tensor:
        ops, slots = self._ops, self._lora.slots.get(id(weight))
        if slots is None:
            return out
        chosen, dtype = self._slot_of_each(slots.names, out.device), out.dtype
        if experts is not None:
            chosen = (chosen * slots.entries + experts).clamp(min=-1)
        if slots.factors:
            down, up = slots.factors
            out = ops.add(out, ops.grouped_linear(ops.grouped_linear(x, down, chosen), up, chosen))
        if slots.gains is not None:
            out = out * slots.gains[chosen.flatten()]
        if slots.offsets is not None:
            out = out + slots.offsets[chosen.flatten()]
        return out.to(dtype)

    def _slot_of_each(self, names: Sequence[str], device: torch.device) -> Tensor:
        """[rows, 1], with -1 for a row whose adapter is none of these."""
        if names not in self._indices:
            slot_of = {name: slot for slot, name in enumerate(names)}
            slots = [[slot_of.get(adapter, -1)] for adapter in self._adapters]
            self._indices[names] = torch.tensor(slots, dtype=torch.int32, device=device)
        return self._indices[names]

    def _rows_with(
        self, copies: Mapping[str, Any] | None, like: Tensor
    ) -> Iterator[tuple[Any, Tensor]]:
        for name, own in (copies or {}).items():
            if rows := [row for row, adapter in enumerate(self._adapters) if adapter == name]:
                yield own, torch.tensor(rows, device=like.device)
