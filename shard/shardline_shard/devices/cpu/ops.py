"""The ops, computed by the C kernels. kernels/panel.h explains how numbers are laid out."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.devices.cpu.library import (
    DTYPE_CODES,
    CacheStruct,
    MatrixStruct,
    StepStruct,
)
from shardline_shard.devices.cpu.memory import Arena, zeroed_pages
from shardline_shard.devices.ops import HeadShape, Norm
from shardline_shard.engine.limits import blocks_for
from shardline_shard.engine.plan import Chunk
from shardline_shard.model.rope import Rotation
from shardline_shard.model.spec import Activation


class Operand:
    """A C structure, kept together with the memory that it points into."""

    def __init__(self, struct: ctypes.Structure, *memory: object) -> None:
        self.address = ctypes.addressof(struct)
        self._alive = (struct, memory)


@dataclass(frozen=True)
class Matrix:
    operand: Operand
    rows: Tensor  # a view of the panels as [panel, half, lane, inputs]
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Cache:
    operand: Operand
    query_width: int


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class CpuOps:
    """The kernels take contiguous float32 activations, which is all that these ops ever return."""

    batch_invariant = True

    def __init__(self, library: ctypes.CDLL, name: str, dtype: torch.dtype, threads: int) -> None:
        self.name = name
        self.block_size: int = library.panel_width()
        self._tile_rows: int = library.tile_rows()
        self._kernels = library
        self._dtype = dtype
        self._threads = threads
        self._arena = Arena()

    def matrix(
        self, parts: Iterable[Tensor], shape: tuple[int, int], bias: Tensor | None
    ) -> Matrix:
        (outputs, inputs), width = shape, self.block_size
        num_panels, lanes = blocks_for(outputs, width), width // 2
        if self._dtype == torch.bfloat16:
            panels = self._arena.zeros((num_panels, inputs, lanes, 2), self._dtype)
            rows = panels.permute(0, 3, 2, 1)
        else:
            panels = self._arena.zeros((num_panels, inputs, 2, lanes), self._dtype)
            rows = panels.permute(0, 2, 3, 1)

        start = 0
        for part in parts:
            self._fill(rows, start, part)
            start += len(part)

        if bias is not None:
            bias = F.pad(bias, (0, num_panels * width - outputs))
        code = DTYPE_CODES[self._dtype]
        struct = MatrixStruct(panels.data_ptr(), _address(bias), code, inputs, outputs)
        return Matrix(Operand(struct, panels, bias), rows, outputs, inputs)

    def _fill(self, rows: Tensor, start: int, part: Tensor) -> None:
        """Copy whole panels in one go, and the ragged ends row by row."""
        width = self.block_size
        head = min(-start % width, len(part))
        first, count = (start + head) // width, (len(part) - head) // width
        tail = head + count * width
        rows[first : first + count] = part[head:tail].reshape(count, *rows.shape[1:])
        if ragged := [*range(head), *range(tail, len(part))]:
            rows[self._locate([start + row for row in ragged])] = part[ragged].to(self._dtype)

    def _locate(self, ids: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        width, lanes = self.block_size, self.block_size // 2
        panel, half, lane = torch.tensor([(i // width, i // lanes % 2, i % lanes) for i in ids]).T
        return panel, half, lane

    def _head_bytes(self, shape: HeadShape) -> tuple[int, int]:
        """The bytes of one head's keys in one block, and of its values."""
        width = self.block_size
        row = width * self._dtype.itemsize
        return shape.head_dim * row, blocks_for(shape.head_dim, width) * width * row

    def block_bytes(self, shape: HeadShape) -> int:
        return shape.kv_heads * sum(self._head_bytes(shape))

    def cache(self, shape: HeadShape, num_blocks: int, scale: float) -> Cache:
        sizes = (shape.kv_heads * num_blocks * size for size in self._head_bytes(shape))
        keys, values = (zeroed_pages(size, huge=False) for size in sizes)
        struct = CacheStruct(
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            dtype=DTYPE_CODES[self._dtype],
            num_blocks=num_blocks,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            scale=scale,
        )
        return Cache(Operand(struct, keys, values), shape.heads * shape.head_dim)

    def step(self, plan: Sequence[Chunk], rotation: Rotation | None) -> Operand:
        spans, blocks, row = array("i"), array("i"), 0
        for chunk in plan:
            # This many tokens fill whole tiles, however many query heads share a KV head.
            for position in range(chunk.start, chunk.end, self._tile_rows):
                count = min(self._tile_rows, chunk.end - position)
                spans.extend((row, count, position, len(blocks)))
                row += count
            blocks.extend(chunk.blocks)

        # An odd number of panels, so that the rows of scores do not compete for one cache set.
        stride = (blocks_for(max(c.end for c in plan), self.block_size) | 1) * self.block_size
        scores = torch.empty(self._threads, self._tile_rows, stride)
        cos, sin = rotation or (None, None)
        struct = StepStruct(
            spans=spans.buffer_info()[0],
            blocks=blocks.buffer_info()[0],
            cos=_address(cos),
            sin=_address(sin),
            scores=scores.data_ptr(),
            num_spans=len(spans) // 4,
            score_stride=stride,
            threads=self._threads,
        )
        return Operand(struct, spans, blocks, scores, rotation)

    def embed(self, table: Matrix, ids: Sequence[int]) -> Tensor:
        return table.rows[self._locate(ids)].float().contiguous()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, inputs = x.shape
        assert inputs == matrix.inputs
        out = torch.empty(rows, matrix.outputs)
        self._kernels.linear(
            matrix.operand.address, x.data_ptr(), out.data_ptr(), rows, self._threads
        )
        return out

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(residual)
        self._kernels.add_norm(
            residual.data_ptr(),
            _address(update),
            norm.weight.data_ptr(),
            _address(norm.bias),
            out.data_ptr(),
            *residual.shape,
            norm.centred,
            norm.eps,
            self._threads,
        )
        return residual, out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, width = x.shape[0], x.shape[1] // (2 if gated else 1)
        out = torch.empty(rows, width)
        self._kernels.activate(
            x.data_ptr(), out.data_ptr(), rows, width, activation.value, gated, self._threads
        )
        return out

    def attention(self, qkv: Tensor, cache: Cache, step: Operand) -> Tensor:
        out = torch.empty(qkv.shape[0], cache.query_width)
        self._kernels.attention(cache.operand.address, step.address, qkv.data_ptr(), out.data_ptr())
        return out
