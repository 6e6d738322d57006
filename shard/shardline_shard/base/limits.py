"""Derive the engine's limits from the settings, the model and the memory."""

from dataclasses import dataclass

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal

# Enough for a CPU's matrix products to reach full speed, and few enough that running streams
# wait only a fraction of a second for a step of a small model.
DEFAULT_PREFILL_TOKENS = 256


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_size: int
    num_blocks: int
    block_size: int
    max_outputs_ahead: int = 32
    max_draft_tokens: int = 0
    windows: tuple[int | None, ...] = (None,)  # as in the model's StateLayout
    num_slots: int = 0  # of recurrent state; none if the model has no such layer

    @property
    def max_batch_total_tokens(self) -> int:
        return self.num_blocks * self.block_size


def blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def check_lengths(config: ShardConfig, context_length: int) -> None:
    """Refuse what is wrong whatever the memory, before any weight is loaded."""
    if config.max_total_tokens is not None and config.max_total_tokens > context_length:
        raise Refusal(
            f"--max-total-tokens is {config.max_total_tokens}, but the model's context is "
            f"{context_length} tokens. Set it to {context_length} or less."
        )
    _check_input(config, config.max_total_tokens or context_length)


def derive_limits(
    config: ShardConfig, context_length: int, block_size: int, affordable_blocks: int
) -> Limits:
    """`affordable_blocks` is how many KV blocks the device has memory for."""
    room = affordable_blocks * block_size
    # A power of two, so that replicas whose free memory differs a little still have equal limits.
    steady = 2 ** room.bit_length() // 2
    if steady <= (config.max_input_tokens or 0):
        steady = room
    total = config.max_total_tokens or min(
        context_length, steady, config.max_batch_total_tokens or room
    )
    if room < max(total, 2):
        remedy = f"set --max-total-tokens to {room} or less" if room else "use a smaller model"
        raise Refusal(
            f"After the weights there is memory for {room} tokens of KV cache, which is too few "
            f"for one request. Give the shard more memory, or {remedy}."
        )
    _check_input(config, total)

    one_request = blocks_for(total, block_size)
    num_blocks = min(affordable_blocks, one_request * config.batch_size)
    if config.max_batch_total_tokens is not None:
        num_blocks = min(num_blocks, max(one_request, config.max_batch_total_tokens // block_size))
    return Limits(
        max_input_tokens=config.max_input_tokens or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=config.max_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS,
        max_batch_size=config.batch_size,
        num_blocks=num_blocks,
        block_size=block_size,
        max_draft_tokens=config.speculate,
    )


def _check_input(config: ShardConfig, total: int) -> None:
    if config.max_input_tokens is not None and config.max_input_tokens >= total:
        raise Refusal(
            f"--max-input-tokens is {config.max_input_tokens}, which leaves no room for output: "
            f"a request can hold {total} tokens in all. Set it to {total - 1} or less."
        )
