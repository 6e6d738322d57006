"""A model's weights on a device, loaded a stretch at a time as the layout table says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from shardline_shard.devices.ops import MatrixT, Norm, Ops
from shardline_shard.model.layout import Weight, weight_table
from shardline_shard.model.spec import LayerSpec, ModelSpec


class TensorSource(Protocol):
    def stretches(self, name: str) -> Iterator[Tensor]:
        """The named tensor, a few rows at a time."""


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
    def __init__(self, spec: ModelSpec, ops: Ops[MatrixT, Any, Any], source: TensorSource) -> None:
        loader = _Loader(spec, ops, source)
        self.embedding = loader.matrix("embedding")
        self.positions = None if spec.ropes else loader.matrix("positions")
        self.layers = [loader.layer(f"{index}.", each) for index, each in enumerate(spec.layers)]
        self.final_norm = loader.norm("final_norm")
        self.head = self.embedding if spec.tied_head else loader.matrix("head")


class _Loader(Generic[MatrixT]):
    def __init__(self, spec: ModelSpec, ops: Ops[MatrixT, Any, Any], source: TensorSource) -> None:
        self._spec = spec
        self._ops = ops
        self._source = source
        self._table = weight_table(spec)

    def layer(self, at: str, spec: LayerSpec) -> Layer[MatrixT]:
        def optional_norm(role: str) -> Norm | None:
            return self.norm(at + role) if at + role in self._table else None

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
        spec, weight = self._spec, self._table[name]
        scale = self._whole(weight, "weight") + spec.family.norm_offset
        centred = spec.family.layer_norm
        return Norm(scale, self._bias(weight), spec.norm_eps, centred, spec.update_scale)

    def matrix(self, name: str) -> MatrixT:
        weight = self._table[name]
        assert weight.inputs is not None
        rows = self._stretches(weight, "weight")
        if weight.transposed:
            rows = iter([self._whole(weight, "weight").T])
        shape = (weight.outputs, weight.inputs)
        return self._ops.matrix(rows, shape, self._bias(weight), delicate=weight.delicate)

    def _bias(self, weight: Weight) -> Tensor | None:
        return self._whole(weight, "bias") if weight.has_bias else None

    def _whole(self, weight: Weight, suffix: str) -> Tensor:
        return torch.cat([stretch.float() for stretch in self._stretches(weight, suffix)])

    def _stretches(self, weight: Weight, suffix: str) -> Iterator[Tensor]:
        for module in weight.parts:
            yield from self._source.stretches(f"{module}.{suffix}")
