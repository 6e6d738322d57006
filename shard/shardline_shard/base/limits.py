"""The limits that the engine keeps within. executors/memory.py derives them."""

from dataclasses import dataclass

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal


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
    max_loras: int = 2**31  # that one step can mix
    # With windows, how many blocks' worth of tokens each one holds while requests are long.
    block_worth: float = 1

    @property
    def max_batch_total_tokens(self) -> int:
        return self.as_tokens(self.num_blocks)

    @property
    def num_blocks_each(self) -> int:
        """For each table, however short the requests are."""
        return max(1, self.num_blocks // len(self.windows))

    @property
    def assured_tokens(self) -> int:
        """What fits however short the requests are, or else the one longest request."""
        return max(self.num_blocks_each * self.block_size, self.max_total_tokens)

    def as_tokens(self, num_blocks: int) -> int:
        return round(num_blocks * self.block_worth * self.block_size)

    def blocks_held(self, length: int, step_tokens: int, num_shared: int = 0) -> int:
        """The most that a sequence holds at a time, beside its first `num_shared` in each table."""
        own = blocks_for(length, self.block_size) - num_shared
        return sum(
            min(own, blocks_for(window + step_tokens, self.block_size) + 1) if window else own
            for window in self.windows
        )


def blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def check_lengths(config: ShardConfig, context_length: int) -> None:
    """Refuse what is wrong whatever the memory, before any weight is loaded."""
    if config.max_total_tokens is not None and config.max_total_tokens > context_length:
        raise Refusal(
            f"--max-total-tokens is {config.max_total_tokens}, but the model's context is "
            f"{context_length} tokens. Set it to {context_length} or less."
        )
    check_input(config, config.max_total_tokens or context_length)


def check_input(config: ShardConfig, total: int) -> None:
    if config.max_input_tokens is not None and config.max_input_tokens >= total:
        raise Refusal(
            f"--max-input-tokens is {config.max_input_tokens}, which leaves no room for output: "
            f"a request can hold {total} tokens in all. Set it to {total - 1} or less."
        )
