"""Attention over a paged KV cache, with grouped queries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardline_shard.base.states import Paged
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.layout import Part, Site, Weight, by_head, fused
from shardline_shard.ops.interface import KV, Activation, Heads, Ops, Step

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Attention(Heads):
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # each head's query is stored with a gate for its output after it

    @property
    def state(self) -> Paged:
        return Paged(self.kv_heads, self.head_dim, self.window)

    def split(self, share: Share) -> Attention:
        queries, kv = share.heads(self.heads, self.kv_heads)
        return replace(self, heads=queries.size, kv_heads=kv.size)

    def describe(self, share: Share) -> str:
        own = self.split(share)
        return (
            f"{own.heads} of {self.heads} query heads, {own.kv_heads} of {self.kv_heads} KV heads"
        )

    def weights(self, site: Site) -> dict[str, Weight]:
        names, dim = site.family.names, self.head_dim
        query_heads, kv_heads = site.share.heads(self.heads, self.kv_heads)
        query = self.heads * dim, query_heads.times(dim)
        kv = self.kv_heads * dim, kv_heads.times(dim)
        parts, table = fused(names.qkv, [query, kv, kv]), {}
        if self.gated:
            parts[0], gates = (
                Part(names.qkv[0], 2 * query[0], by_head(query_heads, dim, start_of))
                for start_of in (lambda head: 2 * head * dim, lambda head: (2 * head + 1) * dim)
            )
            table["output_gate"] = site.column_parallel([gates], self.qkv_bias)
        table["qkv"] = site.column_parallel(parts, self.qkv_bias)
        table["attention_out"] = site.row_parallel(names.attention_out, *query, self.out_bias)
        if names.query_norm and names.key_norm:
            table["query_norm"] = site.norm(names.query_norm, dim)
            table["key_norm"] = site.norm(names.key_norm, dim)
        return table

    def forward(self, ops: Ops, x: Tensor, w: Mapping[str, Any], state: KV, step: Step) -> Tensor:
        norms = (w["query_norm"], w["key_norm"]) if "query_norm" in w else None
        out = ops.attention(ops.linear(x, w["qkv"]), self, norms, state, step)
        if self.gated:
            out = ops.gate(out, ops.linear(x, w["output_gate"]), Activation.SIGMOID)
        return ops.linear(out, w["attention_out"])
