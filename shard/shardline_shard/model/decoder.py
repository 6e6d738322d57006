"""The decoder, written once: it embeds, runs each layer's blocks, and gives logits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from shardline_shard.base.group import Group
from shardline_shard.base.plan import Span
from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import WHOLE
from shardline_shard.model.lora.applying import LoraOps
from shardline_shard.model.lora.merged import Corrected, CorrectingOps
from shardline_shard.model.lora.slots import Lora
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import Block, ModelSpec, Pass
from shardline_shard.ops.interface import KV, Activation, Norm, Ops, Step
from shardline_shard.ops.spans import Spans


class _Branch(NamedTuple):
    """Off the residual stream, and back to it."""

    block: Block
    weights: Mapping[str, Any]
    norm: Norm | None
    is_part: bool  # of a sum over the ranks
    out_norm: Norm | None


@dataclass(frozen=True)
class _Adapted:
    """The layers with adapters. A device keeps one set of recordings for all that are equal."""

    decoder: "Decoder"
    layout: int

    def __call__(self, embedded: Tensor, step: Step, slots: Tensor) -> Tensor:
        return self.decoder.run_layers(embedded, step, None, slots)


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
        is_corrected = any(isinstance(weight, Corrected) for weight in weights.values())
        self.ops = cast(Ops, CorrectingOps(ops)) if is_corrected else ops
        self._weights = weights
        self._lora = lora
        by_layer: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, weight in weights.items():
            index, _, role = name.rpartition(".")
            by_layer[index][role] = weight

        layout = spec.states(group.share)
        self.caches = [ops.paged(each, num_blocks) for each in layout.caches]
        self._branches: list[_Branch] = []
        self._last_mixer = 0
        for number, layer in enumerate(spec.layers):
            own = by_layer[str(number)]
            if layer.mixer:
                layer = replace(layer, mixer=(mixer := layer.mixer.split(group.share)))
                self._last_mixer = len(self._branches)
                if isinstance(mixer.state, Recurrent):
                    own["state"] = [ops.slots(shape, num_slots) for shape in mixer.state.shapes]
                else:
                    table, cache = layout.places[number]
                    own["state"] = KV(self.caches[cache], table)
            for role, block in layer.blocks:
                norm, out_norm = own.get(f"{role}_norm"), own.get(f"{role}_out_norm")
                self._branches.append(_Branch(block, own, norm, bool(role), out_norm))

    def forward(
        self, plan: Sequence[Span], rows: Sequence[int], ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Compute the plan's tokens, packed end to end. Gives the final states of `rows`, and their
        LoRA slots if any has one. `ids` take the place of the spans' own, which may be negative."""
        ops, spans, share = self.ops, Spans.of(plan), self.group.share
        step, slots = ops.step(spans, rotations(self.spec.ropes, spans)), self._slots_of(spans)
        ids = is_own = ops.send(torch.from_numpy(spans.token_ids)) if ids is None else ids
        if share != WHOLE:
            size = share.of(self.spec.vocab_size).size
            ids, is_own = ids % size, ids // size == share.rank
        x = self.embed(ids, is_own, torch.from_numpy(spans.positions), slots)
        if len(rows) < len(spans.token_ids):
            kept = ops.send(torch.tensor(rows, dtype=torch.long))
            states = self.run_layers(x, step, kept, slots)
            return states, None if slots is None else slots.index_select(0, kept)
        if share == WHOLE or self.group.is_recordable:
            if slots is None:
                return ops.replay(self.run_layers, x, step), None
            if self._lora and self._lora.is_replayable:
                return ops.replay(_Adapted(self, self._lora.layout), x, step, slots), slots
        return self.run_layers(x, step, None, slots), slots

    def _slots_of(self, spans: Spans) -> Tensor | None:
        """[tokens, 1]"""
        if not (self._lora and any(adapters := [span.adapter for span in spans])):
            return None
        by_token = np.array(self._lora.slots(adapters), np.int32).repeat(spans.counts)
        return self.ops.send(torch.from_numpy(by_token[:, None]))

    def embed(
        self, table_rows: Tensor, is_own: Tensor, positions: Tensor, slots: Tensor | None = None
    ) -> Tensor:
        """[tokens] -> `Pass.embedded`. If the table is split, each token is in one rank's part."""
        ops, spec, weights = self._ops_for(slots), self.spec, self._weights

        def look_up(name: str) -> Tensor:
            rows = ops.embed(weights[name], table_rows)
            if self.group.share == WHOLE:
                return rows
            return self.group.all_reduce(rows.masked_fill(~is_own[..., None], 0))

        x = look_up("embedding")
        x = x if spec.embedding_scale == 1 else x * spec.embedding_scale
        if "positions" in weights:
            x = x + ops.embed(weights["positions"], positions)
        if "embedding_norm" in weights:
            x = ops.add_norm(x, None, weights["embedding_norm"])[1].float()
        if not spec.per_layer_size:
            return x
        projected = ops.linear(x * spec.hidden_size**-0.5, weights["per_layer_projection"])
        _, projected = ops.add_norm(projected, None, weights["per_layer_norm"])
        per_layer = projected + look_up("per_layer_table") * spec.per_layer_size**0.5
        return torch.cat([x, per_layer * 0.5**0.5], dim=1)

    def run_layers(
        self, embedded: Tensor, step: Step, rows: Tensor | None = None, slots: Tensor | None = None
    ) -> Tensor:
        at = Pass(ops := self._ops_for(slots), step, self.group.all_reduce, embedded)
        residual, update = embedded, None
        if self.spec.per_layer_size:
            residual = ops.columns(embedded, 0, self.spec.hidden_size)
        for number, (block, weights, norm, is_part, out_norm) in enumerate(self._branches):
            if norm:
                residual, x = ops.add_norm(residual, update, norm)
            else:
                residual = x = residual if update is None else ops.add(residual, update)
            x = block.forward(at, x, weights)
            if rows is not None and number == self._last_mixer:
                # The other tokens were needed only for their state, which is now complete.
                residual, x, embedded = (t.index_select(-2, rows) for t in (residual, x, embedded))
                ops = self._ops_for(None if slots is None else slots.index_select(0, rows))
                at = at._replace(ops=ops, embedded=embedded)
            update = at.all_reduce(x) if is_part else x
            if out_norm:
                _, update = ops.add_norm(update, None, out_norm)
        return ops.add_norm(residual, update, self._weights["final_norm"])[1]

    def logits(self, states: Tensor, slots: Tensor | None = None) -> Tensor:
        """[rows, hidden] -> on rank 0, [rows, vocabulary] with no padding"""
        ops, divisor = self._ops_for(slots), self.spec.logit_divisor
        logits = ops.linear(states if divisor == 1 else states / divisor, self._weights["head"])
        if cap := self.spec.logit_cap:
            logits = ops.activate(logits / cap, Activation.TANH, gated=False) * cap
        return self.group.gather(logits)[:, : self.spec.vocab_size]

    def _ops_for(self, slots: Tensor | None) -> Ops:
        if self._lora and slots is not None:
            return cast(Ops, LoraOps(self.ops, self._lora, slots))
        return self.ops
