"""Rows of a packed matrix, as tensors. packing.py says what they mean."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run
from shardline_shard.ops.packing import TABLES, Kind, Packing


class Codes(NamedTuple):
    values: Tensor  # int8 [rows, inputs]: a place in the table, or a number's bits
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # likewise
    gains: Tensor | None = None  # [rows, 1]
    groups: Tensor | None = None  # [inputs], if they are not in order

    @classmethod
    def blank(
        cls, rows: int, inputs: int, packing: Packing, device: torch.device | None = None
    ) -> "Codes":
        """Weights of 0, in the dtypes that a device holds."""

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=device)

        count = packing.num_groups(inputs)
        return cls(
            zeros(inputs, torch.int8),
            zeros(count, getattr(torch, packing.scale_dtype)),
            zeros(count, torch.bfloat16) if packing.has_zeros else None,
            zeros(1, torch.float32) if packing.has_gains else None,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        """Change alike all that has rows."""
        zeros, gains = (t if t is None else change(t) for t in (self.zeros, self.gains))
        return Codes(change(self.values), change(self.scales), zeros, gains, self.groups)

    def cut(self, inputs: Run, packing: Packing) -> "Codes":
        """A rank's inputs of whole rows, with just what `packing` says that it holds."""
        count, rows = packing.num_groups(inputs.size), len(self.values)
        if inputs.start == inputs.stop:
            return Codes.blank(rows, inputs.size, packing)
        if self.groups is None:
            first = inputs.start // packing.group
            groups = torch.arange(inputs.start, inputs.stop) // packing.group - first
        else:
            first, groups = 0, self.groups[inputs.stored]
        used = slice(first, first + int(groups.max()) + 1)
        scales, zeros = (
            t if t is None else F.pad(t[:, used], (0, count - t[:, used].shape[1]))
            for t in (self.scales, self.zeros)
        )
        assert scales is not None
        values, last = self.values[:, inputs.stored], int(groups[-1])
        if inputs.padding:  # it may share the last group, so its code must stand for that zero
            nothing = values.new_full(
                (rows, inputs.padding), TABLES.get(packing.kind, (0,)).index(0)
            )
            nothing += 0 if zeros is None else zeros[:, last, None].to(torch.int8)
            values = torch.cat([values, nothing], dim=1)
        listed = F.pad(groups, (0, inputs.padding), value=last).int() if packing.listed else None
        gains = torch.ones(rows, 1) if self.gains is None and packing.has_gains else self.gains
        return Codes(values, scales, zeros, gains, listed)

    def widen(self, kind: Kind, group: int, table: Tensor | None = None) -> Tensor:
        """As float32. `table` is the kind's, for a device. With whole numbers it can be traced."""
        inputs = self.values.shape[-1]
        out: Tensor
        if (table := table_of(kind) if table is None else table) is not None:
            out = table[self.values.int()]
        else:
            out = (self.values.view(torch.float8_e4m3fn) if kind == "e4m3" else self.values).float()
            out = out - 8 if kind == "int4" else out

        def spread(each: Tensor) -> Tensor:
            return (each if self.groups is None else each[..., self.groups]).float()[..., None]

        group = min(group, inputs) if self.groups is None else 1
        out = F.pad(out, (0, -inputs % group)) if inputs % group else out
        out = out.unflatten(-1, (-1, group))
        out = out if self.zeros is None else out - spread(self.zeros)
        out = (out * spread(self.scales)).flatten(-2)[..., :inputs]
        return out if self.gains is None else out * self.gains


def table_of(kind: Kind, device: torch.device | None = None) -> Tensor | None:
    """None if arithmetic gives what a code stands for."""
    return torch.tensor(TABLES[kind], device=device) if kind in TABLES and kind != "int4" else None


def to_nibbles(values: Tensor) -> Tensor:
    """Two codes to a byte, the first in its low half."""
    return torch.bitwise_or(values[..., ::2], values[..., 1::2] << 4).view(torch.uint8)


def from_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def floats(parts: Iterable[Tensor | Codes]) -> Iterable[Tensor]:
    """The parts of a matrix that has no packing."""
    return cast(Iterable[Tensor], parts)


def placed(
    parts: Iterable[Tensor | Codes], shape: tuple[int, int], packing: Packing
) -> Iterator[tuple[slice, Codes]]:
    """The rows of each part, and the part with its 4-bit codes two to a byte."""
    end, width = 0, (shape[1], packing.num_groups(shape[1]))
    for part in cast(Iterable[Codes], parts):
        rows = slice(end, end := end + len(part.values))
        if (part.values.shape[1], part.scales.shape[1]) != width or end > shape[0]:
            raise ValueError(f"{list(part.values.shape)} does not fit at {rows.start} of {shape}.")
        yield rows, part._replace(values=to_nibbles(part.values)) if packing.bits == 4 else part
