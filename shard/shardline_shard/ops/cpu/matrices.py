"""Store a matrix in panels, as kernels/panel.h and kernels/matrix.h lay them out."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops import int8
from shardline_shard.ops.cpu.library import DTYPE_CODES, PACKED, MatrixStruct, address
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.interface import num_groups

UNIT_ROWS = 4  # as in kernels/matrix.h


@dataclass(frozen=True)
class Matrix:
    struct: MatrixStruct
    memory: tuple[Tensor | None, ...]  # what the struct points into


class Panels:
    def __init__(
        self, arena: Arena, shape: tuple[int, int], dtype: torch.dtype, width: int
    ) -> None:
        count, inputs, lanes = blocks_for(shape[0], width), shape[1], width // 2
        self._width, self._inputs = width, inputs
        # `_rows` views the memory as [panel, half, lane, inputs].
        if dtype == torch.int8:
            self.memory = arena.zeros((count, inputs // 2, 2, lanes, 2), dtype)
            self._rows = self.memory.permute(0, 2, 3, 1, 4)
        else:
            self.memory = arena.zeros((count, inputs, 2, lanes), dtype)
            self._rows = self.memory.permute(0, 2, 3, 1)

    def write(self, start: int, rows: Tensor) -> None:
        """Copy whole panels in one go, and the ragged ends row by row."""
        width, lanes = self._width, self._width // 2
        if padding := self._inputs - rows.shape[1]:
            rows = F.pad(rows, (0, padding))
        rows = rows.unflatten(1, self._rows.shape[3:])
        head = min(-start % width, len(rows))
        first, count = (start + head) // width, (len(rows) - head) // width
        tail = head + count * width
        self._rows[first : first + count] = rows[head:tail].unflatten(0, (count, 2, lanes))
        if ragged := [*range(head), *range(tail, len(rows))]:
            ids = start + torch.tensor(ragged)
            places = ids // width, ids // lanes % 2, ids % lanes
            self._rows[places] = rows[ragged].to(self.memory.dtype)


class Store:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library = library
        self._threads = threads
        self._arena = Arena()

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Matrix:
        (outputs, inputs), width = shape, self._library.panel_width()
        assert 0 not in shape
        bias = None if bias is None else F.pad(bias, (0, -outputs % width))
        if dtype == torch.bfloat16:
            return self._packed(parts, shape, bias)

        unit = UNIT_ROWS * (2 if dtype == torch.int8 else 1)
        values, scales = Panels(self._arena, (outputs, inputs + -inputs % unit), dtype, width), None
        if dtype == torch.int8:
            scales = Panels(self._arena, (outputs, num_groups(inputs)), torch.float32, width)
        start = 0
        for part in parts:
            if scales:
                part, own_scales = int8.quantise(part)
                scales.write(start, own_scales)
            values.write(start, part)
            start += len(part)
        memory = values.memory, scales.memory if scales else None, bias
        struct = MatrixStruct(*map(address, memory), 0, 0, 0, DTYPE_CODES[dtype], inputs, outputs)
        return Matrix(struct, memory)

    def _packed(
        self, parts: Iterable[Tensor], shape: tuple[int, int], bias: Tensor | None
    ) -> Matrix:
        """As in kernels/packing.h."""
        (outputs, inputs), width = shape, self._library.panel_width()
        columns = outputs + -outputs % width
        column_bytes = (inputs + -inputs % (2 * UNIT_ROWS)) * 3 // 2
        values = self._arena.zeros((columns, column_bytes), torch.uint8)
        scales = self._arena.zeros((columns, num_groups(inputs)), torch.bfloat16)
        struct = MatrixStruct(
            *map(address, (values, scales, bias)), 0, 0, 0, PACKED, inputs, outputs
        )
        kept, kept_inputs, counts, first = [], [], [torch.zeros(1, dtype=torch.long)], 0
        for panels in _whole_panels(parts, width):
            assert panels.shape[2] == inputs
            assert (first + len(panels)) * width <= columns
            is_left_out = torch.zeros(len(panels), inputs, dtype=torch.bool)
            addresses = ctypes.byref(struct), address(panels), address(is_left_out)
            self._library.pack_panels(*addresses, first, len(panels), self._threads)
            panel, own_inputs = is_left_out.nonzero(as_tuple=True)
            kept.append(panels[panel, :, own_inputs])
            kept_inputs.append(own_inputs.int())
            counts.append(panel.bincount(minlength=len(panels)))
            first += len(panels)
        assert first * width == columns
        # In a row of a bfloat16 panel, the columns of its two halves alternate.
        rows = torch.cat(kept).unflatten(1, (2, width // 2)).transpose(1, 2).contiguous()
        apart = rows, torch.cat(kept_inputs), torch.cat(counts).cumsum(0)
        struct.kept, struct.kept_inputs, struct.kept_starts = map(address, apart)
        return Matrix(struct, (values, scales, bias, *apart))


def _whole_panels(parts: Iterable[Tensor], width: int) -> Iterator[Tensor]:
    """The rows as bfloat16 [panels, width, inputs], with zeros after the last."""
    waiting = torch.empty(0, dtype=torch.bfloat16)
    for part in parts:
        rows = part.bfloat16().contiguous()
        if len(waiting):
            missing = width - len(waiting)
            waiting, rows = torch.cat([waiting, rows[:missing]]), rows[missing:]
            if len(waiting) < width:
                continue
            yield waiting[None]
        count = len(rows) // width
        yield rows[: count * width].unflatten(0, (count, width))
        waiting = rows[count * width :].clone()
    if len(waiting):
        yield F.pad(waiting, (0, 0, 0, width - len(waiting)))[None]
