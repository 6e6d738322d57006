"""What start-up gives a device's back end, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.host import free_memory_bytes, return_freed_memory, shared_memory_bytes
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.phases import Phase
from shardline_shard.base.plan import Executor, Step
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import size_text
from shardline_shard.executors.holdings import Holdings
from shardline_shard.executors.memory import MemoryPlan, Needs, plan_memory
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.chooser import Chooser


@dataclass(frozen=True)
class Loading:
    """Each rank has one."""

    config: ShardConfig
    checkpoint: Checkpoint
    reader: Reader
    group: Group
    chooser: Chooser
    enter: Callable[[Phase, str], None]  # reports progress, and restarts the phase's deadline

    @property
    def spec(self) -> ModelSpec:
        assert isinstance(self.checkpoint.model, ModelSpec)
        return self.checkpoint.model

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.config.kind, kv_variant=self.spec.kv_variant)

    @property
    def kv_dtype(self) -> torch.dtype:
        own = self.config.kv_cache_dtype
        return getattr(torch, own.replace("fp", "float")) if own else self.reader.dtype

    def hold(self, ops: Ops, shares: Sequence[Share]) -> Holdings:
        """Load the weights and the adapters."""
        return Holdings(self.config, self.checkpoint, self.reader, ops, shares)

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
    holdings: Holdings | None = None  # on our own decoder
    enter_thread: Callable[[], object] = lambda: None  # for any other that puts tensors on it
