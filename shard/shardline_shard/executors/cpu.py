"""The back end of --device cpu."""

from dataclasses import replace
from functools import partial

from shardline_shard.base.limits import derive_limits
from shardline_shard.base.plan import Capabilities
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.eager import DecoderExecutor, follow
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.cpu.select import select_ops, set_threads


def load(loading: Loading) -> Device:
    config, spec, group = loading.config, loading.spec, loading.group
    threads = set_threads(config)
    loading.require_host_memory()
    ops = select_ops(config, loading.reader.dtype)
    group.require_agreement(ops.block_size, "set of CPU kernels (see ATEN_CPU_CAPABILITY)")
    weights, lora = loading.weights(ops, [group.share])

    layout = spec.states(group.share)
    block_bytes = layout.block_bytes(ops.block_size, loading.reader.dtype.itemsize)
    affordable = min(group.exchange(loading.host_bytes_for_kv() // block_bytes))
    limits = derive_limits(config, spec.context_length, ops.block_size, affordable)
    limits = replace(limits, windows=layout.windows, num_slots=32 * bool(layout.slot_bytes))
    # Rank 0 hands out the blocks, so its settings decide how many there are.
    decoder = Decoder(
        spec, ops, weights, lora, group, group.exchange(limits.num_blocks)[0], limits.num_slots
    )
    ranks = f"{config.num_ranks} ranks of " * (config.num_ranks > 1)
    return Device(
        f"cpu ({ops.name}, {ranks}{threads} threads)",
        DecoderExecutor(decoder, loading.answerer),
        Capabilities(
            config.prefill_chunking,
            config.prefix_caching,
            ops.batch_invariant,
            spec.kv_variant,
            checks_drafts=True,
        ),
        limits,
        block_bytes * config.num_ranks,
        partial(follow, decoder),
    )
