"""The decoder, written once against the ops that each device supplies."""

from collections.abc import Sequence
from functools import reduce
from typing import Generic

import torch
from torch import Tensor

from shardline_shard.devices.ops import CacheT, MatrixT, Norm, Ops, StepT
from shardline_shard.engine.plan import Span
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import Activation, Experts, ModelSpec
from shardline_shard.model.split import WHOLE
from shardline_shard.model.weights import Layer, Mlp, Weights
from shardline_shard.ranks.group import Group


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
        x = self.embed(token_ids % size, token_ids // size == self.group.share.rank, positions)
        if len(rows) == len(token_ids) and self._is_replayable:
            return self._ops.replay(self.run_layers, x, step)
        return self.run_layers(x, step, torch.tensor(rows, dtype=torch.long, device=x.device))

    def embed(self, table_rows: Tensor, is_own: Tensor, positions: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]. Each token is in the table of just one rank."""
        x = self._ops.embed(self._weights.embedding, table_rows)
        if self.group.share != WHOLE:
            x = self.group.all_reduce(x.masked_fill(~is_own.to(x.device)[..., None], 0))
        x = x * self.spec.embedding_scale
        table = self._weights.positions
        return x if table is None else x + self._ops.embed(table, positions)

    def logits(self, states: Tensor) -> Tensor:
        """[rows, hidden] -> on rank 0, [rows, vocabulary] with no padding"""
        logits = self._ops.linear(states / self.spec.logit_divisor, self._weights.head)
        if cap := self.spec.logit_cap:
            logits = self._ops.activate(logits / cap, Activation.TANH, gated=False) * cap
        return self.group.gather(logits)[:, : self.spec.vocab_size]

    def run_layers(self, residual: Tensor, step: StepT, rows: Tensor | None = None) -> Tensor:
        ops, layers, update = self._ops, self._weights.layers, None
        for layer, cache in zip(layers, self.caches, strict=True):
            residual, x = ops.add_norm(residual, update, layer.attention_norm)
            x = ops.attention(ops.linear(x, layer.qkv), cache, step)
            if rows is not None and layer is layers[-1]:
                # The other tokens were needed only for their KV, which is now complete.
                residual, x = residual.index_select(-2, rows), x.index_select(-2, rows)
            update = self._summed(ops.linear(x, layer.attention_out), layer.attention_out_norm)

            residual, x = ops.add_norm(residual, update, layer.mlp_norm)
            x = self._mix_experts(x, layer) if layer.spec.experts else self._mlp(x, layer.mlps[0])
            update = self._summed(x, layer.mlp_out_norm)

        return ops.add_norm(residual, update, self._weights.final_norm)[1]

    def _summed(self, x: Tensor, norm: Norm | None) -> Tensor:
        x = self.group.all_reduce(x)
        return x if norm is None else self._ops.add_norm(x, None, norm)[1]

    def _mlp(self, x: Tensor, mlp: Mlp[MatrixT]) -> Tensor:
        ops, spec = self._ops, self.spec
        x = ops.activate(ops.linear(x, mlp.widen), spec.activation, spec.family.gated_mlp)
        return ops.linear(x, mlp.narrow)

    def _mix_experts(self, x: Tensor, layer: Layer[MatrixT]) -> Tensor:
        experts = layer.spec.experts
        assert experts and layer.router is not None  # noqa: PT018
        scores = self._ops.linear(x, layer.router)  # [tokens, experts]
        if self._ops.static_shapes:
            shares = _shares_of_all(scores, experts)
            outputs = (self._mlp(x, m) * shares[:, i, None] for i, m in enumerate(layer.mlps))
            return reduce(torch.add, outputs)
        best, chosen = scores.topk(experts.chosen, dim=1)
        shares = best.softmax(1) if experts.renormalise else scores.softmax(1).gather(1, chosen)
        out = torch.zeros_like(x)
        for index in chosen.unique().tolist():  # ascending, so each token's sum has one order
            rows, ranks = (chosen == index).nonzero(as_tuple=True)
            out[rows] += self._mlp(x[rows], layer.mlps[index]) * shares[rows, ranks, None]
        return out


def _shares_of_all(scores: Tensor, experts: Experts) -> Tensor:
    """[tokens, experts], with 0 for those not chosen. It needs no sort, and no shape from data."""
    own, other = scores[:, :, None], scores[:, None, :]
    index = torch.arange(experts.count, dtype=torch.int32, device=scores.device)
    is_ahead = (other > own) | ((other == own) & (index[None, :] < index[:, None]))
    shares = scores.softmax(1) * (is_ahead.to(scores.dtype).sum(2) < experts.chosen)
    return shares / shares.sum(1, keepdim=True) if experts.renormalise else shares
