"""The ops, computed by the C kernels. kernels/panel.h explains how numbers are laid out."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.devices.cpu.calls import Caller
from shardline_shard.devices.cpu.library import (
    DTYPE_CODES,
    ActivationStruct,
    CacheStruct,
    Kernel,
    MatrixStruct,
    NormStruct,
    StepStruct,
)
from shardline_shard.devices.cpu.memory import Arena, zeroed_pages
from shardline_shard.devices.ops import HeadShape, Norm
from shardline_shard.engine.limits import blocks_for
from shardline_shard.engine.plan import Chunk
from shardline_shard.model.rope import Rotation
from shardline_shard.model.spec import Activation


@dataclass(frozen=True)
class Matrix:
    struct: MatrixStruct
    rows: Tensor  # a view of the panels as [panel, half, lane, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class Cache:
    struct: CacheStruct
    keys: Tensor
    values: Tensor


Step = tuple[object, ...]  # the memory that the one StepStruct points into


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CpuOps:
    """The kernels take contiguous float32 activations, which is all that these ops ever return."""

    batch_invariant = True

    def __init__(self, library: ctypes.CDLL, name: str, dtype: torch.dtype, threads: int) -> None:
        self.name = name
        self.block_size: int = library.panel_width()
        self._tile_rows: int = library.tile_rows()
        self._caller = Caller(library, threads)
        self._step = StepStruct()  # refilled for each step, so that recorded calls can point to it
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
        return Matrix(struct, rows, bias)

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
        return Cache(struct, keys, values)

    def step(self, plan: Sequence[Chunk], rotation: Rotation | None) -> Step:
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
        step = self._step
        step.spans, step.num_spans = spans.buffer_info()[0], len(spans) // 4
        step.blocks = blocks.buffer_info()[0]
        step.cos, step.sin = map(_address, rotation or (None, None))
        step.scores, step.score_stride = scores.data_ptr(), stride
        return spans, blocks, scores, rotation

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        return self._caller.replay(lambda own_x: function(own_x, step), x, key=function)

    def embed(self, table: Matrix, ids: Sequence[int]) -> Tensor:
        return table.rows[self._locate(ids)].float().contiguous()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert x.shape[1] == matrix.struct.depth
        return self._caller.call(Kernel.LINEAR, matrix.struct, x, matrix.struct.columns)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        width = residual.shape[1]
        struct = NormStruct(
            _address(norm.weight), _address(norm.bias), width, norm.centred, norm.eps
        )
        return residual, self._caller.call(
            Kernel.ADD_NORM, struct, residual, width, _address(update)
        )

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        struct = ActivationStruct(activation.value, x.shape[1] // (2 if gated else 1), gated)
        return self._caller.call(Kernel.ACTIVATE, struct, x, struct.width)

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        struct, extra = cache.struct, ctypes.addressof(self._step)
        return self._caller.call(
            Kernel.ATTENTION, struct, qkv, struct.heads * struct.head_dim, extra
        )
