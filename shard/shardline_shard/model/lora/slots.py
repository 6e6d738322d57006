"""The adapters that are on the device: a few slots, each of which has its part of every stack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.model.layout import Weight
from shardline_shard.model.lora.changes import Room
from shardline_shard.ops.interface import Matrix, Ops


class Parts(NamedTuple):
    """An adapter's correction to one weight. Each is [devices, the weight's entries, ...]."""

    down: Tensor  # rank, inputs
    up: Tensor  # outputs, rank
    gain: Tensor  # outputs: what is added to a factor of 1
    offset: Tensor  # outputs


@dataclass(frozen=True)
class Adapter:
    """Its corrections wait on the host. Its whole weights are on the device, by the base's `id`.

    A tied weight is both a table and a matrix.
    """

    parts: Mapping[str, Parts]
    copies: Mapping[int, Any]
    tables: Mapping[int, Matrix]


class Stack(NamedTuple):
    """All slots' corrections to one weight. A slot has an entry for each of its experts."""

    base: Matrix
    shape: tuple[int, int, int, int]  # devices, entries, outputs, inputs
    rank: int
    factors: tuple[Matrix, Matrix] | None  # down, and then up
    gains: Tensor | None  # [a row for no adapter and then the entries of all slots, outputs]
    offsets: Tensor | None


def blank_stacks(
    ops: Ops,
    room: Room,
    table: Mapping[str, Weight],
    weights: Mapping[str, Any],
    num_slots: int,
    num_devices: int,
) -> dict[str, Stack]:
    stacks = {}
    for name, (rank, *has_vectors) in room.items():
        weight, is_split = table[name], table[name].is_split
        devices, entries = num_devices if is_split else 1, len(weight.entries)
        count, outputs, inputs = num_slots * entries, weight.shape[0] // entries, weight.shape[1]
        shapes = [(rank, inputs), (outputs, rank)] * bool(rank)
        factors = [ops.blank(count, shape, is_split=is_split) for shape in shapes]
        gains, offsets = (
            ops.vector(torch.zeros(devices * (count + 1), outputs), is_split=is_split)
            if has
            else None
            for has in has_vectors
        )
        shape, pair = (
            (devices, entries, outputs, inputs),
            (factors[0], factors[1]) if rank else None,
        )
        stacks[name] = Stack(weights[name], shape, rank, pair, gains, offsets)
    return stacks


class Lora:
    """Every rank is given the same steps, and fills its own slots from them."""

    def __init__(self, ops: Ops, num_slots: int) -> None:
        self._num_slots = num_slots
        self.layout = 0  # counts the times that the stacks were replaced
        self._ops = ops
        self.replace({})

    def replace(self, stacks: Mapping[str, Stack]) -> None:
        self.stacks = stacks
        self.layout += 1
        self.slot_of: dict[str, int] = {}  # by the adapter's key, the longest unused first
        self.with_copies: list[tuple[int, Adapter]] = []  # of the present step, with their slots
        self._is_plain = all(
            each.shape[1] == 1 and each.gains is None and each.offsets is None
            for each in stacks.values()
        )

    @property
    def is_replayable(self) -> bool:
        """Whether the present step needs nothing but what the device can record."""
        return (self._is_plain or self._ops.records_torch) and not self.with_copies

    def place(self, adapters: Mapping[str, Adapter]) -> None:
        """Give each of a step's adapters a slot."""
        slot_of = self.slot_of
        for key in [key for key in adapters if key in slot_of]:
            slot_of[key] = slot_of.pop(key)
        for key in [key for key in adapters if key not in slot_of]:
            is_full = len(slot_of) == self._num_slots
            slot_of[key] = slot_of.pop(next(iter(slot_of))) if is_full else len(slot_of)
            self._fill(slot_of[key], adapters[key])
        self.with_copies = [(slot_of[k], a) for k, a in adapters.items() if a.copies or a.tables]

    def slots(self, keys: Sequence[str]) -> list[int]:
        return [self.slot_of[key] if key else -1 for key in keys]

    def _fill(self, slot: int, adapter: Adapter) -> None:
        for name, stack in self.stacks.items():
            *front, outputs, inputs = stack.shape
            none = [(0, inputs), (outputs, 0), (outputs,), (outputs,)]
            own = adapter.parts.get(name) or Parts(*(torch.zeros(*front, *each) for each in none))
            first, missing = slot * front[1], stack.rank - own.up.shape[-1]
            padded = F.pad(own.down, (0, 0, 0, missing)), F.pad(own.up, (0, missing))
            for target, values in zip(stack.factors or (), padded, strict=False):
                self._ops.write(target, first, values)
            for vector, values in ((stack.gains, own.gain), (stack.offsets, own.offset)):
                if vector is not None:
                    self._ops.write(vector, 1 + first, values)
