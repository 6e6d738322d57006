"""Decide which of a model's weights a device holds as codes. This imports no torch."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.entries import (
    FLOAT_BYTES,
    Entry,
    Expert,
    Merged,
    Quantised,
    Rounded,
    Tensors,
    Transposed,
)
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.model.layout import Form, Weight
from shardline_shard.model.lora.changes import LOOKED_UP
from shardline_shard.model.spec import ModelSpec, Packed
from shardline_shard.ops.packing import LEAST_GROUP, WHOLE_ROW, Packing

# These leave the embedding and the head, which suffer most from rounding, to int8.
BY_FLAG = {
    "int4": Packing("int4", 32, "bfloat16"),
    "bitsandbytes-nf4": Packing("nf4", 64, "float32"),
    "bitsandbytes-fp4": Packing("fp4", 64, "float32"),
}


def check_device(config: ShardConfig) -> None:
    if config.kv_cache_dtype and not config.kind.has_float8:
        device = "cpu" if config.device == "auto" else config.device
        raise Refusal(f"--kv-cache-dtype needs a GPU or a TPU, and this is {device}. Leave it out.")
    if (asked := BY_FLAG.get(config.quantize or "")) and asked.kind not in config.kind.codes:
        other = "int4" if "int4" in config.kind.codes else "int8"
        raise Refusal(
            f"--device {config.device} cannot hold the weights of --quantize {config.quantize}. "
            f"Use --quantize {other}."
        )


def plan(
    spec: ModelSpec, tensors: Tensors, config: ShardConfig, record: Record
) -> tuple[ModelSpec, Tensors]:
    """The spec with its packings, and the tensors with whatever --quantize rounds to 4 bits."""
    table, rounded = spec.weights(), {}
    spared: dict[str, tuple[range, ...]] = {}
    for weight in (weight for weight in table.values() if weight.delicate):
        for module, run in weight.rows:
            spared[module] = (*spared.get(module, ()), range(run.start, run.stop))
    spec = held_on(config, replace(spec, packings=_as_stored(table, tensors)))
    counts: Counter[str] = Counter()
    widened = []
    for name, weight in table.items():
        names = [module + weight.suffix for module in weight.modules]
        *_, held, is_rounded = spec.packings.get(name, Packed())
        if is_rounded:
            packing = BY_FLAG[config.quantize or ""]
            for module, key in zip(weight.modules, names, strict=True):
                rounded[key] = _rounded(tensors[key], packing, weight, spared.get(module, ()))
        if held:
            counts[held.kind] += len(names)
        else:
            widened += [key for key in names if _quantised(tensors[key])]
    if counts:
        kinds = " and ".join(f"{count} as {kind}" for kind, count in counts.items())
        record.note("quantisation", f"matrices are held packed: {kinds}", "the tensors' shapes")
    if widened:
        value = f"these are widened as they load: {some(widened)}"
        record.note("quantisation", value, f"what --device {config.device} holds packed")
    return spec, tensors | rounded


def held_on(config: ShardConfig, spec: ModelSpec) -> ModelSpec:
    """With the packings that these settings give it."""
    asked, count = BY_FLAG.get(config.quantize or ""), config.num_parts
    if not asked and not any(each.stored for each in spec.packings.values()):
        return replace(spec, packings={})
    tables, packings = [spec.weights(Share(rank, count)) for rank in range(count)], {}
    for name, weight in tables[0].items():
        if weight.form is not Form.MATRIX or weight.delicate:
            continue
        own, parts = spec.packings.get(name, Packed()), [table[name] for table in tables]
        held, rounded = own.stored and _fitted(own.stored, parts, config), None
        if asked and name not in (*LOOKED_UP, "head") and not (held and held.bits == 4):
            rounded = _fitted(replace(asked, has_gains=own.has_gains), parts, config)
        packings[name] = own._replace(held=rounded or held, is_rounded=bool(rounded))
    return replace(spec, packings=packings)


def _fitted(packing: Packing, parts: Sequence[Weight], config: ShardConfig) -> Packing | None:
    """To each rank's inputs. A group that the split cuts has its scale on both ranks."""
    group, width = packing.group, parts[0].shape[1]
    starts = [part.columns.start for part in parts if part.columns and part.columns.padding < width]
    if group >= parts[0].stored_row[0]:
        packing = replace(packing, group=WHOLE_ROW, listed=0)
    elif group < LEAST_GROUP:  # the scales would take as much as the codes
        return None
    elif not packing.listed and (group.bit_count() > 1 or any(at % group for at in starts)):
        packing = replace(packing, listed=math.ceil((width - 1) / group) + 1)
    can = config.kind
    is_held = packing.kind in can.codes and not (packing.listed and can.static_shapes)
    return packing if is_held and width * packing.bits % 8 == 0 else None


def _as_stored(table: Mapping[str, Weight], tensors: Tensors) -> dict[str, Packed]:
    found = {}
    for name, weight in table.items():
        if weight.form is not Form.MATRIX:
            continue
        entries = {module: tensors[module + weight.suffix] for module in weight.modules}
        lora = {m: e for m, e in entries.items() if isinstance(e, Merged)}
        ranks = {module: entry.down.shape[0] for module, entry in lora.items()}
        rank = max(sum(ranks.get(module, 0) for module in dict(rows)) for rows in weight.entries)
        has_gains = any(entry.magnitude for entry in lora.values())
        packing, *others = {_packing(entry, weight) for entry in entries.values()}
        if others or (lora and name in LOOKED_UP):  # one product has one packing
            packing = None
        if packing or lora:
            packing = packing and replace(packing, has_gains=packing.has_gains or has_gains)
            found[name] = Packed(packing, rank, has_gains)
    return found


def _packing(entry: Entry, weight: Weight) -> Packing | None:
    own = entry.base if isinstance(entry, Merged) else entry
    if weight.transposed != isinstance(own, Transposed) or not (codes := _quantised(own)):
        return None
    if (
        not codes.kind
        or codes.input_divisors
        or not isinstance(own, Quantised | Expert | Transposed)
    ):
        return None
    dtype = codes.scales.dtype if codes.scales.dtype in FLOAT_BYTES else "bfloat16"
    listed = math.ceil(codes.shape[1] / codes.block[1]) * codes.is_reordered
    dtype = "float32" if codes.extras else dtype
    return Packing(codes.kind, codes.block[1], dtype, bool(codes.zeros), bool(codes.gain), listed)


def _quantised(entry: Entry) -> Quantised | None:
    if inner := getattr(entry, "base", None) or getattr(entry, "fused", None):
        return _quantised(inner)
    return entry if isinstance(entry, Quantised) else None


def _rounded(entry: Entry, packing: Packing, weight: Weight, spared: tuple[range, ...]) -> Entry:
    """An adapter's change is far finer than 4 bits, so it goes on top of them."""
    if isinstance(entry, Merged):
        return replace(entry, base=_rounded(entry.base, packing, weight, spared))
    if weight.transposed:
        return Transposed(Rounded(Transposed(entry), packing))
    return Rounded(entry, packing, spared)
