"""Use float16 on a GPU that has no bfloat16."""

from dataclasses import replace

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.record import Decision, Record
from shardline_shard.ops.gpu.runtime import VENDORS, open_gpu


def lacks_bfloat16(config: ShardConfig, group: Group) -> bool:
    """On any rank. Each calls this before the download, so a GPU that will not do costs none."""
    if config.device not in VENDORS:
        return False
    gpu = open_gpu(config, group.share.rank)
    if config.dtype == "bfloat16" and not gpu.has_bfloat16:
        raise Refusal(
            f"--dtype is bfloat16, which {gpu.name} does not have: that takes compute capability "
            "8.0. Use --dtype float16, or float32 for a model that overflows in float16."
        )
    return not all(group.exchange(int(gpu.has_bfloat16)))


def without_bfloat16(checkpoint: Checkpoint, record: Record) -> Checkpoint:
    if checkpoint.dtype != "bfloat16":
        return checkpoint
    decision = Decision("dtype", "float16", "the weights are bfloat16, which the GPU does not have")
    record[:] = [decision if each.topic == "dtype" else each for each in record]
    return replace(checkpoint, dtype="float16")
