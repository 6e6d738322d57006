"""Attention over a list of blocks, each of which belongs to one span.

Queries are [devices, all tokens, heads, dim], and keys and values [devices, blocks, tokens in each,
kv_heads, dim]. Devices come first in the products, or the compiler would gather all KV on each.
"""

import torch
from torch import Tensor

from shardline_shard.ops import plain_attention
from shardline_shard.ops.interface import Heads, Vector
from shardline_shard.ops.static.step import Step, Table

UNSEEN = -1e30


def attend(
    spec: Heads,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: Step,
    table: Table,
    sinks: Vector,
) -> Tensor:
    """-> [devices, all tokens, heads, value_dim]"""
    within = torch.arange(keys.shape[2], dtype=torch.int32, device=keys.device)
    _, owners, firsts = table.blocks.unbind(0)
    query = query.unflatten(2, (spec.kv_heads, -1))
    sinks = None if sinks is None else sinks.reshape(len(query), spec.kv_heads, -1)
    is_decoding = step.positions.shape[1] == 1 < step.positions.shape[0]
    form = _by_block if is_decoding else _all_with_all
    return form(spec, query, keys, values, step, owners, firsts[:, None] + within, sinks).flatten(
        2, 3
    )


def _all_with_all(
    spec: Heads,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: Step,
    owners: Tensor,
    context: Tensor,
    sinks: Vector,
) -> Tensor:
    """For a few spans of many tokens: one large product, in which a mask keeps them apart."""
    keys, values = (each.flatten(1, 2).transpose(1, 2) for each in (keys, values))
    scores = (query.permute(0, 2, 3, 1, 4).flatten(2, 3) @ keys.transpose(-1, -2)).float()
    age = step.positions[:, :, None, None] - context
    age = age.masked_fill((step.spans[:, None] != owners)[:, None, :, None], -1).flatten(2)
    scores, age = scores.unflatten(2, (-1, query.shape[1])), age.flatten(0, 1)
    sinks = None if sinks is None else sinks[..., None, None]
    weights = plain_attention.attention_weights(spec, scores, age, sinks, UNSEEN)
    out: Tensor = weights.flatten(2, 3).to(values.dtype) @ values
    return torch.unflatten(out.float(), 2, (-1, query.shape[1])).permute(0, 3, 1, 2, 4)


def _by_block(
    spec: Heads,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: Step,
    owners: Tensor,
    context: Tensor,
    sinks: Vector,
) -> Tensor:
    """For many spans of one token: each block meets only its own row's query, and is read once.

    No scatter joins a row's blocks, which would go one by one. Masks and a product do.
    """
    rows, is_others = owners.masked_fill(owners < 0, 0), step.spans[:, None] != owners

    def by_row(of_blocks: Tensor, neutral: float) -> Tensor:
        """[devices, blocks, kv_heads, group] -> [devices, rows, kv_heads, group, blocks]"""
        own = of_blocks.permute(0, 2, 3, 1)[:, None].expand(-1, len(is_others), -1, -1, -1)
        return own.masked_fill(is_others[:, None, None], neutral)

    scores = (query.index_select(1, rows) @ keys.permute(0, 1, 3, 4, 2)).float()
    age = (step.positions.index_select(0, rows) - context).masked_fill(owners[:, None] < 0, -1)
    scores = plain_attention.seen_scores(spec, scores, age[:, None, None], UNSEEN)
    peaks = by_row(scores.amax(-1), UNSEEN).amax(-1)
    peaks = peaks if sinks is None else peaks.maximum(sinks[:, None])
    weights = (scores - peaks.index_select(1, rows)[..., None]).exp()
    totals = by_row(weights.sum(-1), 0).sum(-1)
    totals = totals if sinks is None else totals + (sinks[:, None] - peaks).exp()
    weights = weights / totals.clamp(min=1).index_select(1, rows)[..., None]
    # A weight of 0 would not keep NaN from the other rows, so a fault goes around the product.
    parts = weights.masked_fill(~(weights <= 2), 0).to(values.dtype) @ values.transpose(2, 3)
    out = (~is_others).to(parts.dtype).expand(len(parts), -1, -1) @ parts.flatten(2)
    out = torch.unflatten(out.float(), 2, parts.shape[2:])
    return torch.masked_fill(out, ~(totals >= 0)[..., None], torch.nan)
