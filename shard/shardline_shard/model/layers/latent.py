"""Latent attention: all heads share one short vector for each token, and only that is cached.

A head's keys and values are linear in that vector. So the matrix for its keys is applied to its
query instead, and the one for its values to its result. The cache is whole on every rank.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardline_shard.base.states import Paged
from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.config import Config, Count
from shardline_shard.model.layers.attention import turning
from shardline_shard.model.layout import Part, Site, Weight, by_head
from shardline_shard.model.spec import Pass, Rope
from shardline_shard.ops.interface import Heads

if TYPE_CHECKING:
    from torch import Tensor


INNER_NORM_EPS = 1e-6  # whatever the config says of the others


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Heads):
    query_rank: int | None
    plain_dim: int  # of a head's query, before the part that rope turns
    out_dim: int
    bias: bool

    @property
    def state(self) -> Paged:
        return Paged(1, self.head_dim, is_latent=True)

    def split(self, share: Share) -> LatentAttention:
        return replace(self, heads=share.of(self.heads).size)

    def describe(self, share: Share) -> str:
        return f"{self.split(share).heads} of {self.heads} heads, all of their latent cache"

    def weights(self, site: Site) -> dict[str, Weight]:
        site, heads, table = site.within("self_attn."), site.share.of(self.heads), {}
        plain, turned, latent = self.plain_dim, self.head_dim - self.latent, self.latent

        def norm(module: str, width: int) -> Weight:
            return replace(site.norm(module, width), eps=INNER_NORM_EPS)

        def of_queries(start: int, width: int) -> Weight:
            runs = by_head(heads, width, lambda head: head * (plain + turned) + start)
            module = "q_b_proj" if self.query_rank else "q_proj"
            part = Part(module, self.heads * (plain + turned), runs)
            return site.of_width(self.query_rank or site.hidden_size).column_parallel([part])

        def of_cache(run: Run) -> Weight:
            part = Part("kv_a_proj_with_mqa", self.head_dim, [run])
            return site.column_parallel([part], self.bias)

        def of_heads(start: int, width: int) -> Weight:
            *runs, _ = by_head(heads, width, lambda head: head * (plain + self.out_dim) + start)
            runs += [Run(0, 0, width)] * heads.padding
            part = Part("kv_b_proj", self.heads * (plain + self.out_dim), runs)
            weight = site.of_width(latent).column_parallel([part])
            return replace(weight, stacked=heads.size, by_head=True, delicate=True)

        if self.query_rank:
            table["query_in"] = site.copied("q_a_proj", self.query_rank, self.bias)
            table["query_in_norm"] = norm("q_a_layernorm", self.query_rank)
        out = self.heads * self.out_dim, heads.times(self.out_dim)
        return table | {
            "plain_queries": of_queries(0, plain),
            "turned_queries": of_queries(plain, turned),
            "latent": of_cache(Run.whole(latent)),
            "latent_norm": norm("kv_a_layernorm", latent),
            "turned_key": of_cache(Run.whole(turned).after(latent)),
            "to_latent": replace(of_heads(0, plain), flipped=True),
            "from_latent": of_heads(plain, self.out_dim),
            "attention_out": site.row_parallel("o_proj", *out, self.bias),
        }

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, narrow = at.ops, x
        if self.query_rank:
            _, narrow = ops.add_norm(ops.linear(x, w["query_in"]), None, w["query_in_norm"])
        queries = ops.linear_by_head(ops.linear(narrow, w["plain_queries"]), w["to_latent"])
        queries = ops.join(queries, ops.linear(narrow, w["turned_queries"]), self.heads)
        _, latent = ops.add_norm(ops.linear(x, w["latent"]), None, w["latent_norm"])
        key = ops.join(latent, ops.linear(x, w["turned_key"]))
        out = ops.attention(ops.join(queries, key), self, None, w["state"], at.step)
        return ops.linear(ops.linear_by_head(out, w["from_latent"]), w["attention_out"])


class LatentConfig(Config):
    num_attention_heads: Count
    q_lora_rank: Count | None
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool
    attention_bias: bool

    def rope_dim(self, index: int) -> int:
        return self.qk_rope_head_dim

    def mixer(self, index: int, rope: Rope, ropes: tuple[Rope, ...]) -> LatentAttention:
        return LatentAttention(
            heads=self.num_attention_heads,
            kv_heads=1,
            head_dim=self.kv_lora_rank + self.qk_rope_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * rope.score_scale,
            adjacent=self.rope_interleave,
            latent=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            out_dim=self.v_head_dim,
            bias=self.attention_bias,
            **turning(rope, ropes),
        )
