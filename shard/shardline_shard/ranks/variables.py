"""The variables in which the ranks of one shard differ."""

from collections.abc import Mapping

from shardline_shard.base.config import ShardConfig


def rank_variables(config: ShardConfig, rank: int, first: Mapping[str, str]) -> dict[str, str]:
    """`first` is the environment of the shard's first process on this host.

    A Neuron rank sees only its own core, and a shard's cores are consecutive. The ranks on GPUs all
    see the same devices.
    """
    first_core = first.get("NEURON_RT_VISIBLE_CORES", "")
    if config.device != "neuron" or not first_core.isdecimal():
        return {}
    own_ranks = config.ranks_of(config.node_rank)
    local_rank = own_ranks.index(rank)
    return {
        "NEURON_RT_VISIBLE_CORES": str(int(first_core) + local_rank),
        "NEURON_PJRT_PROCESS_INDEX": str(rank),
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": ",".join("1" * config.num_ranks),
        "PJRT_LOCAL_PROCESS_RANK": str(local_rank),
        "PJRT_LOCAL_PROCESS_COUNT": str(len(own_ranks)),
    }
