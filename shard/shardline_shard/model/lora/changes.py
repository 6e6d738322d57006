"""How an adapter that a request may choose differs from its base, in each weight of the table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.model.layout import Weight
from shardline_shard.model.spec import ModelSpec

LOOKED_UP = ("embedding", "positions", "per_layer_table")


@dataclass(frozen=True)
class Copy:
    """The adapter holds a whole weight of its own."""

    name: str  # in the table; a head that stays tied names the embedding


@dataclass(frozen=True)
class Correction:
    """The base's outputs become (outputs + up @ down @ inputs) x gain + offset."""

    lora_ranks: Mapping[str, int]  # of the modules that have one
    rank: int  # of their factors once fused, and the largest among a stack's entries
    has_gain: bool  # DoRA's
    has_offset: bool


Changes = Mapping[str, Copy | Correction]  # by the table's names


def untied(spec: ModelSpec) -> ModelSpec:
    return replace(spec, tied_head=False, packings={})


def untied_table(spec: ModelSpec, share: Share = WHOLE) -> dict[str, Weight]:
    """An adapter may change just one end of a tied model, and no copy of its own is packed."""
    return untied(spec).weights(share)


def corrections(adapters: Mapping[str, Changes]) -> dict[str, dict[str, Correction]]:
    """For each weight, the adapters that have a slot in its stack."""
    found: dict[str, dict[str, Correction]] = {}
    for adapter, changes in adapters.items():
        for name, change in changes.items():
            if isinstance(change, Correction):
                found.setdefault(name, {})[adapter] = change
    return found


def loaded_bytes(
    adapters: Mapping[str, Changes], table: Mapping[str, Weight], value_bytes: int, int8: bool
) -> int:
    """Corrections are never quantised, and each slot is as large as its stack's largest."""
    copied = (n for changes in adapters.values() for n, each in changes.items() if each == Copy(n))
    total = sum(table[name].loaded_bytes(value_bytes, int8) for name in copied)
    for name, by_adapter in corrections(adapters).items():
        own, entries = by_adapter.values(), len(table[name].entries)
        outputs, inputs = table[name].shape[0] // entries, table[name].shape[1]
        factors = max(each.rank for each in own) * (outputs + inputs) * value_bytes
        vectors = any(each.has_gain for each in own) + any(each.has_offset for each in own)
        total += len(own) * entries * factors + (len(own) * entries + 1) * vectors * 4 * outputs
    return total
