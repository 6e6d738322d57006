"""The ops with fixed shapes, no sort and no 64-bit number, to be traced into graphs.

Where one process drives several devices, each split matrix has a leading axis with an entry for
each of them, and so has all that is computed from one until it is summed. Nothing else mixes that
axis, so a compiler that shards it needs no collective but the sums.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.kinds import STATIC_BLOCK_SIZE as BLOCK_SIZE
from shardline_shard.base.plan import Span
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops import plain
from shardline_shard.ops.interface import INT8_GROUP, Activation, Norm
from shardline_shard.ops.static.store import Store

UNSEEN = -1e30


@dataclass(frozen=True)
class Region:
    """Where a layer keeps its keys, or its values."""

    pool: Tensor  # [slots, devices x kv_heads x head_dim]
    first_block: int


@dataclass(frozen=True)
class Cache:
    regions: tuple[Region, Region]  # of keys, and of values
    attention: Attention
    head_norms: tuple[Norm, Norm] | None


@dataclass(frozen=True)
class Step:
    positions: Tensor  # [sequences, tokens]
    slots: Tensor  # [sequences x tokens]
    blocks: Tensor  # [sequences, blocks]
    rotations: Tensor | None


class StaticOps:
    """What it hands the decoder are the store's handles, which it looks up again in each op."""

    name = "static shapes"
    block_size = BLOCK_SIZE
    batch_invariant = False
    static_shapes = True

    def __init__(
        self,
        store: Store,
        dtype: torch.dtype,
        num_devices: int,
        num_layers: int,
        quantise: bool,
        least_pool_bytes: int,
    ) -> None:
        self._num_regions = 2 * num_layers
        self._least_pool_bytes = least_pool_bytes
        self._unused: list[Region] = []  # in the newest pool
        self._store = store
        self._dtype = dtype
        self._num_devices = num_devices
        self._plain = plain.PlainOps(dtype, quantise=quantise)

    def vector(self, values: Tensor) -> Tensor:
        return self._store.add_weight(values)

    def matrix(
        self,
        parts: Iterable[Tensor],
        shape: tuple[int, int],
        bias: Tensor | None,
        *,
        delicate: bool = False,
    ) -> plain.Matrix:
        def add(values: Tensor) -> Tensor:
            if delicate or self._num_devices == 1:  # every device has all of a delicate one
                return self._store.add_weight(values)
            return self._store.add_weight(values.unflatten(0, (self._num_devices, -1)), 0)

        whole = self._plain.matrix(parts, shape, bias, delicate=delicate)
        return plain.Matrix(
            add(whole.weight),
            None if whole.scales is None else add(whole.scales),
            None if bias is None else add(bias),
        )

    def block_bytes(self, attention: Attention) -> int:
        return 2 * BLOCK_SIZE * attention.kv_heads * attention.head_dim * self._dtype.itemsize

    def cache(
        self, attention: Attention, num_blocks: int, head_norms: tuple[Norm, Norm] | None
    ) -> Cache:
        keys, values = (self._region(attention, num_blocks) for _ in range(2))
        return Cache((keys, values), attention, head_norms)

    def _region(self, attention: Attention, num_blocks: int) -> Region:
        if not self._unused:
            regions, size = self._num_regions, num_blocks * self.block_bytes(attention) // 2
            enough = (n for n in range(1, regions) if n * size >= self._least_pool_bytes)
            count = next((n for n in enough if regions % n == 0), regions)
            width = self._num_devices * attention.kv_heads * attention.head_dim
            zeros = torch.zeros(count * num_blocks * BLOCK_SIZE, width, dtype=self._dtype)
            pool = self._store.add_cache(zeros, 1)
            self._unused = [Region(pool, index * num_blocks) for index in range(count)]
        return self._unused.pop(0)

    def step(self, plan: Sequence[Span], rotations: Tensor | None) -> Step:
        raise TypeError("A graph gets its step as tensors.")

    def replay(self, function: Callable[[Tensor, Step], Tensor], x: Tensor, step: Step) -> Tensor:
        return function(x, step)

    def embed(self, table: plain.Matrix, ids: Tensor) -> Tensor:
        return self._rows(table, lambda values: values.index_select(-2, ids)).float()

    def linear(self, x: Tensor, matrix: plain.Matrix) -> Tensor:
        weight = self._rows(matrix, lambda values: values)
        x = x.to(self._dtype).expand(*weight.shape[:-2], -1, -1)
        out = (x @ weight.transpose(-1, -2)).float()
        return out if matrix.bias is None else out + self._store[matrix.bias].unsqueeze(-2)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        bias = None if norm.bias is None else self._store[norm.bias]
        bound = Norm(self._store[norm.weight], bias, norm.eps, norm.centred, norm.update_scale)
        return self._plain.add_norm(residual, update, bound)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        function, half = plain.ACTIVATIONS[activation], x.shape[-1] // 2
        return function(x[..., :half]) * x[..., half:] if gated else function(x)

    def attention(self, qkv: Tensor, cache: Cache, step: Step) -> Tensor:
        spec, num_tokens = cache.attention, len(step.slots)
        heads = qkv.reshape(self._num_devices, num_tokens, -1, spec.head_dim)
        query, key, value = heads.tensor_split([spec.heads, spec.heads + spec.kv_heads], dim=2)
        if cache.head_norms:
            query = self.add_norm(query, None, cache.head_norms[0])[1]
            key = self.add_norm(key, None, cache.head_norms[1])[1]
        if step.rotations is not None:
            query, key = (_rotate(each, step.rotations[spec.rope]) for each in (query, key))

        for region, new in zip(cache.regions, plain.storable(key, value, self._dtype), strict=True):
            rows = new.transpose(0, 1).flatten(1)
            places = (step.slots + region.first_block * BLOCK_SIZE,)
            self._store[region.pool] = self._store[region.pool].index_put(places, rows)
        keys, values = (self._fetch(region, spec, step.blocks) for region in cache.regions)
        out = _attend(spec, (query * spec.scale).to(self._dtype), keys, values, step)
        return out.reshape(*qkv.shape[:-1], -1)

    def _fetch(self, region: Region, spec: Attention, blocks: Tensor) -> Tensor:
        """[devices, sequences, kv_heads, context, head_dim]

        Devices come first in the products, or the compiler would gather every device's KV on each.
        """
        pool, blocks = self._store[region.pool], blocks + region.first_block
        pages = pool.view(-1, BLOCK_SIZE, pool.shape[1]).index_select(0, blocks.flatten())
        context = pages.view(len(blocks), -1, self._num_devices, spec.kv_heads, spec.head_dim)
        return context.permute(2, 0, 3, 1, 4)

    def _rows(self, matrix: plain.Matrix, select: Callable[[Tensor], Tensor]) -> Tensor:
        weight = select(self._store[matrix.weight])
        if matrix.scales is None:
            return weight
        scales, inputs = select(self._store[matrix.scales]), weight.shape[-1]
        groups = F.pad(weight, (0, -inputs % INT8_GROUP)).unflatten(-1, (-1, INT8_GROUP))
        widened: Tensor = groups.float() * scales[..., None]
        return widened.to(self._dtype).flatten(-2)[..., :inputs]


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin, half = rotation[:, :1], rotation[:, 1:], rotation.shape[2]
    low, high = heads[..., :half], heads[..., half : 2 * half]
    still = [heads[..., 2 * half :]] if 2 * half < heads.shape[-1] else []
    return torch.cat([low * cos - high * sin, high * cos + low * sin, *still], dim=-1)


def _attend(spec: Attention, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
    """[devices, all tokens, heads, head_dim] -> the same"""
    num_devices, (num_sequences, num_tokens) = len(query), step.positions.shape
    front = num_devices, num_sequences, spec.kv_heads
    query = query.reshape(num_devices, num_sequences, num_tokens, spec.kv_heads, -1, spec.head_dim)
    query = query.permute(0, 1, 3, 4, 2, 5).reshape(*front, -1, spec.head_dim)

    scores = (query @ keys.transpose(-1, -2)).float().unflatten(3, (-1, num_tokens))
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    places = torch.arange(keys.shape[3], dtype=torch.int32, device=keys.device)
    age = step.positions[:, :, None] - places  # [sequences, tokens, context]
    unseen = (age < 0) | (age >= spec.window) if spec.window else age < 0
    weights = scores.masked_fill(unseen[:, None, None], UNSEEN).softmax(dim=-1)

    out: Tensor = weights.flatten(3, 4).to(values.dtype) @ values
    out = out.view(*front, -1, num_tokens, spec.head_dim).permute(0, 1, 4, 2, 3, 5)
    return out.reshape(num_devices, num_sequences * num_tokens, -1, spec.head_dim)
