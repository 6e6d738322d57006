"""Load a rank's part of the adapters, fused, padded and split as their base's weights are."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.layout import Weight
from shardline_shard.model.lora.changes import (
    LOOKED_UP,
    Changes,
    Copy,
    untied,
    untied_table,
)
from shardline_shard.model.lora.merged import Corrected
from shardline_shard.model.lora.slots import Adapter, Parts
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Loader, TensorSource
from shardline_shard.ops.interface import Ops

Factors = tuple[Tensor, Tensor, Tensor | None]  # [rank, inputs], [outputs, rank], and [outputs]


class AdapterSource(TensorSource, Protocol):
    """Its tensors are the base's with the adapter merged in."""

    def factors(self, name: str) -> Factors:
        """Down, up and any gain, such that the matrix is (its base + up @ down) x gain."""

    def is_merged(self, name: str) -> bool: ...


def keep_apart(
    spec: ModelSpec,
    ops: Ops,
    shares: Sequence[Share],
    source: AdapterSource,
    weights: dict[str, Any],
) -> None:
    """Give each packed matrix in `weights` the factors of the adapter that is merged into it."""
    if not any(each.held and each.lora_rank for each in spec.packings.values()):
        return
    tables = [spec.weights(share) for share in shares]
    for name, weight in ((n, w) for n, w in tables[0].items() if w.lora_rank):
        factors: dict[str, Factors] = {}
        for module in weight.modules:
            if source.is_merged(key := f"{module}.weight"):
                down, up, gain = source.factors(key)
                factors[module] = down, up if gain is None else up * gain[:, None], None
        parts = [table[name] for table in tables] if weight.is_split else [weight]
        pairs = [_fuse(w, rows, factors, w.lora_rank) for w in parts for rows in w.entries]
        sides = (_stack(ops, each, weight) for each in zip(*pairs, strict=True))
        weights[name] = Corrected(weights[name], *sides)


def load_adapter(
    spec: ModelSpec,
    ops: Ops,
    shares: Sequence[Share],
    base: tuple[Mapping[str, Any], TensorSource],
    changes: Changes,
    source: AdapterSource,
    dtype: torch.dtype,
) -> Adapter:
    (weights, base_source), spec = base, untied(spec)
    loader, base_loader = (Loader(spec, ops, each, shares) for each in (source, base_source))
    copy_of, by_share = cache(loader.load), [(s.rank, untied_table(spec, s)) for s in shares]
    parts, copies, tables = {}, dict[int, Any](), dict[int, Any]()
    for name, change in changes.items():
        if isinstance(change, Copy):
            (tables if name in LOOKED_UP else copies)[id(weights[name])] = copy_of(change.name)
            continue
        factors = {module: source.factors(f"{module}.weight") for module in change.lora_ranks}
        each_share = []
        for rank, table in by_share if by_share[0][1][name].is_split else by_share[:1]:
            weight, offset = table[name], torch.zeros(table[name].shape[0])
            pairs = [_fuse(weight, rows, factors, change.rank) for rows in weight.entries]
            down, up = (torch.stack(side).to(dtype) for side in zip(*pairs, strict=True))
            gain = _gain(weight, factors)
            if change.has_offset:  # the outputs have the base's bias already
                offset = loader.bias(weight, rank) - gain * base_loader.bias(weight, rank)
            each_share.append((down, up, (gain - 1).view(len(up), -1), offset.view(len(up), -1)))
        parts[name] = Parts(*map(torch.stack, zip(*each_share, strict=True)))
    return Adapter(parts, copies, tables)


def _fuse(
    weight: Weight, rows: Sequence[tuple[str, Run]], factors: Mapping[str, Factors], rank: int
) -> tuple[Tensor, Tensor]:
    """One pair for all of these modules: each `up` has zeros against the others' `down`."""
    columns = weight.columns or Run.whole(weight.shape[1])
    down, up = torch.zeros(rank, columns.size), torch.zeros(sum(r.size for _, r in rows), rank)
    end = 0
    for module in (module for module in dict(rows) if module in factors):
        own_down, own_up, _ = factors[module]
        own = slice(end, end := end + len(own_down))
        down[own] = _part(own_down.T, columns).T
        up[:, own] = torch.cat([_part(own_up, run, owner == module) for owner, run in rows])
    return down, up


def _gain(weight: Weight, factors: Mapping[str, Factors]) -> Tensor:
    gains = {module: gain for module, (_, _, gain) in factors.items() if gain is not None}
    return torch.cat(
        [
            _part(gains[module][:, None], run)[:, 0] if module in gains else torch.ones(run.size)
            for module, run in weight.rows
        ]
    )


def _part(matrix: Tensor, rows: Run, is_own: bool = True) -> Tensor:
    part = matrix[rows.stored] if is_own else matrix[:0]
    return F.pad(part, (0, 0, 0, rows.size - len(part)))


def _stack(ops: Ops, matrices: Sequence[Tensor], like: Weight) -> Any:
    shape = len(matrices) * len(matrices[0]), matrices[0].shape[1]
    return ops.matrix(
        matrices, shape, None, delicate=True, is_split=like.is_split, stacked=like.stacked
    )
