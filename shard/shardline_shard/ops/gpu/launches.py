"""Choose each Triton kernel's tiles, and launch it. Importing this module imports Triton."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.gpu import kernels
from shardline_shard.ops.gpu.recurrent import RecurrentKernels
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.gpu.steps import BLOCK_SIZE, Step
from shardline_shard.ops.interface import KV, Heads, Norm, Vector
from shardline_shard.ops.plain_matrix import Matrix

SMALLEST_DOT = 16  # along each side
ROWWISE_VALUES = 2048  # for each program of a kernel that has no product
# A tile of queries or of keys. Several at once must fit in a T4's 64 KiB of shared memory.
ATTENTION_TILE_BYTES = 2**13
MOST_PARTS = 16
DEPTH = 64  # inputs that a product takes at a time, unless a group has fewer
# By the fewest rows that each is used for. Few rows need narrow tiles to occupy the whole GPU.
TILES = {1: (16, 32), 17: (64, 32), 129: (64, 128)}
ENTRIES_EACH = 4  # about the most matrices of a stack that one tile should take in turn


class Kernels:
    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        self._dtype = dtype
        self._processors = gpu.processors
        # Otherwise a product is spelled out in registers, which only the smallest tiles fit in.
        self._has_large_tiles = gpu.has_tensor_cores and dtype != torch.float32
        self.recurrent = RecurrentKernels(takes_chunks=self._has_large_tiles)
        self._expected = WeakValueDictionary[object, Matrix]()  # one of each kind
        self._sorted: tuple[Tensor, Tensor] | None = None  # the latest choices, and their order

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
            for fewest in filter(self.suits_codes, TILES):
                self.linear(x, matrix, chosen, TILES[fewest])

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        chosen: Tensor | None = None,
        tile: tuple[int, int] | None = None,
    ) -> Tensor:
        """`Ops.linear` or, with choices, `Ops.grouped_linear`."""
        count, entries = len(x) if chosen is None else chosen.numel(), matrix.stacked or 1
        outputs, inputs = len(matrix.weight) // entries, matrix.inputs
        fills_tiles = self._has_large_tiles and count > SMALLEST_DOT * entries
        rows, columns = tile or TILES[max(n for n in TILES if n <= count) if fills_tiles else 1]
        columns, rows_each, order = min(columns, _padded(outputs)), rows, None
        if chosen is not None:
            # One token's choices have no matrix in common.
            rows_each = min(
                rows, blocks_for(ENTRIES_EACH * count, entries) if len(chosen) > 1 else 1
            )
            order = self._order(chosen) if rows_each > 1 else x.new_empty(1, dtype=torch.int64)
            chosen = chosen.contiguous()
        out, packing = x.new_empty(count, outputs), matrix.packing
        group = packing.group if packing and not packing.listed else DEPTH
        kernels.linear[blocks_for(count, rows_each), blocks_for(outputs, columns)](
            *(x.contiguous(), matrix.weight, matrix.scales, matrix.zeros, matrix.gains),
            *(matrix.groups, matrix.table, matrix.bias, chosen, order, out),
            *(count, rows_each, count // len(x)),
            INPUTS=inputs,
            OUTPUTS=outputs,
            BITS=packing.bits if packing else 0,
            IS_E4M3=bool(packing and packing.kind == "e4m3"),
            GROUP=group,
            NUM_GROUPS=packing.num_groups(inputs) if packing else 0,
            DEPTH=min(DEPTH, group, _padded(inputs)),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8 if columns > 64 else 4,
        )
        return out

    def _order(self, chosen: Tensor) -> Tensor:
        """The same choices serve both products of a layer's experts, or all of a step's LoRA."""
        if self._sorted is None or self._sorted[0] is not chosen:
            self._sorted = chosen, chosen.flatten().argsort()
        return self._sorted[1]

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        update = None if update is None else update.contiguous()
        out = torch.empty_like(residual, dtype=self._dtype)
        width = len(norm.weight)
        count, columns = out.numel() // width, _padded(width)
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

    def attention(self, qkv: Tensor, heads: Heads, kv: KV, step: Step, sinks: Vector) -> Tensor:
        """Any norms of the heads have been applied."""
        cache, num_tokens = kv.cache, len(qkv)
        group, dims = heads.heads // heads.kv_heads, _padded(heads.value_dim)
        if heads.latent:  # one tile cannot hold all the heads that read it
            group = max(n for n in range(1, SMALLEST_DOT + 1) if heads.heads % n == 0)
        num_groups = heads.heads // group
        keys = min(64, max(SMALLEST_DOT, ATTENTION_TILE_BYTES // (dims * self._dtype.itemsize)))
        rows = _padded(group)
        if self._has_large_tiles and not step.is_decoding:
            rows = max(rows, min(64, 2 * keys))
        tiles, table = step.tiles(rows // group), step.block_table(kv.table, heads.window)
        rotations = None if heads.rope is None else step.sent_rotations

        query = qkv.new_empty(num_tokens, heads.heads, heads.head_dim, dtype=self._dtype)
        num_heads = num_tokens * sum(heads.counts)
        heads_each = max(1, ROWWISE_VALUES // _padded(heads.head_dim))
        stride = 0 if rotations is None else rotations.shape[3]
        kernels.rotate_and_store[(blocks_for(num_heads, heads_each),)](
            *(qkv.contiguous(), rotations, step.tiles(), table, query, cache.keys, cache.values),
            num_tokens,
            HEADS=heads.heads,
            KV_HEADS=heads.kv_heads,
            HEAD_DIM=heads.head_dim,
            ALL_HEADS=sum(heads.counts),
            LATENT=heads.latent,
            ROPE=heads.rope or 0,
            STRIDE=stride,
            PAIRS=min(stride, heads.pairs or stride),
            ADJACENT=heads.adjacent,
            GROWTH=heads.growth,
            GROWTH_PERIOD=heads.growth_period,
            BLOCK_SIZE=BLOCK_SIZE,
            ROWS=heads_each,
            DIMS=_padded(heads.head_dim),
        )

        # A few sequences would leave most of the GPU idle, so their contexts are shared out.
        parts = min(MOST_PARTS, blocks_for(self._processors, len(tiles) * num_groups))
        out = qkv.new_empty(num_tokens, parts, heads.heads, heads.value_dim, dtype=torch.float32)
        log_totals = out.new_empty(num_tokens, parts, heads.heads, 1)
        kernels.attend[len(tiles), num_groups, parts](
            *(query, cache.keys, cache.values, tiles, table, out, log_totals),
            KV_HEADS=num_groups,
            GROUP=group,
            HEAD_DIM=heads.head_dim,
            VALUE_DIM=heads.value_dim,
            TURNED=_padded(heads.head_dim - heads.latent) if heads.latent else 0,
            SCALE=heads.scale,
            WINDOW=heads.window or 0,
            SOFT_CAP=heads.soft_cap or 0,
            BLOCK_SIZE=BLOCK_SIZE,
            ROWS=rows,
            KEYS=keys,
            DIMS=dims,
            num_stages=2,
        )
        if sinks is not None:  # as one more part, which has no value
            log_totals = torch.cat([log_totals, sinks[:, None].expand(num_tokens, 1, -1, 1)], 1)
        if log_totals.shape[1] > 1:
            out = (out * log_totals.softmax(dim=1)[:, :parts]).sum(dim=1)
        return out.flatten(1).to(self._dtype)


def _padded(size: int) -> int:
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())
