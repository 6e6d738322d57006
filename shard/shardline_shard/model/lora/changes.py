"""How an adapter that a request may choose differs from its base, in each weight of the table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.model.layout import Form, Weight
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


class Space(NamedTuple):
    """What each slot has for one weight."""

    rank: int = 0
    has_gain: bool = False
    has_offset: bool = False


Room = Mapping[str, Space]  # by the table's names


def set_aside(table: Mapping[str, Weight], rank: int, *, has_gains: bool) -> Room:
    """For any adapter of this rank on the layers' own products."""
    return {
        name: Space(rank * len(weight.modules), has_gains, has_gains and weight.has_bias)
        for name, weight in table.items()
        if rank and "." in name and weight.form is Form.MATRIX and not weight.stacked
    }


def widened(room: Room, adapters: Iterable[Changes]) -> Room:
    """The least that holds these too."""
    wider = dict(room)
    for name, change in (item for changes in adapters for item in changes.items()):
        if isinstance(change, Correction):
            own = change.rank, change.has_gain, change.has_offset
            wider[name] = Space._make(map(max, own, wider.get(name, Space())))
    return wider


def room_bytes(room: Room, num_slots: int, table: Mapping[str, Weight], value_bytes: int) -> int:
    """Corrections are never quantised."""
    total = 0
    for name, space in room.items():
        entries = len(table[name].entries)
        outputs, inputs = table[name].shape[0] // entries, table[name].shape[1]
        total += num_slots * entries * space.rank * (outputs + inputs) * value_bytes
        total += (num_slots * entries + 1) * (space.has_gain + space.has_offset) * 4 * outputs
    return total


def copies_bytes(
    changes: Changes, table: Mapping[str, Weight], value_bytes: int, int8: bool
) -> int:
    copied = (name for name, each in changes.items() if each == Copy(name))
    return sum(table[name].loaded_bytes(value_bytes, int8) for name in copied)


def leans_on_base(changes: Changes) -> bool:
    """Whether some of what is loaded for it is computed from the base's values."""
    return any(isinstance(c, Copy) or c.has_gain or c.has_offset for c in changes.values())
