"""The decoder, written once against the ops that each device supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from shardline_shard.devices.ops import CacheT, HeadShape, MatrixT, Norm, Ops, StepT
from shardline_shard.engine.plan import Chunk
from shardline_shard.model.layout import Weight, weight_table
from shardline_shard.model.rope import Rotation, rotation
from shardline_shard.model.spec import ModelSpec


@dataclass(frozen=True)
class Layer(Generic[MatrixT]):
    attention_norm: Norm
    qkv: MatrixT
    attention_out: MatrixT
    mlp_norm: Norm
    mlp_in: MatrixT
    mlp_out: MatrixT


class Decoder(Generic[MatrixT, CacheT, StepT]):
    def __init__(
        self, spec: ModelSpec, ops: Ops[MatrixT, CacheT, StepT], read: Callable[[str], Tensor]
    ) -> None:
        """Load the weights, one stored tensor at a time. `read` gives a tensor by its name."""
        self._spec = spec
        self._ops = ops
        self._heads = HeadShape(spec.num_heads, spec.num_kv_heads, spec.head_dim)
        self._caches: list[CacheT] = []
        self._rotation: Rotation | None = None
        table = weight_table(spec)

        def vector(weight: Weight, suffix: str) -> Tensor:
            return torch.cat([read(f"{module}.{suffix}").float() for module in weight.parts])

        def bias(weight: Weight) -> Tensor | None:
            return vector(weight, "bias") if weight.has_bias else None

        def norm(name: str) -> Norm:
            scale = vector(table[name], "weight")
            return Norm(scale, bias(table[name]), spec.norm_eps, spec.family.layer_norm)

        def matrix(name: str) -> MatrixT:
            weight = table[name]
            assert weight.inputs is not None
            stored = (read(f"{module}.weight") for module in weight.parts)
            parts = (part.T if weight.transposed else part for part in stored)
            return ops.matrix(parts, (weight.outputs, weight.inputs), bias(weight))

        self._embedding = matrix("embedding")
        self._positions = matrix("positions") if "positions" in table else None
        self._layers = [
            Layer(
                attention_norm=norm(f"{index}.attention_norm"),
                qkv=matrix(f"{index}.qkv"),
                attention_out=matrix(f"{index}.attention_out"),
                mlp_norm=norm(f"{index}.mlp_norm"),
                mlp_in=matrix(f"{index}.mlp_in"),
                mlp_out=matrix(f"{index}.mlp_out"),
            )
            for index in range(spec.num_layers)
        ]
        self._final_norm = norm("final_norm")
        self._head = matrix("head") if "head" in table else self._embedding

    @property
    def block_bytes(self) -> int:
        """The memory of one KV block, over all layers."""
        return self._ops.block_bytes(self._heads) * self._spec.num_layers

    def allocate(self, num_blocks: int, max_total_tokens: int) -> None:
        """Make the KV cache. This comes after loading, when the memory that is left is known."""
        spec = self._spec
        self._caches = [self._ops.cache(self._heads, num_blocks, s) for s in spec.attention_scales]
        if spec.rope:
            self._rotation = rotation(spec.rope, spec.head_dim, max_total_tokens)

    def forward(self, plan: Sequence[Chunk], rows: Sequence[int]) -> Tensor:
        """Compute the plan's tokens, packed end to end, and return the final states of `rows`."""
        ops = self._ops
        step = ops.step(plan, self._rotation)
        token_ids = [i for chunk in plan for i in chunk.token_ids[chunk.start : chunk.end]]
        x = ops.embed(self._embedding, token_ids)  # [tokens, hidden]
        if self._positions is not None:
            x += ops.embed(self._positions, [p for c in plan for p in range(c.start, c.end)])
        if len(rows) == len(token_ids):
            return ops.replay(self._run_layers, x, step)
        return self._run_layers(x, step, torch.tensor(rows, dtype=torch.long))

    def _run_layers(self, residual: Tensor, step: StepT, rows: Tensor | None = None) -> Tensor:
        ops, spec, update = self._ops, self._spec, None
        for layer, cache in zip(self._layers, self._caches, strict=True):
            residual, x = ops.add_norm(residual, update, layer.attention_norm)
            x = ops.attention(ops.linear(x, layer.qkv), cache, step)
            if rows is not None and layer is self._layers[-1]:
                # The other tokens were needed only for their KV, which is now complete.
                residual, x = residual[rows], x[rows]
            update = ops.linear(x, layer.attention_out)

            residual, x = ops.add_norm(residual, update, layer.mlp_norm)
            x = ops.activate(ops.linear(x, layer.mlp_in), spec.activation, spec.family.gated_mlp)
            update = ops.linear(x, layer.mlp_out)

        return ops.add_norm(residual, update, self._final_norm)[1]

    def logits(self, states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""
        return self._ops.linear(states, self._head)
