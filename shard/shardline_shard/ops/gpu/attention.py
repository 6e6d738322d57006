"""Choose the tiles of the kernels in attention_kernels.py, and launch them or torch's own."""

import numpy as np
import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.gpu import attention_kernels as kernels
from shardline_shard.ops.gpu import steps, vendor
from shardline_shard.ops.gpu.kernels import ROWWISE_VALUES, SMALLEST_DOT, padded
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.gpu.steps import BLOCK_SIZE, Step
from shardline_shard.ops.interface import KV, Heads, Vector

# A tile of keys. Several at once must fit in shared memory: a T4's 64 KiB, or 99 KiB since Ampere.
SMALL_TILE_BYTES, LARGE_TILE_BYTES = 2**13, 2**14
DECODING_WAVES = 4  # programs that one processor runs at once, to keep its reads in flight
FUSED_TOKENS = 256  # of a span, from which torch's FlashAttention repays gathering the context
FUSED_VALUES = 2**25  # the most keys that are gathered for it
MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


class AttentionKernels:
    def __init__(self, dtype: torch.dtype, gpu: Gpu, has_large_tiles: bool) -> None:
        self._dtype, self._processors = dtype, gpu.processors
        self._has_large_tiles = has_large_tiles
        may_fuse = has_large_tiles and gpu.has_flash_attention
        self.has_fused = may_fuse and vendor.has_sound_attention(dtype, gpu.device)

    def attention(self, qkv: Tensor, heads: Heads, kv: KV, step: Step, sinks: Vector) -> Tensor:
        """Any norms of the heads have been applied."""
        query, counts = self._rotate_and_store(qkv, heads, kv, step), step.spans.counts
        out = query.new_empty(len(qkv), heads.heads, heads.value_dim)
        if step.is_decoding or counts.min() == 1:
            self._attend(query, out, heads, kv, step, sinks, None)
        if not step.is_decoding:
            is_plain = sinks is None and not (heads.window or heads.soft_cap or heads.latent)
            suits = self.has_fused and is_plain and heads.head_dim in range(8, 257, 8)
            is_fused = step.spans.ends * heads.kv_heads * heads.head_dim <= FUSED_VALUES * suits
            is_fused &= counts >= FUSED_TOKENS
            for number in np.flatnonzero(is_fused).tolist():
                self._fuse(query, out, heads, kv, step, number)
            if others := np.flatnonzero(~is_fused & (counts > 1)).tolist():
                self._attend(query, out, heads, kv, step, sinks, tuple(others))
        return out.flatten(1)

    def _rotate_and_store(self, qkv: Tensor, heads: Heads, kv: KV, step: Step) -> Tensor:
        rotations = None if heads.rope is None else step.sent_rotations
        query = qkv.new_empty(len(qkv), heads.heads, heads.head_dim, dtype=self._dtype)
        heads_each = max(1, ROWWISE_VALUES // padded(heads.head_dim))
        stride = 0 if rotations is None else rotations.shape[3]
        kernels.rotate_and_store[(blocks_for(len(qkv) * sum(heads.counts), heads_each),)](
            *(
                qkv.contiguous(),
                rotations,
                step.sent(steps.places)[1],
                step.tables.blocks[kv.table],
            ),
            *(query, *_as_bits(kv), len(qkv)),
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
            MANTISSA=MANTISSAS.get(kv.cache.keys.dtype, 0),
            BLOCK_SIZE=BLOCK_SIZE,
            ROWS=heads_each,
            DIMS=padded(heads.head_dim),
        )
        return query

    def _attend(
        self,
        query: Tensor,
        out: Tensor,
        heads: Heads,
        kv: KV,
        step: Step,
        sinks: Vector,
        among: tuple[int, ...] | None,
    ) -> None:
        """`among` is as in `steps.work`."""
        group, dims = heads.heads // heads.kv_heads, padded(heads.value_dim)
        if heads.latent:  # one tile cannot hold all the heads that read it
            group = max(n for n in range(1, SMALLEST_DOT + 1) if heads.heads % n == 0)
        num_groups, rows = heads.heads // group, padded(group)
        tile_bytes = LARGE_TILE_BYTES if self._has_large_tiles else SMALL_TILE_BYTES
        keys = min(64, max(SMALLEST_DOT, tile_bytes // (dims * self._dtype.itemsize)))
        mantissa = MANTISSAS.get(kv.cache.keys.dtype, 0)  # widening 8 bits takes registers too
        if self._has_large_tiles and among:
            rows = max(rows, keys if mantissa else 2 * keys)
        tokens = rows // group if among else 1
        cuts = blocks_for(self._processors * (1 if among else DECODING_WAVES), num_groups)
        on_host, items = step.sent(steps.work, among, tokens, heads.window, cuts)
        most = min(len(on_host), 2 * cuts) if step.is_graphs else max(1, (on_host[:, 7] > 1).sum())
        shape = int(most), rows // group, heads.heads
        partials = query.new_empty(*shape, heads.value_dim, dtype=torch.float32)
        results = out, partials, partials.new_empty(shape)
        kernels.attend[(len(on_host) * num_groups,)](
            *(query, *_as_bits(kv), sinks, items, step.tables.blocks[kv.table], *results),
            KV_HEADS=num_groups,
            GROUP=group,
            HEAD_DIM=heads.head_dim,
            VALUE_DIM=heads.value_dim,
            TURNED=padded(heads.head_dim - heads.latent) if heads.latent else 0,
            SCALE=heads.scale,
            WINDOW=heads.window or 0,
            SOFT_CAP=heads.soft_cap or 0,
            MANTISSA=mantissa,
            BLOCK_SIZE=BLOCK_SIZE,
            ROWS=rows,
            KEYS=keys,
            DIMS=dims,
            num_stages=2,
            num_warps=8 if rows * dims > 64 * 128 or mantissa else 4,
        )
        # With nothing to merge, one program is still launched, so that start-up compiles it.
        is_idle = not step.is_graphs and on_host[0, 7] == 1
        kernels.merge[(1,) if is_idle else (shape[0], heads.heads, tokens)](
            *(items, *results),
            HEADS=heads.heads,
            VALUE_DIM=heads.value_dim,
            TOKENS=shape[1],
            PARTS=16,
            DIMS=dims,
        )

    def _fuse(
        self, query: Tensor, out: Tensor, heads: Heads, kv: KV, step: Step, number: int
    ) -> None:
        span, offset = step.spans[number], int(step.offsets[number])
        first, count = int(step.spans.counts[:number].sum()), len(span.token_ids)
        blocks = step.tables.blocks[kv.table, offset : offset + blocks_for(span.end, BLOCK_SIZE)]
        pages = (each.unflatten(0, (-1, BLOCK_SIZE))[blocks] for each in _as_bits(kv))
        keys, values = (
            each.flatten(0, 1)[: span.end].view(kv.cache.keys.dtype).to(self._dtype)
            for each in pages
        )
        own = slice(first, first + count)
        out[own] = vendor.flash_attention(query[own], keys, values, heads.scale)


def _as_bits(kv: KV) -> list[Tensor]:
    """The keys and the values. Triton has no 8-bit floats for older GPUs."""
    both = kv.cache.keys, kv.cache.values
    return [each.view(torch.int8) if each.dtype in MANTISSAS else each for each in both]
