"""What a model takes of an instance, by the arithmetic that its back end uses as it loads."""

import math
from dataclasses import dataclass

from shardline.hardware.instances import Instance
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint import choosable
from shardline_shard.checkpoint.entries import FLOAT_BYTES
from shardline_shard.checkpoint.packings import held_on
from shardline_shard.checkpoint.record import size_text
from shardline_shard.executors.memory import MemoryPlan, Needs, left_by_weights, plan_memory
from shardline_shard.executors.static import buckets, compilers
from shardline_shard.model.spec import ModelSpec

# Allowances, not measurements: a shard's own libraries take 0.4 GB, and a vendor's runtime more.
PROCESS_BYTES = 1_500_000_000
ROUTER_BYTES = 200_000_000


@dataclass(frozen=True)
class Compiling:
    """What a start on Neuron takes of the host beyond its processes, unless its cache is full."""

    tracer_bytes: int  # given back before the compilers start
    compiler_bytes: int  # of each
    num_compilers: int  # at once
    host_bytes: int  # in all, at the most


@dataclass(frozen=True)
class Footprint:
    device_bytes: int  # that may be used, on each device
    weight_bytes: int  # on each device
    kv_bytes: int  # on each device
    host_bytes: int
    kv_tokens: int  # of each shard
    max_total_tokens: int
    max_batch_size: int
    num_graphs: int
    compiling: Compiling | None


def footprint(config: ShardConfig, spec: ModelSpec, instance: Instance) -> Footprint:
    """Raises Refusal if it does not fit. `config` has its device, split and dtype filled in."""
    assert config.dtype is not None
    share = config.cuda_memory_fraction if config.device == "cuda" else 1
    device_bytes = int(instance.device_bytes * share)
    if config.device == "neuron-legacy":
        weight_bytes, memory, num_graphs = _dense(config, spec, config.dtype)
    else:
        weight_bytes, memory, num_graphs = _paged(config, spec, config.dtype, device_bytes)
    limits, kv_bytes = memory.limits, memory.state_bytes

    host_bytes = _host_bytes(config, spec)
    if host_bytes > (instance.host_bytes or math.inf):
        raise Refusal(
            f"The processes need about {size_text(host_bytes)} of host memory, and {instance.name} "
            f"has {size_text(instance.host_bytes or 0)}."
        )
    return Footprint(
        device_bytes,
        weight_bytes,
        kv_bytes,
        host_bytes,
        limits.max_batch_total_tokens,
        limits.max_total_tokens,
        min(limits.max_batch_size, limits.num_blocks_each),
        num_graphs,
        _compiling(config, instance, host_bytes, weight_bytes + kv_bytes, num_graphs),
    )


def _compiling(
    config: ShardConfig, instance: Instance, host_bytes: int, core_bytes: int, num_graphs: int
) -> Compiling | None:
    """`core_bytes` is one core's weights and KV. Neuron hosts have more cores than compilers."""
    if instance.hardware.kind != "neuron" or instance.host_bytes is None:
        return None
    is_legacy, each = config.device == "neuron-legacy", compilers.HOST_BYTES_PER_COMPILER
    tracer_bytes, builders = (0, config.replicas) if is_legacy else (PROCESS_BYTES + core_bytes, 1)
    free_bytes = (instance.host_bytes - host_bytes) // builders
    count = builders * compilers.num_compilers(num_graphs, free_bytes)
    return Compiling(tracer_bytes, each, count, host_bytes + max(tracer_bytes, count * each))


def _paged(
    config: ShardConfig, spec: ModelSpec, dtype: str, device_bytes: int
) -> tuple[int, MemoryPlan, int]:
    share, value_bytes = Share(0, config.num_parts), FLOAT_BYTES[dtype]
    weights = held_on(config, spec).weights(share).values()
    weight_bytes = sum(each.loaded_bytes(value_bytes, config.int8) for each in weights)
    weight_bytes += choosable.loaded_bytes((), spec, config, dtype)
    left, can = left_by_weights(device_bytes, weight_bytes), config.kind
    memory = plan_memory(config, can, needs := Needs.of(spec, config, can, dtype), left)
    if can.static_shapes:
        graphs = buckets.buckets_for(memory.limits) + buckets.sampler_buckets(memory.limits)
        return weight_bytes, memory, len(graphs)
    sizes = {min(size, memory.limits.max_batch_size) for size in config.cuda_graphs if size}
    return weight_bytes, memory, 0 if needs.copy_bytes else len(sizes)  # plain attention has none


def _dense(config: ShardConfig, spec: ModelSpec, dtype: str) -> tuple[int, MemoryPlan, int]:
    """transformers-neuronx splits a model in its own way, and has a cache of batch x length."""
    from shardline_shard.checkpoint.legacy_support import require_support
    from shardline_shard.executors.legacy.shapes import choose_shapes

    require_support(config, spec)
    shapes = choose_shapes(config, spec, dtype)
    return shapes.weight_bytes, MemoryPlan(shapes.limits, shapes.kv_bytes), shapes.num_graphs


def _host_bytes(config: ShardConfig, spec: ModelSpec) -> int:
    """Weights pass through one at a time, and the self-check holds the largest as float32."""
    largest = max(math.prod(w.shape) // (w.stacked or 1) for w in spec.weights().values())
    return ROUTER_BYTES + config.num_host_processes * PROCESS_BYTES + config.replicas * 4 * largest
