"""Load a rank's part of an adapter, fused, padded and split as its base's weights are."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.layout import Weight
from shardline_shard.model.lora.applying import AdapterWeights, Mend
from shardline_shard.model.lora.changes import LOOKED_UP, Changes, Copy, Correction, untied_table
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Loader, TensorSource, Weights
from shardline_shard.ops.interface import MatrixT, Ops

Factors = tuple[Tensor, Tensor, Tensor | None]  # [rank, inputs], [outputs, rank], and [outputs]


class AdapterSource(TensorSource, Protocol):
    """Its tensors are the base's with the adapter merged in."""

    def factors(self, name: str) -> Factors:
        """Down, up and any gain, such that the matrix is (its base + up @ down) x gain."""


def load_adapter(
    spec: ModelSpec,
    ops: Ops[MatrixT, Any, Any],
    base: tuple[Weights[MatrixT], TensorSource],
    own: tuple[Changes, AdapterSource],
    share: Share,
) -> AdapterWeights[MatrixT]:
    (weights, base_source), (changes, source) = base, own
    spec, table = replace(spec, tied_head=False), untied_table(spec, share)
    base_loader, loader = (Loader(spec, ops, each, [share]) for each in (base_source, source))
    copy_of = cache(loader.matrix)

    def mend(weight: Weight, correction: Correction) -> Mend[MatrixT]:
        factors = {module: source.factors(f"{module}.weight") for module in correction.lora_ranks}
        gain, pair, offset = _gain(weight, factors), None, None
        if factors:
            down, up = (
                ops.matrix([each], (len(each), each.shape[1]), None, delicate=True)
                for each in _fuse(weight, factors)
            )
            pair = down, up
        if correction.has_offset:  # the base's outputs come with the base's bias
            biases = [each.bias(weight, share.rank) for each in (loader, base_loader)]
            offset = ops.vector(biases[0] - gain * biases[1])
        return Mend(pair, ops.vector(gain) if correction.has_gain else None, offset)

    adapter: AdapterWeights[MatrixT] = AdapterWeights()
    for name, change in changes.items():
        key = id(weights.by_name[name])
        if not isinstance(change, Copy):
            adapter.mends[key] = mend(table[name], change)
        elif table[name].inputs is None:
            adapter.norms[key] = loader.norm(name)
        else:
            (adapter.tables if name in LOOKED_UP else adapter.matrices)[key] = copy_of(change.name)
    return adapter


def _fuse(weight: Weight, factors: Mapping[str, Factors]) -> tuple[Tensor, Tensor]:
    """One pair for all of a weight's modules: each `up` has zeros against the others' `down`."""
    columns = weight.columns or Run.whole(weight.shape[1])
    downs = [_part(down.T, columns).T for down, _, _ in factors.values()]
    ups = [
        torch.cat(
            [
                _part(up, run) if owner == module else torch.zeros(run.size, up.shape[1])
                for owner, run in weight.rows
            ]
        )
        for module, (_, up, _) in factors.items()
    ]
    return torch.cat(downs), torch.cat(ups, dim=1)


def _gain(weight: Weight, factors: Mapping[str, Factors]) -> Tensor:
    gains = {module: gain for module, (_, _, gain) in factors.items() if gain is not None}
    return torch.cat(
        [
            _part(gains[module][:, None], run)[:, 0] if module in gains else torch.ones(run.size)
            for module, run in weight.rows
        ]
    )


def _part(matrix: Tensor, rows: Run) -> Tensor:
    return F.pad(matrix[rows.stored], (0, 0, 0, rows.padding))
