"""A rank's weights on a device, loaded a stretch at a time as the layout table says."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.layout import Weight, weight_table
from shardline_shard.model.lora.applying import AdapterWeights
from shardline_shard.model.spec import LayerSpec, ModelSpec
from shardline_shard.ops.interface import MatrixT, Norm, Ops


class TensorSource(Protocol):
    def stretches(self, name: str, rows: slice, columns: slice) -> Iterator[Tensor]:
        """A part of the named tensor, a few rows at a time."""


@dataclass(frozen=True)
class Mlp(Generic[MatrixT]):
    widen: MatrixT
    narrow: MatrixT


@dataclass(frozen=True)
class Layer(Generic[MatrixT]):
    spec: LayerSpec
    attention_norm: Norm
    qkv: MatrixT
    head_norms: tuple[Norm, Norm] | None  # of queries, and of keys
    attention_out: MatrixT
    attention_out_norm: Norm | None
    mlp_norm: Norm
    router: MatrixT | None
    mlps: list[Mlp[MatrixT]]  # the only one, or the experts
    mlp_out_norm: Norm | None


class Weights(Generic[MatrixT]):
    """A process that drives several devices has several shares, stacked in each matrix."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops[MatrixT, Any, Any],
        source: TensorSource,
        shares: Sequence[Share],
    ) -> None:
        loader = Loader(spec, ops, source, shares)
        self.embedding = loader.matrix("embedding")
        self.positions = None if spec.ropes else loader.matrix("positions")
        self.layers = [loader.layer(f"{index}.", each) for index, each in enumerate(spec.layers)]
        self.final_norm = loader.norm("final_norm")
        self.head = self.embedding if spec.tied_head else loader.matrix("head")
        self.by_name = loader.loaded | {"head": self.head}
        self.adapters: dict[str, AdapterWeights[MatrixT]] = {}  # that a request may choose


class Loader(Generic[MatrixT]):
    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops[MatrixT, Any, Any],
        source: TensorSource,
        shares: Sequence[Share],
    ) -> None:
        self._shares = shares
        self._spec = spec
        self._ops = ops
        self._source = source
        self._tables = [weight_table(spec, share) for share in shares]
        self.loaded: dict[str, MatrixT | Norm] = {}

    def layer(self, at: str, spec: LayerSpec) -> Layer[MatrixT]:
        def optional_norm(role: str) -> Norm | None:
            return self.norm(at + role) if at + role in self._tables[0] else None

        query_norm, key_norm = optional_norm("query_norm"), optional_norm("key_norm")
        return Layer(
            spec=spec,
            attention_norm=self.norm(at + "attention_norm"),
            qkv=self.matrix(at + "qkv"),
            head_norms=(query_norm, key_norm) if query_norm and key_norm else None,
            attention_out=self.matrix(at + "attention_out"),
            attention_out_norm=optional_norm("attention_out_norm"),
            mlp_norm=self.norm(at + "mlp_norm"),
            router=self.matrix(at + "router") if spec.experts else None,
            mlps=[
                Mlp(self.matrix(f"{at}{index}.mlp_in"), self.matrix(f"{at}{index}.mlp_out"))
                for index in range(spec.experts.count if spec.experts else 1)
            ],
            mlp_out_norm=optional_norm("mlp_out_norm"),
        )

    def norm(self, name: str) -> Norm:
        spec, weight, store = self._spec, self._tables[0][name], self._ops.vector
        scale = store(self._vector(weight, "weight") + spec.family.norm_offset)
        bias = store(self._vector(weight, "bias")) if weight.has_bias else None
        norm = Norm(scale, bias, spec.norm_eps, spec.family.layer_norm, spec.update_scale)
        self.loaded[name] = norm
        return norm

    def matrix(self, name: str) -> MatrixT:
        first = self._tables[0][name]
        parts = [first] if first.delicate else [table[name] for table in self._tables]
        rows = (stretch for weight in parts for stretch in self._rows(weight))
        biases = [self.bias(w, s.rank) for w, s in zip(parts, self._shares, strict=False)]
        bias = torch.cat(biases) if first.has_bias else None
        shape = first.shape[0] * len(parts), first.shape[1]
        self.loaded[name] = matrix = self._ops.matrix(rows, shape, bias, delicate=first.delicate)
        return matrix

    def _rows(self, weight: Weight) -> Iterator[Tensor]:
        columns = weight.columns or Run.whole(weight.shape[1])
        for module, run in weight.rows:
            name, num_read = f"{module}.weight", 0
            if not weight.transposed:
                stretches = self._source.stretches(name, run.stored, columns.stored)
            else:
                parts = [*self._source.stretches(name, columns.stored, run.stored)]
                stretches = iter([torch.cat(parts).T] if parts else [])
            for rows in stretches:
                num_read += len(rows)
                yield F.pad(rows, (0, columns.padding)) if columns.padding else rows
            if num_read < run.size:
                yield torch.zeros(run.size - num_read, columns.size)

    def bias(self, weight: Weight, rank: int) -> Tensor:
        is_added_elsewhere = weight.columns and rank  # the ranks' results are summed
        if weight.has_bias and not is_added_elsewhere:
            return self._vector(weight, "bias")
        return torch.zeros(weight.shape[0])

    def _vector(self, weight: Weight, suffix: str) -> Tensor:
        parts: list[Tensor] = []
        for module, run in weight.rows:
            parts += self._source.stretches(f"{module}.{suffix}", run.stored, slice(None))
            parts.append(torch.zeros(run.padding))
        return torch.cat([part.float() for part in parts])
