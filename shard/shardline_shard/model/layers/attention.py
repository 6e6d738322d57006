"""Attention over a paged KV cache, with grouped queries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from shardline_shard.base.states import Borrowed, Paged
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import FULL, SLIDING, Config, Count, Positive
from shardline_shard.model.layout import Part, Site, Weight, by_head, fused
from shardline_shard.model.spec import Pass, Rope
from shardline_shard.ops.interface import Activation, Heads

if TYPE_CHECKING:
    from torch import Tensor


# Of queries and keys: each head's, with a weight or without, or one across all of the heads.
HeadNorms = Literal["none", "each", "unweighted", "wide"]


@dataclass(frozen=True)
class Attention(Heads):
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # by a module of its own, or else each head's query is stored with its gate
    norms: HeadNorms = "none"
    norms_values: bool = False
    keys_as_values: bool = False  # before their norm and rope
    has_sinks: bool = False
    lender: int = 0  # the layer whose KV it reads, if it stores none

    @property
    def state(self) -> Paged | Borrowed:
        own = Paged(self.kv_heads, self.head_dim, self.window)
        return own if self.stores else Borrowed(self.lender)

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
        if self.keys_as_values:
            parts[2] = parts[1]
        if self.gated and names.output_gate:
            table["output_gate"] = site.column_parallel(fused([names.output_gate], [query]))
        elif self.gated:
            parts[0], gates = (
                Part(names.qkv[0], 2 * query[0], by_head(query_heads, dim, start_of))
                for start_of in (lambda head: 2 * head * dim, lambda head: (2 * head + 1) * dim)
            )
            table["output_gate"] = site.column_parallel([gates], self.qkv_bias)
        if self.norms == "wide":
            table["values"] = site.column_parallel([parts.pop()], self.qkv_bias)
            modules = fused([names.query_norm, names.key_norm], [query, kv])
            table["wide_norm"] = site.wide_norm(modules, self._in_wide_norm(site.share), 2)
        elif self.norms != "none":
            for role in ("query_norm", "key_norm")[: len(self.counts)]:
                weighted = site.norm(getattr(names, role), dim)
                table[role] = weighted if self.norms == "each" else site.unweighted_norm(dim)
        if self.norms_values and self.stores:
            table["value_norm"] = site.unweighted_norm(dim)
        if self.has_sinks:
            table["sinks"] = site.vector(Part("self_attn.sinks", self.heads, [query_heads]))
        table["qkv"] = site.column_parallel(parts[: len(self.counts)], self.qkv_bias)
        table["attention_out"] = site.row_parallel(names.attention_out, *query, self.out_bias)
        return table

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops = at.ops
        qkv = ops.linear(x, w["qkv"])
        if self.norms == "wide":
            qkv = ops.join(at.wide_norm(qkv, w["wide_norm"]), ops.linear(x, w["values"]))
        norms = [w[role] for role in ("query_norm", "key_norm", "value_norm") if role in w]
        out = ops.attention(qkv, self, norms, w["state"], at.step, w.get("sinks"))
        if self.gated:
            out = ops.gate(out, ops.linear(x, w["output_gate"]), Activation.SIGMOID)
        return ops.linear(out, w["attention_out"])

    def _in_wide_norm(self, share: Share) -> list[tuple[int, float]]:
        """A KV head that several ranks hold counts on the first of them."""
        queries, kv = share.heads(self.heads, self.kv_heads)
        is_first = queries.start == kv.start * (self.heads // self.kv_heads)
        of_query, of_key = (1 / (count * self.head_dim) for count in (self.heads, self.kv_heads))
        return [(0, of_query)] * queries.size + [(1, of_key * is_first)] * kv.size


class _OwnShape(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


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
    qk_scale_factor: float = 1.0
    attention_multiplier: float | None = None
    attn_logit_softcapping: Positive | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool = True
    use_bidirectional_attention: bool | str | None = False
    is_causal: bool = True
    head_norms: HeadNorms = "none"
    use_qk_norm: bool = True
    value_norm: bool = False
    sinks: bool = False
    attention_k_eq_v: bool = False
    # A layer's own shape, as transformers saves it and as Gemma 4 is published.
    per_layer_config: dict[int, _OwnShape] | None = None
    global_head_dim: Count | None = None
    num_global_key_value_heads: Count | None = None

    def rope_dim(self, index: int) -> int:
        return self._shape(index)[1]

    def faults(self) -> Iterator[str]:
        for index, kind in enumerate(self.layer_types):
            if self.num_attention_heads % (kv_heads := self._shape(index)[0]):
                yield f"{self.num_attention_heads} attention heads cannot share {kv_heads} KV heads"
            if self.borrows_kv(index) and self._lender(kind) < 0:
                yield f"num_kv_shared_layers leaves no {kind} layer with KV of its own"
        if self.use_bidirectional_attention not in (None, False, "vision"):
            yield "use_bidirectional_attention makes this an encoder"
        if not self.is_causal:
            yield "is_causal is false, which makes this an encoder"

    def mixer(self, index: int, rope: Rope | None, ropes: tuple[Rope, ...]) -> Attention:
        (kv_heads, dim), kind = self._shape(index), self.layer_types[index]
        scale = (self.query_pre_attn_scalar or dim) ** -0.5 if self.scale_attn_weights else 1.0
        if self.attention_multiplier is not None:
            scale = self.attention_multiplier
        scale *= self.qk_scale_factor
        slides = kind == SLIDING and self.use_sliding_window
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=scale / (index + 1) if self.scale_attn_by_inverse_layer_idx else scale,
            window=(self.sliding_window or None) if slides else None,
            soft_cap=self.attn_logit_softcapping,
            stores=not self.borrows_kv(index),
            lender=self._lender(kind) * self.borrows_kv(index),
            qkv_bias=self.attention_bias or self.qkv_bias,
            out_bias=self.attention_bias,
            gated=self.attn_output_gate,
            norms=self.head_norms if self.use_qk_norm else "none",
            norms_values=self.value_norm,
            keys_as_values=self.attention_k_eq_v and kind == FULL,
            has_sinks=self.sinks,
            **turning(rope, ropes),
        )

    def _shape(self, index: int) -> tuple[int, int]:
        """The layer's KV heads, and their size."""
        own = _OwnShape()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, own)
        elif self.layer_types[index] == FULL:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _OwnShape(self.global_head_dim, kv_heads)
        return (
            own.num_key_value_heads or self.num_key_value_heads or self.num_attention_heads,
            own.head_dim or self.head_dim or self.hidden_size // self.num_attention_heads,
        )

    def _lender(self, kind: str) -> int:
        alike = (index for index, each in enumerate(self.layer_types) if each == kind)
        return max((index for index in alike if not self.borrows_kv(index)), default=-1)


def turning(rope: Rope | None, ropes: tuple[Rope, ...]) -> dict[str, Any]:
    """The fields of `Heads` that follow from a layer's rope."""
    if rope is None:
        return {}
    growth = {"growth": rope.growth[0], "growth_period": rope.growth[1]}
    return {"rope": ropes.index(rope), "pairs": rope.dim // 2, **growth}
