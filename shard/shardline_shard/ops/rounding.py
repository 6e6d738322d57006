"""Round weights to codes, for --quantize. A row's result depends on that row alone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.ops.codes import Codes, table_of
from shardline_shard.ops.packing import INT8, Packing

# Where on int4's grid a group's largest weight is tried. Beyond 8 it is clipped.
PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)
TINY = torch.finfo().tiny


def rounded(rows: Tensor, packing: Packing = INT8) -> Codes:
    inputs, size = (
        rows.shape[1],
        min(packing.group, rows.shape[1]) if packing.bits == 8 else packing.group,
    )
    groups = F.pad(rows.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    if packing.kind == "int4":
        scales = _best_scales(groups).to(getattr(torch, packing.scale_dtype))
        codes = _on_grid(groups, scales.float()) + 8
    else:
        table = table_of(packing.kind)
        scales = groups.abs().amax(dim=2, keepdim=True) / (127 if table is None else 1)
        exact = groups / scales.clamp(min=TINY)
        codes = exact.round_() if table is None else _nearest(exact, table)
    return Codes(codes.flatten(1)[:, :inputs].to(torch.int8), scales[..., 0])


def _best_scales(groups: Tensor) -> Tensor:
    """By least squares, in which a weight counts by its size: models lean on their large ones.
    The grid is longer below 0, so the sign puts the largest weight there."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    largest = torch.where(high > -low, high, low)
    best, scales = torch.zeros_like(largest), largest / -8
    counts = groups.abs().div_(largest.abs().clamp(min=TINY))
    counted = counts * groups
    for peak in PEAKS:
        codes = _on_grid(groups, largest / -peak)
        overlap = (codes * counted).sum(2, True)
        length = codes.square_().mul_(counts).sum(2, True).clamp(min=1)
        explained = overlap.abs() / length.sqrt()
        scales = torch.where(explained > best, overlap / length, scales)
        best = best.maximum(explained)
    return scales


def _on_grid(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales.masked_fill(scales == 0, 1)).round_().clamp_(-8, 7)


def _nearest(values: Tensor, table: Tensor) -> Tensor:
    ascending, places = table.sort(stable=True)
    bounds = (ascending[1:] + ascending[:-1]) / 2
    return places.to(torch.int8)[torch.bucketize(values, bounds, out_int32=True)]
