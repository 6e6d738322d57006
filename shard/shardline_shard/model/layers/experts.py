"""A mixture of experts. Every rank holds its columns of each expert, and the whole router."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.config import Count, Positive
from shardline_shard.model.layers.mlp import Mlp, MlpConfig
from shardline_shard.model.layout import Site, Weight, stack
from shardline_shard.model.spec import Block, Pass
from shardline_shard.ops.interface import Activation, Routing

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Experts:
    routing: Routing
    expert: Mlp
    shared: Mlp | None = None  # every token takes it too, through a gate if the family has one
    latent: int | None = None  # the experts read and write so narrow a projection of the stream

    def describe(self, share: Share) -> str:
        return self.expert.describe(share)

    def weights(self, site: Site) -> dict[str, Weight]:
        names, count = site.family.names, self.routing.count
        each = self.expert.weights(site.of_width(self.latent or site.hidden_size), names.expert)
        table = {
            "router": site.replicated(names.router, count, self.expert.bias),
            "experts_in": stack(each["mlp_in"], count),
            "experts_out": stack(each["mlp_out"], count),
        }
        for role in ("choice_bias", "expert_gains"):
            if tensor := getattr(names, role):
                table[role] = site.whole_vector(tensor, count)
        if self.shared:
            table |= self.shared.weights(site, names.shared)
        if self.shared and names.shared_gate:
            table["shared_gate"] = site.replicated(names.shared_gate, 1)
        if self.latent:
            own, whole = site.within(names.mlp.module), Run.whole(self.latent)
            bias = bool(self.shared and self.shared.bias)
            table["to_latent"] = own.copied("fc1_latent_proj", self.latent, bias)
            table["from_latent"] = own.row_parallel("fc2_latent_proj", self.latent, whole, bias)
        return table

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, out = at.ops, self.mix(at, x, x, w)
        if not self.shared:
            return out
        shared = self.shared.forward(at, x, w)
        if "shared_gate" in w:
            shared = ops.gate(shared, ops.linear(x, w["shared_gate"]), Activation.SIGMOID)
        return ops.add(out, shared)

    def mix(self, at: Pass, x: Tensor, routed_by: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, vectors = at.ops, (w.get("choice_bias"), w.get("expert_gains"))
        chosen, weights = ops.route(ops.linear(routed_by, w["router"]), self.routing, *vectors)
        x = ops.linear(x, w["to_latent"]) if self.latent else x
        inner = ops.grouped_linear(x, w["experts_in"], chosen)
        inner = ops.activate(inner, self.expert.activation, self.expert.gated)
        out = ops.weighted_sum(ops.grouped_linear(inner, w["experts_out"], chosen), weights)
        return ops.linear(out, w["from_latent"]) if self.latent else out


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4's. The two, and the router, each have their own norms of the stream."""

    experts: Experts
    mlp: Mlp

    def describe(self, share: Share) -> str:
        return self.mlp.describe(share)

    def weights(self, site: Site) -> dict[str, Weight]:
        norms = {
            "dense_norm": "pre_feedforward_layernorm",
            "dense_out_norm": "post_feedforward_layernorm_1",
            "experts_norm": "pre_feedforward_layernorm_2",
            "experts_out_norm": "post_feedforward_layernorm_2",
            "both_norm": "post_feedforward_layernorm",
            "router_norm": "router.scale",
        }
        table = {role: site.norm(module, site.hidden_size) for role, module in norms.items()}
        table["router_norm"] = replace(table["router_norm"], suffix="", gain=site.hidden_size**-0.5)
        return table | self.experts.weights(site) | self.mlp.weights(site)

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        def normed(x: Tensor, role: str) -> Tensor:
            return at.ops.add_norm(x, None, w[f"{role}_norm"])[1]

        dense = at.all_reduce(self.mlp.forward(at, normed(x, "dense"), w))
        mixed = at.all_reduce(self.experts.mix(at, normed(x, "experts"), normed(x, "router"), w))
        return normed(at.ops.add(normed(dense, "dense_out"), normed(mixed, "experts_out")), "both")


class ExpertsConfig(MlpConfig):
    num_local_experts: int = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None
    moe_latent_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    n_shared_experts: Annotated[int, Meta(ge=0)] = 0  # as one, of so many times an expert's size
    norm_topk_prob: bool = False
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0
    expert_bias: bool = False
    swiglu_alpha: float | None = None
    swiglu_limit: float | None = None
    # Which layers are dense, in each family's words.
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    first_k_dense_replace: int = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    enable_moe_block: bool | None = None  # if so, they are beside the MLP

    def faults(self) -> Iterator[str]:
        count, groups = self.num_local_experts, self.n_group
        if 0 < count // groups * min(groups, self.topk_group) < self.num_experts_per_tok:
            yield "num_experts_per_tok is over the number of experts that may be chosen"
        if groups > 1 and (count % groups or count < 2 * groups):
            yield f"{count} experts cannot form n_group = {groups} groups of two or more"
        if (self.swiglu_alpha, self.swiglu_limit) not in ((None, None), (1.702, 7)):
            yield "only a swiglu_alpha of 1.702 with a swiglu_limit of 7 is computed"
        if len(self.mlp_layer_types or self.layer_types) != len(self.layer_types):
            yield "mlp_layer_types does not have one entry for each layer"

    def feed_forward(self, index: int) -> Block:
        mlp = self.mlp(index)
        size = self.moe_intermediate_size or mlp.size
        shared_size = self.shared_expert_intermediate_size or self.n_shared_experts * size
        if self._is_dense(index):
            return mlp
        if self.num_local_experts <= 0:
            return replace(mlp, size=shared_size or mlp.size)
        routing = Routing(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.norm_topk_prob,
            self.scoring_func == "sigmoid",
            self.n_group,
            min(self.n_group, self.topk_group),
            self.routed_scaling_factor,
        )
        activation = Activation.CLAMPED if self.swiglu_limit else mlp.activation
        expert = replace(mlp, size=size, activation=activation, bias=self.expert_bias)
        shared = replace(mlp, size=shared_size) if shared_size else None
        experts = Experts(routing, expert, shared, self.moe_latent_size)
        return ExpertsBesideMlp(experts, mlp) if self.enable_moe_block else experts

    def _is_dense(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "dense"
        is_listed = index in (self.mlp_only_layers or ()) or self.layer_types[index] == "mlp"
        is_between = index < self.first_k_dense_replace or (index + 1) % self.decoder_sparse_step
        return bool(is_listed or is_between or self.enable_moe_block is False)
