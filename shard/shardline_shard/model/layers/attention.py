"""Attention over a paged KV cache, with grouped queries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from shardline_shard.base.states import Paged
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import SLIDING, Config, Count, Positive
from shardline_shard.model.layout import Part, Site, Weight, by_head, fused
from shardline_shard.model.spec import Rope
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


class AttentionConfig(Config):
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    attention_bias: bool = False
    qkv_bias: bool = False
    attn_output_gate: bool = False
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    query_pre_attn_scalar: Positive | None = None
    attention_multiplier: float | None = None
    attn_logit_softcapping: Positive | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool = True
    use_bidirectional_attention: bool = False
    is_causal: bool = True

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def faults(self) -> Iterator[str]:
        if (heads := self.num_attention_heads) % (self.num_key_value_heads or heads):
            yield f"{heads} attention heads cannot share {self.num_key_value_heads} KV heads"
        if self.use_bidirectional_attention:
            yield "use_bidirectional_attention makes this an encoder"
        if not self.is_causal:
            yield "is_causal is false, which makes this an encoder"

    def mixer(self, index: int, layer_type: str, ropes: Mapping[str, Rope]) -> Attention:
        scale = (self.query_pre_attn_scalar or self.dim) ** -0.5 if self.scale_attn_weights else 1.0
        if self.attention_multiplier is not None:
            scale = self.attention_multiplier
        rope, slides = ropes.get(layer_type), layer_type == SLIDING and self.use_sliding_window
        growth, growth_period = rope.growth if rope else Rope.growth
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.dim,
            scale=scale / (index + 1) if self.scale_attn_by_inverse_layer_idx else scale,
            rope=[*dict.fromkeys(ropes.values())].index(rope) if rope else None,
            window=(self.sliding_window or None) if slides else None,
            soft_cap=self.attn_logit_softcapping,
            growth=growth,
            growth_period=growth_period,
            qkv_bias=self.attention_bias or self.qkv_bias,
            out_bias=self.attention_bias,
            gated=self.attn_output_gate,
        )
