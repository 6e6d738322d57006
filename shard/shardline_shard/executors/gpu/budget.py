"""What a step needs of a GPU's memory, and what that leaves for KV. This imports no torch."""

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.kinds import KV_SHARE_OF_DEVICE_MEMORY
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.spec import ModelSpec

DEFAULT_PREFILL_TOKENS = 2048  # enough for a GPU's products to reach full speed
LOGIT_ROWS = 128
SCRATCH_BYTES = 2**29  # for libraries, graphs, and the stretches that plain torch works in
BYTES_PER_LOGIT = 24  # with the copies that sampling makes
PLAIN_COPIES = 3  # plain attention copies one layer's part of a sequence's KV, and widens it


def step_bytes(config: ShardConfig, spec: ModelSpec, share: Share) -> int:
    """Of the largest step's own tensors."""
    prompt_tokens = config.max_batch_prefill_tokens or DEFAULT_PREFILL_TOKENS
    if not config.prefill_chunking:
        longest = config.max_input_tokens or config.max_total_tokens or spec.context_length
        prompt_tokens = max(prompt_tokens, longest)
    return max(
        _activation_bytes(spec, share, prompt_tokens + config.batch_size),
        LOGIT_ROWS * spec.vocab_size * BYTES_PER_LOGIT,
    )


def kv_blocks(free_bytes: int, needed_bytes: int, block_bytes: int, copy_bytes: int) -> int:
    """A step needs `needed_bytes`, and `copy_bytes` more for each block that it reads."""
    by_share = int(free_bytes * KV_SHARE_OF_DEVICE_MEMORY) // block_bytes
    return min(by_share, (free_bytes - needed_bytes) // (block_bytes + copy_bytes))


def _activation_bytes(spec: ModelSpec, share: Share, num_tokens: int) -> int:
    """A generous estimate of the most that one layer holds at a time."""
    widths = []
    for layer in spec.layers:
        own = share.attention(layer.attention)
        qkv = (own.heads + 2 * own.kv_heads) * own.head_dim
        widths.append(max(4 * qkv, 4 * share.of(layer.mlp_size).size))
    return num_tokens * 4 * (4 * spec.hidden_size + max(widths))
