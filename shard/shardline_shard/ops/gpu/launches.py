"""Choose each Triton kernel's tiles, and launch it. Importing this module imports Triton."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.gpu import kernels, sampler_kernels, vendor
from shardline_shard.ops.gpu.attention import AttentionKernels
from shardline_shard.ops.gpu.kernels import ROWWISE_VALUES, SMALLEST_DOT, padded
from shardline_shard.ops.gpu.recurrent import RecurrentKernels
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.plain_matrix import Matrix

# A product's rows, columns and depth, by the fewest rows of one matrix that each is used for. Few
# rows are bound by memory: narrow tiles occupy the whole GPU, and deep ones keep it reading.
TILES = {1: (16, 16, 256), 17: (64, 32, 128), 129: (64, 128, 64), 513: (128, 128, 64)}
SHALLOW_TILE = 16, 32, 64  # without tensor cores
ENTRIES_EACH = 4  # about the most matrices of a stack that one tile should take in turn
SAMPLED_AT_ONCE = 2048  # of a row's logits


class Kernels:
    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        self._dtype = dtype
        # Otherwise a product is spelled out in registers, which only the smallest tiles fit in.
        self._has_large_tiles = gpu.has_tensor_cores and dtype != torch.float32
        self._tiles = TILES if self._has_large_tiles else {1: SHALLOW_TILE}
        may_group = gpu.has_grouped_products and dtype == torch.bfloat16
        self.has_grouped = may_group and vendor.has_sound_products(dtype, gpu.device)
        self.attention = AttentionKernels(dtype, gpu, self._has_large_tiles)
        self.recurrent = RecurrentKernels(takes_chunks=self._has_large_tiles)
        self._expected = WeakValueDictionary[object, Matrix]()  # one of each kind
        self._sorted: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # of the latest choices

    def suits_codes(self, num_rows: int) -> bool:
        return num_rows > 0 and (self._has_large_tiles or num_rows <= SMALLEST_DOT)

    def expect(self, matrix: Matrix) -> None:
        if matrix.stacked or matrix.packing:
            kind = matrix.weight.shape, matrix.packing, matrix.stacked, matrix.bias is None
            self._expected[kind] = matrix

    def compile_products(self) -> None:
        """No few steps would give each expected matrix, or each adapter's, each size of tile."""
        for matrix in self._expected.values():
            x = matrix.weight.new_zeros(1, matrix.inputs, dtype=self._dtype)
            chosen = x.new_zeros(1, 1, dtype=torch.int32) if matrix.stacked else None
            for tile in self._tiles.values():
                self.linear(x, matrix, chosen, tile)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        chosen: Tensor | None = None,
        tile: tuple[int, int, int] | None = None,
    ) -> Tensor:
        """`Ops.linear` or, with choices, `Ops.grouped_linear`."""
        count, entries = len(x) if chosen is None else chosen.numel(), matrix.stacked or 1
        outputs, inputs = len(matrix.weight) // entries, matrix.inputs
        each = blocks_for(count, entries)
        if chosen is not None and each > SMALLEST_DOT and self._suits_torch(matrix):
            return self._grouped_by_torch(x, matrix, chosen)
        rows, columns, depth = tile or self._tiles[max(n for n in self._tiles if n <= each)]
        columns, rows_each, order = min(columns, padded(outputs)), rows, None
        if chosen is not None:
            # One token's choices have no matrix in common.
            rows_each = min(
                rows, blocks_for(ENTRIES_EACH * count, entries) if len(chosen) > 1 else 1
            )
            order = self._sort(chosen)[1] if rows_each > 1 else x.new_empty(1, dtype=torch.int64)
            chosen = chosen.contiguous()
        if matrix.table is not None or matrix.groups is not None:
            depth //= 2  # each weight's look-up takes registers and shared memory
        out, packing = x.new_empty(count, outputs), matrix.packing
        kernels.linear[blocks_for(count, rows_each), blocks_for(outputs, columns)](
            *(x.contiguous(), matrix.weight, matrix.scales, matrix.zeros, matrix.gains),
            *(matrix.groups, matrix.table, matrix.bias, chosen, order, out),
            *(count, rows_each, count // len(x)),
            INPUTS=inputs,
            OUTPUTS=outputs,
            BITS=packing.bits if packing else 0,
            MANTISSA=3 * bool(packing and packing.kind == "e4m3"),
            GROUP=packing.group if packing else 0,
            NUM_GROUPS=packing.num_groups(inputs) if packing else 0,
            DEPTH=min(depth, padded(inputs)),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8 if columns > 64 else 4,
        )
        return out

    def _suits_torch(self, stack: Matrix) -> bool:
        sizes = stack.inputs, len(stack.weight) // stack.stacked
        is_plain = not stack.packing and stack.bias is None and stack.stacked < 1024
        return self.has_grouped and is_plain and all(n >= 64 and n % 8 == 0 for n in sizes)

    def _grouped_by_torch(self, x: Tensor, stack: Matrix, chosen: Tensor) -> Tensor:
        entries, order = self._sort(chosen)
        matrices = stack.weight.unflatten(0, (stack.stacked, -1))
        out = vendor.grouped_product(x[order // (len(order) // len(x))], matrices, entries)
        return torch.empty_like(out).index_copy_(0, order, out)

    def _sort(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The same choices serve both products of a layer's experts, or all of a step's LoRA."""
        if self._sorted is None or self._sorted[0] is not chosen:
            self._sorted = chosen, chosen.flatten().sort()
        return self._sorted[1]

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        update = None if update is None else update.contiguous()
        out = torch.empty_like(residual, dtype=self._dtype)
        width = len(norm.weight)
        count, columns = out.numel() // width, padded(width)
        rows = max(1, ROWWISE_VALUES // columns)
        kernels.add_norm[(blocks_for(count, rows),)](
            *(residual, update, norm.weight, norm.bias, out, count),
            WIDTH=width,
            EPS=norm.eps,
            CENTRED=norm.centred,
            UPDATE_SCALE=norm.update_scale,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
        )
        return residual, out

    def choose(
        self, logits: Tensor, scores: Tensor, masks: Tensor | None, settings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The sampler's `Kernel`."""
        (count, size), stride = logits.shape, -1
        left, out = settings.new_empty(count, size), settings.new_empty(count, 3)
        if masks is None:
            masks = logits.new_empty(1, dtype=torch.uint8)
        else:
            stride = masks.shape[1] * (masks.shape[0] > 1)
        block = min(SAMPLED_AT_ONCE, padded(size))
        sampler_kernels.choose[(count,)](
            *(logits.contiguous(), scores.contiguous(), masks, settings, left, out, stride),
            SIZE=size,
            BLOCK=block,
            num_warps=max(1, block // 256),
        )
        return out, left
