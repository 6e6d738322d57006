"""The decoder, written once: it embeds, runs each layer's two blocks, and gives logits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.plan import Span
from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import WHOLE
from shardline_shard.model.lora.applying import Lora, LoraOps
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.interface import KV, Activation, Norm, Ops, Step


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        weights: Mapping[str, Any],
        lora: Lora | None,
        group: Group,
        num_blocks: int,
        num_slots: int,
    ) -> None:
        self.spec = spec
        self.group = group
        self._ops = ops
        self._weights = weights
        self._lora = lora
        by_layer: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, weight in weights.items():
            index, _, role = name.rpartition(".")
            by_layer[index][role] = weight

        layout = spec.states(group.share)
        self.caches = [ops.paged(each, num_blocks) for each in layout.caches]
        self._layers = []
        for number, layer in enumerate(spec.layers):
            mixer = layer.mixer.split(group.share)
            if isinstance(mixer.state, Recurrent):
                state: Any = [ops.slots(shape, num_slots) for shape in mixer.state.shapes]
            else:
                table, cache = layout.places[number]
                state = KV(self.caches[cache], table)
            self._layers.append((mixer, layer.feed_forward, by_layer[str(number)], state))

    def forward(self, plan: Sequence[Span], rows: Sequence[int]) -> Tensor:
        """Compute the plan's tokens, packed end to end, and return the final states of `rows`."""
        step = self._ops.step(plan, rotations(self.spec.ropes, plan))
        token_ids = torch.tensor([i for span in plan for i in span.token_ids])
        positions = torch.tensor([p for span in plan for p in range(span.start, span.end)])
        share = self.group.share
        size = share.of(self.spec.vocab_size).size
        adapters = self.adapters_of(plan, range(len(token_ids)))
        x = self.embed(token_ids % size, token_ids // size == share.rank, positions, adapters)
        can_replay = (share == WHOLE or self.group.is_recordable) and not adapters
        if can_replay and len(rows) == len(token_ids):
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
        ops = self._ops_for(adapters)
        x = ops.embed(self._weights["embedding"], table_rows)
        if self.group.share != WHOLE:
            x = self.group.all_reduce(x.masked_fill(~is_own.to(x.device)[..., None], 0))
        x = x * self.spec.embedding_scale
        table = self._weights.get("positions")
        return x if table is None else x + ops.embed(table, positions)

    def run_layers(
        self, residual: Tensor, step: Step, rows: Tensor | None = None, adapters: Sequence[str] = ()
    ) -> Tensor:
        ops, update = self._ops_for(adapters), None
        for mixer, feed_forward, weights, state in self._layers:
            residual, x = ops.add_norm(residual, update, weights["mixer_norm"])
            x = mixer.forward(ops, x, weights, state, step)
            if rows is not None and weights is self._layers[-1][2]:
                # The other tokens were needed only for their state, which is now complete.
                residual, x = residual.index_select(-2, rows), x.index_select(-2, rows)
                ops = self._ops_for([adapters[row] for row in rows.tolist()] if adapters else ())
            update = self._summed(ops, x, weights.get("mixer_out_norm"))

            residual, x = ops.add_norm(residual, update, weights["mlp_norm"])
            x = feed_forward.forward(ops, x, weights)
            update = self._summed(ops, x, weights.get("mlp_out_norm"))
        return ops.add_norm(residual, update, self._weights["final_norm"])[1]

    def logits(self, states: Tensor, adapters: Sequence[str] = ()) -> Tensor:
        """[rows, hidden] -> on rank 0, [rows, vocabulary] with no padding"""
        ops = self._ops_for(adapters)
        logits = ops.linear(states / self.spec.logit_divisor, self._weights["head"])
        if cap := self.spec.logit_cap:
            logits = ops.activate(logits / cap, Activation.TANH, gated=False) * cap
        return self.group.gather(logits)[:, : self.spec.vocab_size]

    def _ops_for(self, adapters: Sequence[str]) -> Ops:
        if self._lora and any(adapters):
            return cast(Ops, LoraOps(self._ops, self._lora, adapters))
        return self._ops

    def _summed(self, ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
        x = self.group.all_reduce(x)
        return x if norm is None else ops.add_norm(x, None, norm)[1]
