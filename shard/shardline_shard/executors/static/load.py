"""Load a model on a static device, and compile every bucket."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.phases import Phase
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.library import one_line
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.memory import left_by_weights
from shardline_shard.executors.static.buckets import Bucket, buckets_for, sampler_buckets
from shardline_shard.executors.static.executor import Compiled, StaticExecutor, check_choices
from shardline_shard.executors.static.graph import Graph
from shardline_shard.executors.static.sampling import SamplerGraph
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.store import Store

log = logging.getLogger(__name__)


class Runtime(Protocol):
    """A vendor's way to hold tensors and run graphs."""

    name: str
    shares: Sequence[Share]  # one for each device that this process drives
    memory_bytes: int  # of each
    least_pool_bytes: int  # on each device: layers share tensors of state of at least this size

    def place(self, values: Tensor, split_axis: int | None) -> Tensor: ...

    def fetch(self, values: Tensor, split_axis: int | None) -> Tensor:
        """Back to the host, with no graph."""

    def collectives(self, store: Store, dtype: torch.dtype) -> Group:
        """Those that are traced into the graphs."""

    def prepare(self, graph: Graph, buckets: Sequence[Bucket]) -> None:
        """Whatever is best done for all buckets at once, before `compile` is called for each."""

    def compile(self, graph: Graph | SamplerGraph, bucket: Bucket) -> tuple[Compiled, bool]:
        """The result keeps the store's caches up to date, and sends any of its inputs that are on
        the host. Also says whether it was cached."""


def load_static(loading: Loading, runtime: Runtime) -> Device:
    config, spec, group, shares = loading.config, loading.spec, loading.group, runtime.shares
    store = Store(runtime.place, runtime.fetch)
    dtype, pool_bytes = loading.reader.dtype, runtime.least_pool_bytes
    ops = StaticOps(store, dtype, len(shares), config.int8, pool_bytes, loading.kv_dtype)

    # From sizes alone, and not from what is free: the count is part of each graph's shape.
    left = left_by_weights(runtime.memory_bytes, loading.checkpoint.weight_bytes)
    limits = (memory := loading.plan_memory(loading.capabilities, left)).limits
    buckets = buckets_for(limits)
    group.require_agreement(hash((*buckets,)), "set of limits")
    buckets += sampler_buckets(limits)

    held, spelled = loading.hold(ops, shares), loading.chooser.spelled_mask
    inner, mask = runtime.collectives(store, dtype), torch.from_numpy(spelled)
    graph = Graph(spec, store, ops, held.weights, shares, inner, limits, mask, held.lora)

    def place(values: Tensor) -> Tensor:
        return runtime.place(values, None)

    runtime.prepare(graph, buckets)
    compiled, num_cached = {}, 0
    for count, bucket in enumerate(buckets, 1):
        loading.enter(Phase.COMPILING, f"graph {count} of {len(buckets)}, {bucket}")
        try:
            compiled[bucket], was_cached = runtime.compile(graph.of(bucket), bucket)
            inputs = graph.of(bucket).inputs(bucket)  # a first run loads it
            results = compiled[bucket]([*inputs[:2], *map(place, inputs[2:])])
            if bucket.stage != "penalise":
                check_choices(bucket, results, spelled)
        except RuntimeError as error:
            log.exception("The compiler or the runtime failed")
            raise Refusal(
                f"The graph {bucket} could not be compiled and run: {one_line(error)}. If memory "
                "ran out, lower --max-total-tokens, --max-batch-size or --max-batch-total-tokens."
            ) from None
        num_cached += was_cached
    log.info("  Compiled %d graphs, and found %d in the cache", count - num_cached, num_cached)

    executor = StaticExecutor(graph, held, compiled, group, loading.chooser, place)
    can = replace(loading.capabilities, most_decode_rows=limits.max_batch_size)
    return Device(runtime.name, executor, can, memory, executor.follow, held)
