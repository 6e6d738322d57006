"""Choose the ops for this machine's CPU."""

import logging
import os

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.cores import divide, numa_nodes
from shardline_shard.base.host import usable_cores
from shardline_shard.ops.cpu.library import library_path, load_library, supported_sets
from shardline_shard.ops.cpu.ops import CpuOps
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.plain import PlainOps

log = logging.getLogger(__name__)


def set_threads(config: ShardConfig) -> int:
    """Call this on the thread that will run the steps: torch keeps a thread count for each."""
    ranks = len(config.ranks_of(config.node_rank))
    own_cores = len(os.sched_getaffinity(0))  # a replica's, which its ranks divide
    cores = usable_cores(own_cores * config.replicas) // config.replicas
    torch.set_num_threads(max(1, min(torch.get_num_threads(), cores) // ranks))
    return torch.get_num_threads()


def keep_to_own_node(config: ShardConfig, rank: int) -> None:
    """For this thread and those that it starts, if the replica has several NUMA nodes and ranks."""
    ranks, allowed = config.ranks_of(config.node_rank), os.sched_getaffinity(0)
    if len(nodes := numa_nodes(allowed)) > 1 and len(ranks) <= len(allowed):
        os.sched_setaffinity(0, own := divide(nodes, len(ranks))[ranks.index(rank)])
        torch.set_num_threads(min(torch.get_num_threads(), len(own)))


def select_ops(config: ShardConfig, dtype: torch.dtype) -> Ops:
    threads, quantise = torch.get_num_threads(), config.int8
    if config.disable_custom_kernels:
        return PlainOps(dtype, quantise=quantise)
    sets = supported_sets()
    for instruction_set in sets:
        if path := library_path(instruction_set):
            return CpuOps(load_library(path), instruction_set, dtype, threads, quantise=quantise)
    log.warning(
        "Running plain torch, which is slower: %s.",
        "the CPU kernels were not compiled; install gcc or clang, then reinstall Shardline"
        if sets
        else "the CPU kernels need AVX2 or a 64-bit Arm CPU",
    )
    return PlainOps(dtype, quantise=quantise)
