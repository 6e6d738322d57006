"""A matrix as torch's tensors, row by row. The GPU's kernels and the static graphs read it too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.ops.codes import Codes, from_nibbles, placed, table_of
from shardline_shard.ops.interface import Parts
from shardline_shard.ops.packing import Packing

BY_OUTPUT = ("weight", "bias", "scales", "zeros", "gains")


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs], or [outputs, inputs / 2] for 4-bit codes
    bias: Tensor | None = None
    stacked: int = 0  # its outputs are those of so many matrices in turn
    packing: Packing | None = None
    scales: Tensor | None = None  # this and the next three are as in `Codes`
    zeros: Tensor | None = None
    gains: Tensor | None = None
    groups: Tensor | None = None  # with a row for each matrix of the stack
    table: Tensor | None = None

    @classmethod
    def of_codes(
        cls,
        parts: Parts,
        shape: tuple[int, int],
        bias: Tensor | None,
        stacked: int,
        packing: Packing,
        device: torch.device | None,
    ) -> "Matrix":
        (outputs, inputs), entries = shape, stacked or 1
        like = Codes.blank(0, inputs, packing, device)
        if packing.bits == 4:
            like = like._replace(values=like.values[:, ::2].to(torch.uint8))
        held = like.map(lambda each: each.new_empty(outputs, each.shape[1]))
        groups = (
            held.scales.new_zeros(entries, inputs, dtype=torch.int32) if packing.listed else None
        )
        for rows, part in placed(parts, shape, packing):
            for whole, own in zip(held[:4], part, strict=False):
                if whole is not None and own is not None:
                    whole[rows] = own
            if groups is not None and part.groups is not None:
                groups[rows.start * entries // outputs] = part.groups
        table = table_of(packing.kind, device)
        return cls(held.values, bias, stacked, packing, *held[1:4], groups, table)

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] * (8 // self.packing.bits if self.packing else 1)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """Change alike all that it has for each output."""
        own = ((name, getattr(self, name)) for name in BY_OUTPUT)
        changed: dict[str, Any] = {name: change(each) for name, each in own if each is not None}
        return replace(self, **changed)

    def entry(self, index: int) -> "Matrix":
        own = self.map(lambda each: each.unflatten(0, (self.stacked, -1))[index])
        return replace(own, stacked=0, groups=None if self.groups is None else self.groups[index:])

    def rows(self, which: slice | Tensor) -> Tensor:
        return replace(self, bias=None).map(lambda each: each[which]).widen()

    def widen(self) -> Tensor:
        if not (packing := self.packing) or self.scales is None:
            return self.weight.float()
        values = from_nibbles(self.weight) if packing.bits == 4 else self.weight
        groups = None if self.groups is None else self.groups[0]
        codes = Codes(values, self.scales, self.zeros, self.gains, groups)
        return codes.widen(packing.kind, packing.group, self.table)


def tensors_of(weight: Matrix | Tensor) -> list[Tensor]:
    """Those that depend on a checkpoint's values."""
    if isinstance(weight, Tensor):
        return [weight]
    return [own for name in (*BY_OUTPUT, "groups") if (own := getattr(weight, name)) is not None]
