"""Decide how many ways each shard is split over the visible accelerators."""

from dataclasses import replace

from shardline.arguments import UsageError
from shardline.hardware.variables import TPU_BOUNDS
from shardline.hardware.visibility import Visible
from shardline_shard.base.config import ShardConfig

# The groups of cores that the Neuron runtime can join.
NEURON_GROUPS = {"inf2": (1, 2, 4, 8, 12, 24), "trn1": (1, 2, 8, 16, 32)}


def group_sizes(devices: Visible) -> list[int]:
    """How many of a host's devices one shard may take, in rising order."""
    hardware, sizes = devices.hardware, range(1, len(devices.ids) + 1)
    allowed = TPU_BOUNDS if hardware.kind == "tpu" else NEURON_GROUPS.get(hardware.model, sizes)
    return [size for size in sizes if size in allowed]


def split(config: ShardConfig, devices: Visible | None, exported_cores: int = 0) -> ShardConfig:
    """With `num_shard` filled in, if there are accelerators. Replicas divide them evenly."""
    if config.kind.one_process and config.num_nodes > 1:
        raise UsageError(
            f"With --device {config.device} one process drives a shard's devices, so it cannot "
            "span hosts. Leave out --num-nodes, and put a router before one shard on each host."
        )
    if devices is not None:
        config = replace(config, num_shard=_own(config, devices, exported_cores) * config.num_nodes)
    if config.sharded and config.num_parts == 1:
        raise UsageError(
            "--sharded is true, which needs 2 or more accelerators for each shard, or on a CPU a "
            f"--num-shard of 2 or more. This host has {devices or 'no accelerator in use'}."
        )
    return config


def describe(config: ShardConfig, devices: Visible) -> str:
    used = config.replicas * config.num_parts // config.num_nodes
    shards = f"{config.replicas} shard{'s' * (config.replicas > 1)}"
    ways = f"split {config.num_parts} ways" if config.num_parts > 1 else "on one device"
    hosts = f" over {config.num_nodes} hosts" * (config.num_nodes > 1)
    idle = f"; {len(devices.ids) - used} left idle" * (used < len(devices.ids))
    each = ", each" * (config.replicas > 1)
    return f"{shards}{each} {ways}{hosts}, with --device {config.device} on {devices}{idle}"


def _own(config: ShardConfig, devices: Visible, exported_cores: int) -> int:
    """The devices of this host that one shard takes."""
    sizes, count = group_sizes(devices), len(devices.ids)
    if config.num_shard is None and config.sharded is not False and config.replicas <= count:
        fitting = [size for size in sizes if size * config.replicas <= count]
        return exported_cores if exported_cores in fitting else fitting[-1]

    own = config.num_parts // config.num_nodes
    if own * config.replicas > count:
        raise UsageError(
            f"{config.replicas} shard(s) of {own} device(s) need {own * config.replicas}, but this "
            f"host has {devices}. Lower --num-shard or --replicas."
        )
    if own not in sizes:
        raise UsageError(
            f"{devices} cannot form a group of {own}, only of {', '.join(map(str, sizes))}. Change "
            "--num-shard."
        )
    return own
