"""A mixture of experts. Every rank holds its columns of each expert, and the whole router."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import Count
from shardline_shard.model.layers.mlp import Mlp, MlpConfig
from shardline_shard.model.layout import Site, Weight, stack
from shardline_shard.ops.interface import Activation, Ops, Routing

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Experts:
    routing: Routing
    expert: Mlp
    shared: Mlp | None = None  # every token takes it too, through a gate

    def describe(self, share: Share) -> str:
        return self.expert.describe(share)

    def weights(self, site: Site) -> dict[str, Weight]:
        names, count = site.family.names, self.routing.count
        each = replace(self.expert, module=names.expert).weights(site)
        table = {
            "router": site.replicated(names.router, count),
            "experts_in": stack(each["mlp_in"], count),
            "experts_out": stack(each["mlp_out"], count),
        }
        if self.shared:
            table |= self.shared.weights(site)
            table["shared_gate"] = site.replicated(names.shared_gate, 1)
        return table

    def forward(self, ops: Ops, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        chosen, weights = ops.route(ops.linear(x, w["router"]), self.routing)
        inner = ops.grouped_linear(x, w["experts_in"], chosen)
        inner = ops.activate(inner, self.expert.activation, self.expert.gated)
        out = ops.weighted_sum(ops.grouped_linear(inner, w["experts_out"], chosen), weights)
        if self.shared:
            shared, gate = self.shared.forward(ops, x, w), ops.linear(x, w["shared_gate"])
            out = ops.add(out, ops.gate(shared, gate, Activation.SIGMOID))
        return out


class ExpertsConfig(MlpConfig):
    num_local_experts: int = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def faults(self) -> Iterator[str]:
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            yield "num_experts_per_tok is over the number of experts"

    def feed_forward(self, index: int) -> Experts | Mlp:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        mlp, shared_size = self.mlp(), self.shared_expert_intermediate_size
        if is_dense or self.num_local_experts <= 0:
            return mlp
        return Experts(
            Routing(self.num_local_experts, self.num_experts_per_tok, self.norm_topk_prob),
            replace(mlp, size=self.moe_intermediate_size or mlp.size),
            replace(mlp, size=shared_size, module="mlp.shared_expert.") if shared_size else None,
        )
