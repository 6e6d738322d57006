"""A rank's weights on a device, loaded a stretch at a time as the model's table says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.layout import Form, Weight
from shardline_shard.model.lora.merged import Corrected
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.codes import Codes
from shardline_shard.ops.interface import Matrix, Norm, Ops, WideNorm


class TensorSource(Protocol):
    def stretches(self, name: str, rows: slice, columns: slice) -> Iterator[Tensor]:
        """A part of the named tensor, a few rows at a time."""

    def codes(self, name: str, outputs: slice) -> Iterator[Codes]:
        """The same for whole rows of a packed matrix."""


class Loader:
    """A process that drives several devices has several shares, which come in turn."""

    def __init__(
        self, spec: ModelSpec, ops: Ops, source: TensorSource, shares: Sequence[Share]
    ) -> None:
        self._shares = shares
        self._spec = spec
        self._ops = ops
        self._source = source
        self._tables = [spec.weights(share) for share in shares]

    def load_all(self) -> dict[str, Any]:
        loaded = {name: self.load(name) for name in self._tables[0]}
        return {"head": loaded["embedding"]} | loaded

    def load(self, name: str) -> Matrix | Norm | WideNorm | Tensor:
        first, spec, store = self._tables[0][name], self._spec, self._ops.vector
        parts = [table[name] for table in self._tables] if first.is_split else [first]
        bias = None
        if first.has_bias:
            bias = torch.cat([*map(self.bias, parts, (share.rank for share in self._shares))])
        if first.form is not Form.MATRIX:
            values = torch.cat([self._vector(each, first.suffix) for each in parts])
            values = store((values + first.offset) * first.gain, is_split=first.is_split)
            eps = spec.norm_eps if first.eps is None else first.eps
            if first.form is Form.VECTOR:
                return values
            if first.form is Form.WIDE_NORM:
                heads = torch.tensor([head for each in parts for head in each.heads]).float()
                return WideNorm(values, store(heads, is_split=True), first.num_groups, eps)
            bias = None if bias is None else store(bias)
            return Norm(values, bias, eps, spec.family.layer_norm, spec.update_scale)
        read = self._codes if first.packing else self._rows
        return self._ops.matrix(
            (stretch for weight in parts for stretch in read(weight)),
            (first.shape[0] * len(parts), first.shape[1]),
            bias,
            delicate=first.delicate,
            in_layer="." in name,
            is_split=first.is_split,
            stacked=first.stacked,
            packing=first.packing,
        )

    def bias(self, weight: Weight, rank: int) -> Tensor:
        is_added_elsewhere = weight.columns and rank  # the ranks' results are summed
        if weight.has_bias and not is_added_elsewhere:
            return self._vector(weight, ".bias")
        return torch.zeros(weight.shape[0])

    def _rows(self, weight: Weight) -> Iterator[Tensor]:
        if weight.flipped:
            for head in weight.rows:
                one = replace(weight, rows=(head,), flipped=False)
                yield torch.cat([rows.float() for rows in self._rows(one)]).T
            return
        columns = weight.columns or Run.whole(weight.shape[1])
        for module, run in weight.rows:
            name, num_read = module + weight.suffix, 0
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

    def _codes(self, weight: Weight) -> Iterator[Codes]:
        assert weight.packing
        columns = weight.columns or Run.whole(weight.shape[1])
        for module, run in weight.rows:
            for codes in self._source.codes(module + weight.suffix, run.stored):
                yield codes.cut(columns, weight.packing)
            if run.padding:
                yield Codes.blank(run.padding, columns.size, weight.packing)

    def _vector(self, weight: Weight, suffix: str) -> Tensor:
        row = weight.stored_row if weight.form is Form.VECTOR else ()
        parts: list[Tensor] = []
        for module, run in weight.rows:
            if module:
                parts += self._source.stretches(module + suffix, run.stored, slice(None))
            parts.append(torch.zeros(run.padding, *row))
        return torch.cat([part.float() for part in parts]).view(-1, *row[-1:])


def exchange(ops: Ops, own: Mapping[str, Any], spare: Mapping[str, Any]) -> None:
    """Swap the values of two sets of weights that have one table. See `Ops.exchange`."""

    def swap(ours: Any, theirs: Any) -> None:
        if isinstance(ours, Norm | WideNorm | Corrected):
            for field in fields(ours):
                swap(getattr(ours, field.name), getattr(theirs, field.name))
        elif not isinstance(ours, int | float | None):
            ops.exchange(ours, theirs)

    for name in {id(weight): name for name, weight in own.items()}.values():  # a tied one, once
        swap(own[name], spare[name])
