"""A mixture of experts. Every rank holds its columns of each expert, and the whole router."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.layers.mlp import Mlp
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
        each = [
            replace(self.expert, module=names.expert.format(index)).weights(site)
            for index in range(count)
        ]
        table = {
            "router": site.replicated(names.router, count),
            "experts_in": stack([expert["mlp_in"] for expert in each]),
            "experts_out": stack([expert["mlp_out"] for expert in each]),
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
