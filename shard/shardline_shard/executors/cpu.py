"""The back end of --device cpu."""

from dataclasses import replace

import torch

from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.eager import DecoderExecutor
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.cpu.ops import CpuOps
from shardline_shard.ops.cpu.select import keep_to_own_node, select_ops, set_threads


def load(loading: Loading) -> Device:
    config, spec, group = loading.config, loading.spec, loading.group
    set_threads(config)
    keep_to_own_node(config, group.share.rank)
    loading.require_host_memory()
    ops = select_ops(config, loading.reader.dtype)
    group.require_agreement(ops.block_size, "set of CPU kernels (see ATEN_CPU_CAPABILITY)")
    held = loading.hold(ops, [group.share])

    can = loading.capabilities
    if isinstance(ops, CpuOps):
        can = replace(
            can, batch_invariant=True, block_size=ops.block_size, value_lanes=ops.block_size
        )
    memory = loading.plan_memory(can, loading.free_host_bytes())
    counts = memory.limits.num_blocks, memory.limits.num_slots
    decoder = Decoder(spec, ops, held.weights, held.lora, group, *counts)
    ranks = f"{config.num_ranks} ranks of " * (config.num_ranks > 1)
    name = f"cpu ({ops.name}, {ranks}{torch.get_num_threads()} threads)"
    executor = DecoderExecutor(decoder, held, loading.chooser)
    return Device(name, executor, can, memory, executor.follow, held)
