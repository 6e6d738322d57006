"""Load a rank's part of the adapters, fused, padded and split as their base's weights are."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.layout import Weight
from shardline_shard.model.lora.applying import Lora, Slots
from shardline_shard.model.lora.changes import (
    LOOKED_UP,
    Changes,
    Copy,
    corrections,
    untied,
    untied_table,
)
from shardline_shard.model.lora.merged import Corrected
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
        parts = (table[name] for table in tables)
        pairs = [_fuse(w, rows, factors, w.lora_rank) for w in parts for rows in w.entries]
        sides = (_stack(ops, each, weight.stacked) for each in zip(*pairs, strict=True))
        weights[name] = Corrected(weights[name], *sides)


def load_lora(
    spec: ModelSpec,
    ops: Ops,
    share: Share,
    base: tuple[Mapping[str, Any], TensorSource],
    changes: Mapping[str, Changes],
    sources: Mapping[str, AdapterSource],
) -> Lora:
    """`changes` and `sources` are by the adapters' names."""
    (weights, base_source), lora = base, Lora()
    spec, table = untied(spec), untied_table(spec, share)
    base_loader = Loader(spec, ops, base_source, [share])
    loaders = {name: Loader(spec, ops, source, [share]) for name, source in sources.items()}
    for adapter, own in changes.items():
        copy_of = cache(loaders[adapter].load)
        for name, change in own.items():
            if isinstance(change, Copy):
                copies = lora.tables if name in LOOKED_UP else lora.copies
                copies.setdefault(id(weights[name]), {})[adapter] = copy_of(change.name)

    for name, by_adapter in corrections(changes).items():
        weight, pairs, gains, offsets = table[name], [], [], []
        rank = max(each.rank for each in by_adapter.values())
        for adapter, correction in by_adapter.items():
            factors = {m: sources[adapter].factors(f"{m}.weight") for m in correction.lora_ranks}
            pairs += [_fuse(weight, rows, factors, rank) for rows in weight.entries]
            gains.append(_gain(weight, factors))
            biases = [each.bias(weight, share.rank) for each in (loaders[adapter], base_loader)]
            offsets.append(biases[0] - gains[-1] * biases[1])  # the outputs have the base's bias
        down, up = (
            _stack(ops, each, len(each)) if rank else None for each in zip(*pairs, strict=True)
        )
        outputs, kinds = len(pairs[0][1]), by_adapter.values()
        lora.slots[id(weights[name])] = Slots(
            tuple(by_adapter),
            len(weight.entries),
            (down, up) if rank else None,
            _by_entry(ops, gains, outputs, 1) if any(each.has_gain for each in kinds) else None,
            _by_entry(ops, offsets, outputs, 0) if any(each.has_offset for each in kinds) else None,
        )
    return lora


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


def _stack(ops: Ops, matrices: Sequence[Tensor], stacked: int) -> Any:
    shape = len(matrices) * len(matrices[0]), matrices[0].shape[1]
    return ops.matrix(matrices, shape, None, delicate=True, stacked=stacked)


def _by_entry(ops: Ops, values: Sequence[Tensor], outputs: int, neutral: float) -> Tensor:
    return ops.vector(F.pad(torch.cat([*values]).view(-1, outputs), (0, 0, 0, 1), value=neutral))
