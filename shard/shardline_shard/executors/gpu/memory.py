"""How much of a GPU's memory is this process's, and what to say when that runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.packings import BY_FLAG
from shardline_shard.checkpoint.record import size_text
from shardline_shard.executors.memory import ways_to_make_room
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.gpu.runtime import Gpu, first_line


class Memory:
    def __init__(self, gpu: Gpu, config: ShardConfig) -> None:
        self._gpu = gpu
        self._config = config
        if gpu.device.type == "cuda":  # so that the allocator's cache stays within it too
            torch.cuda.set_per_process_memory_fraction(float(config.cuda_memory_fraction))

    def free_bytes(self) -> int:
        """What this process may still take."""
        runtime = self._gpu.runtime
        runtime.empty_cache()
        free, total = self._gpu.free_and_total_bytes()
        allowed = int(total * self._config.cuda_memory_fraction) - runtime.memory_reserved()
        return int(max(0, min(free, allowed)))

    def require(self, checkpoint: Checkpoint) -> None:
        weight_bytes, is_ours = checkpoint.weight_bytes, isinstance(checkpoint.model, ModelSpec)
        if weight_bytes <= (usable := self.free_bytes()):
            return
        config, gpu = self._config, self._gpu
        free, total = gpu.free_and_total_bytes()
        fraction = config.cuda_memory_fraction
        is_capped = total * fraction < free
        why = f"--cuda-memory-fraction {fraction:g} allows" if is_capped else "there is room for"
        remedies = {
            "raise --cuda-memory-fraction": is_capped and weight_bytes < free,
            "stop the other processes that use it": free < weight_bytes < total * fraction,
            "use --dtype float16": checkpoint.dtype == "float32" and not config.int8,
            "use --quantize int8": is_ours and not config.int8,
            "use --quantize int4": is_ours and config.int8 and config.quantize not in BY_FLAG,
            "split the model over more GPUs with --num-shard": is_ours,
            "use a GPU with more memory": not is_ours,
        }
        raise Refusal(
            f"The weights need {size_text(weight_bytes)} on GPU {gpu.device.index} ({gpu.name}), "
            f"but {why} {size_text(usable)} of its {size_text(total)}. To make them fit, "
            f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )


@contextmanager
def explaining_exhaustion(config: ShardConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(first_line(error).split(". ")[:2])
        raise Refusal(
            f"The GPU ran out of memory ({cause}). If no other process has taken it, lower "
            f"--max-batch-total-tokens. {ways_to_make_room(config)}"
        ) from None
