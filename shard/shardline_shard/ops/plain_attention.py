"""The parts of attention that all devices without a kernel for it share, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.ops.interface import Heads, Norm, Norms, Vector


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [blocks x block_size, kv_heads, head_dim]
    values: Tensor  # the very same, if it is latent


def prepare(
    qkv: Tensor, heads: Heads, norms: Norms, rotations: Tensor | None, positions: Tensor
) -> list[Tensor]:
    """Each of `heads.counts` as [..., tokens, heads, head_dim], normed, turned and scaled."""
    ends = [sum(heads.counts[:at]) for at in range(1, len(heads.counts))]
    parts = [*qkv.unflatten(-1, (-1, heads.head_dim)).tensor_split(ends, dim=-2)]
    for index, norm in enumerate(norms or ()):
        parts[index] = normalise(parts[index], norm)
    if heads.rope is not None:
        assert rotations is not None
        rotation = rotations[heads.rope][:, :, : heads.pairs]
        parts[:2] = [_rotate(each, heads, rotation) for each in parts[:2]]
    if heads.growth:
        periods = (positions // heads.growth_period).float()[:, None, None]
        parts[0] = parts[0] * (1 + heads.growth * periods.log1p())
    return [parts[0] * heads.scale, *parts[1:]]


def storable(heads: Heads, new: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Any keys and values, with a value's fault moved to its key, where a mask can hide it.

    A weight of 0 would not hide NaN from earlier tokens, whose block another request may share.
    """
    if not new:
        return []
    if dtype.itemsize == 1:  # it saturates, but an infinity must stay a fault
        most, wide = torch.finfo(dtype).max, storable(heads, new, torch.float32)
        return [(each.clamp(-most, most) + each * 0).to(dtype) for each in wide]
    key, value = new[0].to(dtype), new[-1][..., : heads.value_dim].to(dtype)
    is_faulty = ~(value.abs() < torch.inf).all(dim=-1, keepdim=True)
    key, value = key.masked_fill(is_faulty, torch.nan), value.masked_fill(is_faulty, 0)
    return [torch.cat([value, key[..., heads.latent :]], -1)] if heads.latent else [key, value]


def store(heads: Heads, cache: Cache, places: Tensor, new: list[Tensor]) -> None:
    rows = storable(heads, new, cache.keys.dtype)
    for held, own in zip((cache.keys, cache.values), rows, strict=False):
        held[places] = own


def attend(
    heads: Heads, cache: Cache, query: Tensor, age: Tensor, context: Tensor, sinks: Vector
) -> Tensor:
    """One sequence or, with one more dimension in front, several.

    `age` is [t, c]: how far each of the context's places in the cache lies behind each new token.
    t: new token, c: context token, k: KV head, g: its query heads, d: dimension
    """
    query = query.unflatten(-2, (heads.kv_heads, -1))
    scores = torch.einsum("...tkgd,...ckd->kg...tc", query, cache.keys[context].float())
    if sinks is not None:
        sinks = sinks.view(*scores.shape[:2], *[1] * age.ndim)
    values = cache.values[context][..., : heads.value_dim].float()
    weights = attention_weights(heads, scores, age, sinks, -torch.inf)
    return torch.einsum("kg...tc,...ckd->...tkgd", weights, values).flatten(-3)


def seen_scores(heads: Heads, scores: Tensor, age: Tensor, unseen: float) -> Tensor:
    """A token that may not be seen gets the score `unseen`."""
    if heads.soft_cap:
        scores = torch.tanh(scores / heads.soft_cap) * heads.soft_cap
    is_unseen = (age < 0) | (age >= heads.window) if heads.window else age < 0
    return scores.masked_fill(is_unseen, unseen)


def attention_weights(
    heads: Heads, scores: Tensor, age: Tensor, sinks: Vector, unseen: float
) -> Tensor:
    scores = seen_scores(heads, scores, age, unseen)
    if sinks is None:
        return scores.softmax(dim=-1)
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(dim=-1)[..., :-1]


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * inverse_root(x.square().mean(dim=-1, keepdim=True), norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def inverse_root(mean_square: Tensor, eps: float) -> Tensor:
    """NaN for an overflow, which would otherwise scale a row to zeros that look like an answer."""
    return torch.rsqrt(mean_square.masked_fill(mean_square.isinf(), torch.nan) + eps)


def _rotate(x: Tensor, heads: Heads, rotation: Tensor) -> Tensor:
    cos, sin, half = rotation[:, :1], rotation[:, 1:], rotation.shape[2]
    before, turning, after = x.tensor_split([heads.latent, heads.latent + 2 * half], dim=-1)
    shape, axis = ((half, 2), -1) if heads.adjacent else ((2, half), -2)
    low, high = turning.unflatten(-1, shape).unbind(axis)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], axis).flatten(-2)
    return torch.cat([each for each in (before, turned, after) if each.shape[-1]], dim=-1)
