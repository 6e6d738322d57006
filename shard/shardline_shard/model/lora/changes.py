"""How an adapter that a request may choose differs from its base, in each weight of the table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.model.layout import Weight, weight_table
from shardline_shard.model.spec import ModelSpec

LOOKED_UP = ("embedding", "positions")


@dataclass(frozen=True)
class Copy:
    """The adapter holds a whole weight of its own."""

    name: str  # in the table; a head that stays tied names the embedding


@dataclass(frozen=True)
class Correction:
    """The base's outputs become (outputs + up @ down @ inputs) x gain + offset."""

    lora_ranks: Mapping[str, int]  # of the modules that have one
    has_gain: bool  # DoRA's
    has_offset: bool


Changes = Mapping[str, Copy | Correction]  # by the table's names


def untied_table(spec: ModelSpec, share: Share = WHOLE) -> dict[str, Weight]:
    """An adapter may change just one end of a tied model."""
    return weight_table(replace(spec, tied_head=False), share)


def loaded_bytes(
    changes: Changes, table: Mapping[str, Weight], value_bytes: int, int8: bool
) -> int:
    """Corrections are never quantised."""
    total = 0
    for name, change in changes.items():
        if isinstance(change, Correction):
            outputs, inputs = table[name].shape
            total += sum(change.lora_ranks.values()) * (outputs + inputs) * value_bytes
            total += 4 * outputs * (change.has_gain + change.has_offset)
        elif change.name == name:
            total += table[name].loaded_bytes(value_bytes, int8)
    return total
