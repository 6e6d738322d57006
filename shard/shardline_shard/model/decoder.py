"""The decoder, written once against the ops that each device supplies."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Generic, TypeAlias

import torch
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.plan import Span
from shardline_shard.base.tensor_parallel import WHOLE
from shardline_shard.model.lora.applying import Adapted
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import Activation, Experts, ModelSpec
from shardline_shard.model.weights import Layer, Mlp, Weights
from shardline_shard.ops.interface import CacheT, MatrixT, Norm, Ops, StepT

# What applies the weights: the device's own ops, unless some row of the step has an adapter.
Applier: TypeAlias = Ops[MatrixT, Any, Any] | Adapted[MatrixT]


class Decoder(Generic[MatrixT, CacheT, StepT]):
    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops[MatrixT, CacheT, StepT],
        weights: Weights[MatrixT],
        num_blocks: int,
        group: Group,
    ) -> None:
        self.spec = spec
        self.group = group
        self._ops = ops
        self._weights = weights
        self.caches = [
            ops.cache(group.share.attention(layer.spec.attention), num_blocks, layer.head_norms)
            for layer in weights.layers
        ]
        # The choice of experts is no op that could be recorded, and nor are most collectives.
        has_experts = any(layer.experts for layer in spec.layers)
        self._is_replayable = (group.share == WHOLE or group.is_recordable) and not has_experts

    def forward(self, plan: Sequence[Span], rows: Sequence[int]) -> Tensor:
        """Compute the plan's tokens, packed end to end, and return the final states of `rows`."""
        step = self._ops.step(plan, rotations(self.spec.ropes, plan))
        token_ids = torch.tensor([i for span in plan for i in span.token_ids])
        positions = torch.tensor([p for span in plan for p in range(span.start, span.end)])
        size = self.group.share.of(self.spec.vocab_size).size
        adapters = self.adapters_of(plan, range(len(token_ids)))
        is_own = token_ids // size == self.group.share.rank
        x = self.embed(token_ids % size, is_own, positions, adapters)
        if len(rows) == len(token_ids) and self._is_replayable and not adapters:
            return self._ops.replay(self.run_layers, x, step)
        kept = torch.tensor(rows, dtype=torch.long, device=x.device)
        return self.run_layers(x, step, kept, adapters)

    def adapters_of(self, plan: Sequence[Span], rows: Sequence[int]) -> list[str]:
        """Each row's adapter, as the methods below take them. Empty if the plan uses none."""
        if not any(span.adapter for span in plan):
            return []
        by_token = [span.adapter for span in plan for _ in span.token_ids]
        return [by_token[row] for row in rows]

    def embed(
        self, table_rows: Tensor, is_own: Tensor, positions: Tensor, adapters: Sequence[str] = ()
    ) -> Tensor:
        """[tokens] -> [tokens, hidden]. Each token is in the table of just one rank."""
        ops = self._applier(adapters)
        x = ops.embed(self._weights.embedding, table_rows)
        if self.group.share != WHOLE:
            x = self.group.all_reduce(x.masked_fill(~is_own.to(x.device)[..., None], 0))
        x = x * self.spec.embedding_scale
        table = self._weights.positions
        return x if table is None else x + ops.embed(table, positions)

    def logits(self, states: Tensor, adapters: Sequence[str] = ()) -> Tensor:
        """[rows, hidden] -> on rank 0, [rows, vocabulary] with no padding"""
        ops = self._applier(adapters)
        logits = ops.linear(states / self.spec.logit_divisor, self._weights.head)
        if cap := self.spec.logit_cap:
            logits = self._ops.activate(logits / cap, Activation.TANH, gated=False) * cap
        return self.group.gather(logits)[:, : self.spec.vocab_size]

    def run_layers(
        self,
        residual: Tensor,
        step: StepT,
        rows: Tensor | None = None,
        adapters: Sequence[str] = (),
    ) -> Tensor:
        ops, layers, update = self._applier(adapters), self._weights.layers, None
        for layer, cache in zip(layers, self.caches, strict=True):
            residual, x = ops.add_norm(residual, update, layer.attention_norm)
            x = self._ops.attention(ops.linear(x, layer.qkv), cache, step)
            if rows is not None and layer is layers[-1]:
                # The other tokens were needed only for their KV, which is now complete.
                residual, x = residual.index_select(-2, rows), x.index_select(-2, rows)
                ops = _for_rows(ops, rows)
            update = self._summed(ops, ops.linear(x, layer.attention_out), layer.attention_out_norm)

            residual, x = ops.add_norm(residual, update, layer.mlp_norm)
            if layer.spec.experts:
                x = self._mix_experts(ops, x, layer)
            else:
                x = self._mlp(ops, x, layer.mlps[0])
            update = self._summed(ops, x, layer.mlp_out_norm)

        return ops.add_norm(residual, update, self._weights.final_norm)[1]

    def _applier(self, adapters: Sequence[str]) -> Applier[MatrixT]:
        if not any(adapters):
            return self._ops
        held = self._weights.adapters
        return Adapted(self._ops, [held[name] if name else None for name in adapters])

    def _summed(self, ops: Applier[MatrixT], x: Tensor, norm: Norm | None) -> Tensor:
        x = self.group.all_reduce(x)
        return x if norm is None else ops.add_norm(x, None, norm)[1]

    def _mlp(self, ops: Applier[MatrixT], x: Tensor, mlp: Mlp[MatrixT]) -> Tensor:
        spec = self.spec
        x = self._ops.activate(ops.linear(x, mlp.widen), spec.activation, spec.family.gated_mlp)
        return ops.linear(x, mlp.narrow)

    def _mix_experts(self, ops: Applier[MatrixT], x: Tensor, layer: Layer[MatrixT]) -> Tensor:
        experts = layer.spec.experts
        assert experts and layer.router is not None  # noqa: PT018
        scores = ops.linear(x, layer.router)  # [tokens, experts]
        if self._ops.static_shapes:
            shares = _shares_of_all(scores, experts)
            outputs = (self._mlp(ops, x, m) * shares[:, i, None] for i, m in enumerate(layer.mlps))
            return reduce(torch.add, outputs)
        best, chosen = scores.topk(experts.chosen, dim=1)
        shares = best.softmax(1) if experts.renormalise else scores.softmax(1).gather(1, chosen)
        out = torch.zeros_like(x)
        for index in chosen.unique().tolist():  # ascending, so each token's sum has one order
            rows, ranks = (chosen == index).nonzero(as_tuple=True)
            own = self._mlp(_for_rows(ops, rows), x[rows], layer.mlps[index])
            out[rows] += own * shares[rows, ranks, None]
        return out


def _for_rows(ops: Applier[MatrixT], rows: Tensor) -> Applier[MatrixT]:
    return ops.take(rows) if isinstance(ops, Adapted) else ops


def _shares_of_all(scores: Tensor, experts: Experts) -> Tensor:
    """[tokens, experts], with 0 for those not chosen. It needs no sort, and no shape from data."""
    own, other = scores[:, :, None], scores[:, None, :]
    index = torch.arange(experts.count, dtype=torch.int32, device=scores.device)
    is_ahead = (other > own) | ((other == own) & (index[None, :] < index[:, None]))
    shares = scores.softmax(1) * (is_ahead.to(scores.dtype).sum(2) < experts.chosen)
    return shares / shares.sum(1, keepdim=True) if experts.renormalise else shares
