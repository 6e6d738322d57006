"""What start-up gives a device's back end, and what it gets back."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.host import free_memory_bytes, return_freed_memory, shared_memory_bytes
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.phases import Phase
from shardline_shard.base.plan import Executor, Step
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.choosable import Choosable, blaming_adapter
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import ALL, Reader
from shardline_shard.checkpoint.record import size_text, some
from shardline_shard.executors.memory import MemoryPlan, Needs, plan_memory
from shardline_shard.model.lora.applying import Lora
from shardline_shard.model.lora.loading import keep_apart, load_lora
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Loader
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.answers import Answerer

log = logging.getLogger(__name__)


class AdapterReader(Reader):
    """Names the adapter in any refusal."""

    def __init__(self, adapter: Choosable, dtype: torch.dtype) -> None:
        super().__init__(adapter.tensors, dtype)
        self._name = adapter.name

    def stretches(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Iterator[Tensor]:
        with blaming_adapter(self._name):
            yield from super().stretches(name, rows, columns)

    def factors(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        with blaming_adapter(self._name):
            return super().factors(name)


@dataclass(frozen=True)
class Loading:
    """Each rank has one."""

    config: ShardConfig
    checkpoint: Checkpoint
    reader: Reader
    group: Group
    answerer: Answerer
    enter: Callable[[Phase, str], None]  # reports progress, and restarts the phase's deadline

    @property
    def spec(self) -> ModelSpec:
        assert isinstance(self.checkpoint.model, ModelSpec)
        return self.checkpoint.model

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.config.kind, kv_variant=self.spec.kv_variant)

    def weights(self, ops: Ops, shares: Sequence[Share]) -> tuple[dict[str, Any], Lora | None]:
        spec, reader = self._with_sound_groups(), self.reader
        own_rows = (share.of(spec.vocab_size).stored for share in shares)
        if not spec.tied_head and all(reader.are_equal(*end_names(spec), r) for r in own_rows):
            spec = replace(spec, tied_head=True)  # stored twice, but held once
        weights, lora = Loader(spec, ops, reader, shares).load_all(), None
        keep_apart(spec, ops, shares, reader, weights)
        if adapters := self.checkpoint.adapters:
            [share] = shares  # only static shapes stack several, and they take no adapters
            changes = {each.name: each.changes for each in adapters}
            readers = {each.name: AdapterReader(each, reader.dtype) for each in adapters}
            lora = load_lora(spec, ops, share, (weights, reader), changes, readers)
        reader.close()
        return weights, lora

    def require_host_memory(self) -> None:
        """For a device whose memory is the host's. Every rank calls this, before any loads."""
        config, needed, shared = self.config, self._host_weight_bytes, self._shared_bytes
        is_hosts_first = self.group.share.rank == config.ranks_of(config.node_rank)[0]
        remedy = "use a smaller --dtype or --quantize int8."
        if is_hosts_first and shared is not None and needed * config.replicas > shared:
            raise Refusal(
                f"The weights need {size_text(needed * config.replicas)} for {config.replicas} "
                f"replicas, but {size_text(shared)} of memory is free for them. Lower --replicas, "
                f"give them more memory, or {remedy}"
            )
        if is_hosts_first and needed > (free := free_memory_bytes()):
            raise Refusal(
                f"The weights need {size_text(needed)}, but {size_text(free)} of memory is free. "
                f"Give the shard more memory, or {remedy}"
            )
        self.group.exchange(0)

    def plan_memory(
        self, can: Capabilities, free_bytes: int, needs: Needs | None = None
    ) -> MemoryPlan:
        """Every rank calls this. Rank 0 hands out the state, so its settings decide how much."""
        needs = needs or Needs.of(self.spec, self.config, can, self.checkpoint.dtype)
        plan = plan_memory(self.config, can, needs, min(self.group.exchange(free_bytes)))
        blocks, slots = (
            self.group.exchange(n)[0] for n in (plan.limits.num_blocks, plan.limits.num_slots)
        )
        return replace(plan, limits=replace(plan.limits, num_blocks=blocks, num_slots=slots))

    def free_host_bytes(self) -> int:
        """This process's part, on such a device. Every rank calls this, once it has its weights."""
        return_freed_memory()
        self.group.exchange(0)
        free = free_memory_bytes()
        if self._shared_bytes is not None:  # some of what is free is for slower replicas' weights
            free = min(free, self._shared_bytes - self._host_weight_bytes * self.config.replicas)
        return max(0, free) // self.config.num_host_processes

    def _with_sound_groups(self) -> ModelSpec:
        """Headers do not show whether the modules of one product order their groups alike."""
        spec, odd = self.spec, []
        for name, weight in (spec.weights() if spec.packings else {}).items():
            if not (packing := weight.packing):
                continue
            for rows in weight.entries:
                first, *others = {self.reader.groups(m + weight.suffix) for m in dict(rows)}
                if others or max(first, default=-1) >= packing.listed:
                    odd.append(name)
        if odd:
            log.warning(
                "These weights are widened, and take more memory than was stated, since their "
                "g_idx differ from their neighbours' or from what desc_act says: %s.",
                some([*dict.fromkeys(odd)]),
            )
        return replace(spec, packings={n: p for n, p in spec.packings.items() if n not in odd})

    @property
    def _host_weight_bytes(self) -> int:
        """Of one replica."""
        return self.checkpoint.weight_bytes * self.config.num_parts // self.config.num_nodes

    @cached_property
    def _shared_bytes(self) -> int | None:
        """As it was before this rank loaded its weights."""
        return shared_memory_bytes(self.config.num_host_processes)


@dataclass(frozen=True)
class Device:
    name: str  # begins with the kind: "cpu (avx2, 8 threads)"
    executor: Executor  # for rank 0
    capabilities: Capabilities
    memory: MemoryPlan
    follow: Callable[[Step], None] | None = None  # how any other rank runs a step
