"""The variables that confine a shard to its own accelerators."""

import math
import re
from collections.abc import Mapping, Sequence

from shardline.hardware.discovery import Hardware
from shardline_shard.base.config import ShardConfig
from shardline_shard.ranks.variables import rank_variables

TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # by the number of chips
# How Google names a slice: v4 and v5p count two cores for each chip.
TPU_TYPES = {"v4": ("v4", 2), "v5p": ("v5p", 2), "v5e": ("v5litepod", 1), "v6e": ("v6e", 1)}


def shard_variables(
    config: ShardConfig,
    hardware: Hardware,
    ids: Sequence[str],
    port: int,
    environment: Mapping[str, str],
) -> dict[str, str]:
    """For the shard's first process on this host. `ids` and `port` are the shard's alone."""
    if config.device == "cuda":
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids)}
    if config.device == "xpu":
        return {"ZE_AFFINITY_MASK": ",".join(ids)}
    if config.device == "tpu":
        return _tpu(hardware, ids, port, environment)

    meeting = f"localhost:{port}"
    if config.num_nodes > 1:  # all hosts must come to the same one
        agreed = f"{config.master_addr}:{config.master_port + 1}"
        meeting = environment.get("NEURON_RT_ROOT_COMM_ID") or agreed
    shared = {"NEURON_RT_ROOT_COMM_ID": meeting}
    if config.kind.one_process:
        return shared | {"NEURON_RT_VISIBLE_CORES": "-".join(dict.fromkeys((ids[0], ids[-1])))}
    shared |= {"PJRT_DEVICE": "NEURON", "NEURON_RT_VISIBLE_CORES": ids[0]}
    return shared | rank_variables(config, config.ranks_of(config.node_rank)[0], shared)


def _tpu(
    hardware: Hardware, ids: Sequence[str], port: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """The process is a slice of its own, whatever slice the host is part of."""
    bounds = environment.get("TPU_CHIPS_PER_HOST_BOUNDS", "")  # some hosts are 4 x 2
    if not bounds or math.prod(map(int, re.findall(r"\d+", bounds))) != len(ids):
        bounds = TPU_BOUNDS[len(ids)]
    variables = {
        "PJRT_DEVICE": "TPU",
        "TPU_VISIBLE_CHIPS": ",".join(ids),
        # libtpu has two names for each of these, and GKE sets the older.
        **dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), bounds),
        **dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"), "1,1,1"),
        **dict.fromkeys(("CLOUD_TPU_TASK_ID", "TPU_WORKER_ID"), "0"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        "TPU_SKIP_MDS_QUERY": "1",
    }
    if hardware.model:
        family, per_chip = TPU_TYPES[hardware.model]
        variables["TPU_ACCELERATOR_TYPE"] = f"{family}-{hardware.count * per_chip}"
    if len(ids) < hardware.count:
        variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    return variables
