"""Check a layer's small weights and settings once, and lay them out as its kernel takes them."""

from ctypes import Structure
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from shardline_shard.base.states import Paged
from shardline_shard.ops.cpu import library
from shardline_shard.ops.cpu.library import DTYPE_CODES, address, checked, shape_of
from shardline_shard.ops.interface import Heads, Norm, Routing, Vector, WideNorm

StructT = TypeVar("StructT", bound=Structure)


@dataclass(frozen=True)
class Cache:
    state: Paged
    dtype: torch.dtype
    num_blocks: int
    keys: Tensor
    values: Tensor | None


def norm_struct(norm: Norm) -> library.NormStruct:
    width = norm.weight.numel()
    settings = width, norm.centred, norm.eps, norm.update_scale
    return _pointing(library.NormStruct, _vectors(width, norm.weight, norm.bias), *settings)


def wide_norm_struct(norm: WideNorm) -> library.WideNormStruct:
    (count, _), width = shape_of(norm.heads), len(norm.weight)
    heads = checked(norm.heads, (count, 2))
    if width % count or not all(0 <= group < norm.num_groups for group, _ in heads.tolist()):
        raise ValueError(f"A norm's {count} heads do not fit its weight or its groups.")
    settings = count, width // count, norm.num_groups, norm.eps
    return _pointing(library.WideNormStruct, [*_vectors(width, norm.weight), heads], *settings)


def affine_struct(scale: Vector, shifts: Vector) -> library.AffineStruct:
    vectors = _vectors(1, scale) + _vectors(0 if shifts is None else len(shifts), shifts)
    return _pointing(library.AffineStruct, vectors)


def routing_struct(routing: Routing, bias: Vector, gains: Vector) -> library.RoutingStruct:
    count, groups, chosen_groups = routing.count, routing.groups, routing.chosen_groups
    if not 0 < routing.chosen <= count // groups * min(groups, chosen_groups):
        raise ValueError(f"{routing.chosen} of {count} experts cannot be chosen.")
    if groups > 1 and (count % groups or count < 2 * groups):
        raise ValueError(f"{count} experts cannot form {groups} groups of two or more.")
    settings = count, routing.renormalise, routing.sigmoid, groups, chosen_groups, routing.scale
    return _pointing(library.RoutingStruct, _vectors(count, bias, gains), *settings)


def cache_struct(
    heads: Heads, cache: Cache, table: int, sinks: Vector, *norms: Norm
) -> library.CacheStruct:
    own = [norm_struct(norm) for norm in norms]
    if (
        cache.state != Paged(heads.kv_heads, heads.head_dim, cache.state.window, heads.latent > 0)
        or heads.heads % heads.kv_heads
        or heads.latent >= heads.head_dim
        or (heads.latent and heads.window)
        or len(own) > len(heads.counts)
        or any(norm.width != heads.head_dim for norm in own)
    ):
        raise ValueError(f"{heads} does not fit its norms, or a cache of {cache.state}.")
    struct = _pointing(
        library.CacheStruct,
        [cache.keys, cache.values, *_vectors(heads.heads, sinks)],
        *own,
        dtype=DTYPE_CODES[cache.dtype],
        num_blocks=cache.num_blocks,
        heads=heads.heads,
        kv_heads=heads.kv_heads,
        head_dim=heads.head_dim,
        latent=heads.latent,
        all_heads=sum(heads.counts),
        table=table,
        rope=-1 if heads.rope is None else heads.rope,
        pairs=heads.pairs or 2**62,
        adjacent=heads.adjacent,
        window=heads.window or 2**62,
        growth_period=heads.growth_period,
        scale=heads.scale,
        soft_cap=heads.soft_cap or 0,
        growth=heads.growth,
    )
    struct.norms = own
    return struct


def _vectors(length: int, *vectors: Vector) -> list[Vector]:
    return [each if each is None else checked(each, (length,)) for each in vectors]


def _pointing(kind: type[StructT], tensors: list[Vector], *rest: object, **more: object) -> StructT:
    """The structure begins with the tensors' addresses, and keeps them alive."""
    struct = kind(*map(address, tensors), *rest, **more)
    struct.tensors = tensors
    return struct
