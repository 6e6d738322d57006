"""Choose each Triton kernel's tiles, and launch it. Importing this module imports Triton."""

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.gpu import kernels
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.gpu.steps import BLOCK_SIZE, Step
from shardline_shard.ops.interface import INT8_GROUP, Norm
from shardline_shard.ops.plain import Cache, Matrix

SMALLEST_DOT = 16  # along each side
ROWWISE_VALUES = 2048  # for each program of a kernel that has no product
# A tile of queries or of keys. Several at once must fit in a T4's 64 KiB of shared memory.
ATTENTION_TILE_BYTES = 2**13
MOST_PARTS = 16
# By the fewest rows that each is used for. Few rows need narrow tiles to occupy the whole GPU.
INT8_TILES = {1: (16, 32), 17: (64, 32), 129: (64, 128)}


class Kernels:
    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        self._dtype = dtype
        self._processors = gpu.processors
        # Otherwise a product is spelled out in registers, which only the smallest tiles fit in.
        self._has_large_tiles = gpu.has_tensor_cores and dtype != torch.float32

    def suits_int8(self, num_rows: int) -> bool:
        return num_rows > 0 and (self._has_large_tiles or num_rows <= SMALLEST_DOT)

    def compile_int8(self, matrix: Matrix) -> None:
        """For every number of rows."""
        for rows in filter(self.suits_int8, INT8_TILES):
            shape = rows, matrix.weight.shape[1]
            self.int8_linear(matrix.weight.new_zeros(shape, dtype=self._dtype), matrix)

    def int8_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        outputs, inputs = matrix.weight.shape
        out = x.new_empty(len(x), outputs)
        rows, columns = INT8_TILES[max(fewest for fewest in INT8_TILES if fewest <= len(x))]
        kernels.int8_linear[blocks_for(len(x), rows), blocks_for(outputs, columns)](
            *(x.contiguous(), matrix.weight, matrix.scales, matrix.bias, out, len(x)),
            INPUTS=inputs,
            OUTPUTS=outputs,
            GROUP=INT8_GROUP,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        update = None if update is None else update.contiguous()
        out = torch.empty_like(residual, dtype=self._dtype)
        columns = _padded(residual.shape[1])
        rows = max(1, ROWWISE_VALUES // columns)
        kernels.add_norm[(blocks_for(len(out), rows),)](
            *(residual, update, norm.weight, norm.bias, out, len(out)),
            WIDTH=residual.shape[1],
            EPS=norm.eps,
            CENTRED=norm.centred,
            UPDATE_SCALE=norm.update_scale,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8,
        )
        return residual, out

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        """Any norms of the heads have been applied."""
        spec, num_tokens = cache.attention, len(qkv)
        group, dims = spec.heads // spec.kv_heads, _padded(spec.head_dim)
        keys = min(64, max(SMALLEST_DOT, ATTENTION_TILE_BYTES // (dims * self._dtype.itemsize)))
        rows = _padded(group)
        if self._has_large_tiles and not step.is_decoding:
            rows = max(rows, min(64, 2 * keys))
        at = step.addresses(rows // group)

        query = qkv.new_empty(num_tokens, spec.heads, spec.head_dim, dtype=self._dtype)
        num_heads = num_tokens * (spec.heads + 2 * spec.kv_heads)
        heads_each = max(1, ROWWISE_VALUES // dims)
        kernels.rotate_and_store[(blocks_for(num_heads, heads_each),)](
            *(qkv.contiguous(), at.rotations, at.slots, query, cache.keys, cache.values),
            num_tokens,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            ROPE=spec.rope or 0,
            PAIRS=0 if at.rotations is None else at.rotations.shape[3],
            ROWS=heads_each,
            DIMS=dims,
        )

        # A few sequences would leave most of the GPU idle, so their contexts are shared out.
        parts = min(MOST_PARTS, blocks_for(self._processors, len(at.tiles) * spec.kv_heads))
        out = qkv.new_empty(num_tokens, parts, spec.heads, spec.head_dim, dtype=torch.float32)
        log_totals = out.new_empty(num_tokens, parts, spec.heads, 1)
        kernels.attend[len(at.tiles), spec.kv_heads, parts](
            *(query, cache.keys, cache.values, at.tiles, at.blocks, out, log_totals),
            KV_HEADS=spec.kv_heads,
            GROUP=group,
            HEAD_DIM=spec.head_dim,
            SCALE=spec.scale,
            WINDOW=spec.window or 0,
            SOFT_CAP=spec.soft_cap or 0,
            BLOCK_SIZE=BLOCK_SIZE,
            ROWS=rows,
            KEYS=keys,
            DIMS=dims,
            num_stages=2,
        )
        if parts > 1:
            out = (out * log_totals.softmax(dim=1)).sum(dim=1)
        return out.flatten(1).to(self._dtype)


def _padded(size: int) -> int:
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())
