"""What a rank holds of each version of the weights and of each adapter.

One version of the weights is on the device, with as many adapters as there are slots. The others
wait in the host's memory, and a step brings in those that it names.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.host import free_memory_bytes
from shardline_shard.base.plan import Span
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint import choosable
from shardline_shard.checkpoint.choosable import Choosable, blaming_adapter
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import ALL, Reader
from shardline_shard.checkpoint.record import size_text, some
from shardline_shard.model.lora.changes import Room, room_bytes, untied_table, widened
from shardline_shard.model.lora.loading import keep_apart, load_adapter
from shardline_shard.model.lora.slots import Adapter, Lora, Stack, blank_stacks
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Loader, exchange
from shardline_shard.ops.interface import Ops

log = logging.getLogger(__name__)


class AdapterReader(Reader):
    """Names the adapter in any refusal."""

    def __init__(self, adapter: Choosable, dtype: torch.dtype) -> None:
        super().__init__(adapter.tensors, dtype)
        self._blamed = adapter.name, adapter.flag

    def stretches(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Iterator[Tensor]:
        with blaming_adapter(*self._blamed):
            yield from super().stretches(name, rows, columns)

    def factors(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        with blaming_adapter(*self._blamed):
            return super().factors(name)


class Holdings:
    """The thread that steps calls `bring`. One other thread may add and drop meanwhile."""

    def __init__(
        self,
        config: ShardConfig,
        checkpoint: Checkpoint,
        reader: Reader,
        ops: Ops,
        shares: Sequence[Share],
    ) -> None:
        self._config, self._ops, self._shares = config, ops, shares
        self._dtype, self._dtype_name = reader.dtype, checkpoint.dtype
        self._spec = self._as_held(checkpoint, reader)
        self.weights = self._load(ops, reader)
        self._on_device: str | None = ""  # their key, or None once they have been dropped
        self._spares: dict[str, dict[str, Any]] = {}
        self._swapping = threading.Lock()

        self.lora: Lora | None = None
        self._adapters: dict[str, Adapter] = {}
        self._wider: list[dict[str, Stack]] = []  # that a step takes into use
        self._brought: set[str] = {""}  # the adapters that any step has named
        if config.num_lora_slots:
            self._table = untied_table(self._spec, shares[0])
            self._room = choosable.first_room(checkpoint.adapters, self._spec, config)
            self.lora = Lora(ops, config.num_lora_slots)
            self.lora.replace(self._stacks(self._room))
        for adapter in checkpoint.adapters:
            self.add_adapter(adapter.name, adapter, reader)
        reader.close()

    def bring(self, spans: Sequence[Span], group: Group) -> None:
        """Put on the device what these need. Every rank calls this for the same steps."""
        if (key := spans[0].weights) != self._on_device:
            with self._swapping:
                exchange(self._ops, self.weights, spare := self._spares.pop(key))
                if self._on_device is not None:
                    self._spares[self._on_device] = spare
                self._on_device = key
        if not self.lora:
            return
        keys = dict.fromkeys([span.adapter for span in spans])
        if not self._brought.issuperset(keys):
            # Each rank loads in its own time, but all must record their steps anew together.
            self._brought.update(keys)
            stacks = self.lora.stacks
            while self._wider:
                stacks = self._wider.pop(0)
            if any(group.exchange(int(stacks is not self.lora.stacks))):
                self.lora.replace(stacks)
        self.lora.place({key: self._adapters[key] for key in keys if key})

    def add_adapter(self, key: str, adapter: Choosable, base: Reader) -> None:
        config, room = self._config, widened(self._room, [adapter.changes])
        size = choosable.own_bytes(adapter.changes, self._table, config, self._dtype_name)
        if room != self._room and config.kind.static_shapes:
            name = next(name for name in room if room[name] != self._room.get(name))
            raise Refusal(
                f"The graphs have too little room for what it does to "
                f"{next(iter(self._table[name].modules))}. Start the shard with a higher "
                f"--max-lora-rank, or with an adapter like it in {choosable.FLAG}."
            )
        if room != self._room and not config.kind.lora_rank:  # the device's memory is the host's
            size += room_bytes(room, config.num_lora_slots, self._table, self._dtype.itemsize)
        self._require_memory(size, "The adapter needs")
        source, bases = AdapterReader(adapter, self._dtype), (self.weights, base)
        loaded = load_adapter(
            self._spec, self._ops, self._shares, bases, adapter.changes, source, self._dtype
        )
        if room != self._room:
            self._wider.append(self._stacks(room))
        self._room, self._adapters[key] = room, loaded

    def add_weights(self, key: str, checkpoint: Checkpoint, reader: Reader) -> None:
        if self._as_held(checkpoint, reader).packings != self._spec.packings:
            raise Refusal(
                f"{checkpoint.folder} is not quantised or merged as the weights in use are. To "
                "serve it, start new shards."
            )
        size = checkpoint.weight_bytes
        size -= choosable.loaded_bytes(
            checkpoint.adapters, self._spec, self._config, self._dtype_name
        )
        self._require_memory(size, "Beside the old ones, the new weights need")
        self._spares[key] = self._load(self._ops.on_host(), reader)

    def drop(self, key: str) -> None:
        """No step will name it again."""
        self._adapters.pop(key, None)
        with self._swapping:
            self._spares.pop(key, None)
            if self._on_device == key:
                self._on_device = None

    def _load(self, ops: Ops, reader: Reader) -> dict[str, Any]:
        weights = Loader(self._spec, ops, reader, self._shares).load_all()
        keep_apart(self._spec, ops, self._shares, reader, weights)
        return weights

    def _stacks(self, room: Room) -> dict[str, Stack]:
        counts = self._config.num_lora_slots, len(self._shares)
        return blank_stacks(self._ops, room, self._table, self.weights, *counts)

    def _require_memory(self, device_bytes: int, subject: str) -> None:
        """The host's other ranks and replicas load the same, at the same time."""
        needed = device_bytes * len(self._shares) * self._config.num_host_processes
        if needed > (free := free_memory_bytes()):
            raise Refusal(
                f"{subject} {size_text(needed)} of host memory, and {size_text(free)} is free."
            )

    def _as_held(self, checkpoint: Checkpoint, reader: Reader) -> ModelSpec:
        assert isinstance(checkpoint.model, ModelSpec)
        spec = _with_sound_groups(checkpoint.model, reader)
        if spec.tied_head or self._config.update_root:  # whose next weights may have two ends
            return spec
        own_rows = (share.of(spec.vocab_size).stored for share in self._shares)
        is_stored_twice = all(reader.are_equal(*end_names(spec), rows) for rows in own_rows)
        return replace(spec, tied_head=is_stored_twice)


def _with_sound_groups(spec: ModelSpec, reader: Reader) -> ModelSpec:
    """Headers do not show whether the modules of one product order their groups alike."""
    odd = []
    for name, weight in (spec.weights() if spec.packings else {}).items():
        if not (packing := weight.packing):
            continue
        for rows in weight.entries:
            first, *others = {reader.groups(m + weight.suffix) for m in dict(rows)}
            if others or max(first, default=-1) >= packing.listed:
                odd.append(name)
    if odd:
        log.warning(
            "These weights are widened, and take more memory than was stated, since their "
            "g_idx differ from their neighbours' or from what desc_act says: %s.",
            some([*dict.fromkeys(odd)]),
        )
    return replace(spec, packings={n: p for n, p in spec.packings.items() if n not in odd})
