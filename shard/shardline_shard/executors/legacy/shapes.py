"""Choose the slots and lengths that transformers-neuronx compiles. This imports no torch."""

import math
from dataclasses import dataclass, replace

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.limits import Limits
from shardline_shard.base.states import Paged, StateLayout
from shardline_shard.checkpoint.entries import FLOAT_BYTES
from shardline_shard.checkpoint.legacy_support import llama_layer, longest_sequence
from shardline_shard.checkpoint.record import size_text
from shardline_shard.executors.memory import Needs, plan_memory
from shardline_shard.model.layers.attention import Attention
from shardline_shard.model.spec import ModelSpec

CORE_BYTES = 16 * 2**30  # on inf2 and on trn1
# A prompt is one graph, and every slot has room for the longest, so a whole context is opt-in.
DEFAULT_TOTAL_TOKENS = 4096
DEFAULT_OUTPUT_TOKENS = 1024  # after a --max-input-tokens that outgrows the above
LEAST_BUCKET = 128
GROWTH = 4  # from each bucket to the next


@dataclass(frozen=True)
class Shapes:
    limits: Limits  # a block is one of the library's slots
    weight_bytes: int  # on each core
    kv_bytes: int  # on each core

    @property
    def buckets(self) -> list[int]:
        """Prefill needs the largest too: a resumed request is a prompt of nearly that length."""
        total = self.limits.max_total_tokens
        sizes = (LEAST_BUCKET * GROWTH**power for power in range(total.bit_length()))
        return [*(size for size in sizes if size < total), total]

    @property
    def num_graphs(self) -> int:
        return 2 * len(self.buckets)


def choose_shapes(config: ShardConfig, spec: ModelSpec, dtype: str) -> Shapes:
    """A length or a batch size that was not given shrinks to fit. One that was is refused."""
    attention, cores = llama_layer(spec)[0], config.num_parts
    kv = Paged(_own_kv_heads(attention, cores), attention.head_dim)
    token_bytes = StateLayout.of([kv] * len(spec.layers)).block_bytes(1, FLOAT_BYTES[dtype])
    weight_bytes = _weight_bytes(config, spec, FLOAT_BYTES[dtype], 2 * kv.kv_heads * kv.head_dim)
    room = max(0, int((CORE_BYTES - weight_bytes) * config.kind.kv_share)) // token_bytes

    least_slots, prompt = config.max_batch_size or 1, config.max_input_tokens or 1
    total = config.max_total_tokens or min(
        longest_sequence(spec),
        max(DEFAULT_TOTAL_TOKENS, prompt + DEFAULT_OUTPUT_TOKENS),
        max(prompt + 1, config.max_batch_total_tokens or room // least_slots),
    )
    if config.max_batch_total_tokens:
        least_slots = min(least_slots, max(1, config.max_batch_total_tokens // total))
    if least_slots * total > room:
        remedies = [
            (f"set --max-batch-size to {room // total}", room >= total),
            (f"set --max-total-tokens to {room // least_slots}", room >= 2 * least_slots),
            ("use --quantize int8", not config.int8),
            ("raise --num-shard", True),
        ]
        raise Refusal(
            f"Each core has {size_text(CORE_BYTES)}, and its part of the weights takes "
            f"{size_text(weight_bytes)}. That leaves KV for {room} tokens, too few for "
            f"{least_slots} x {total}. To fit, {', or '.join(r for r, can in remedies if can)}."
        )
    config, can = replace(config, max_total_tokens=total), replace(config.kind, block_size=total)
    memory = plan_memory(config, can, Needs(total, total * token_bytes), CORE_BYTES - weight_bytes)
    return Shapes(memory.limits, weight_bytes, memory.state_bytes)


def _own_kv_heads(attention: Attention, cores: int) -> int:
    """Where the library finds no even split, it gives each query head a copy of its KV head."""
    own_heads = math.ceil(attention.heads / cores)
    if attention.kv_heads % cores == 0:
        return attention.kv_heads // cores
    is_one_group = own_heads * attention.kv_heads == attention.heads
    return 1 if cores % attention.kv_heads == 0 or is_one_group else own_heads


def _weight_bytes(config: ShardConfig, spec: ModelSpec, value_bytes: int, kv_width: int) -> int:
    """The embedding stays on the host, and the head is never quantised."""
    (attention, mlp), cores = llama_layer(spec), config.num_parts
    query_width = math.ceil(attention.heads / cores) * attention.head_dim
    layer_rows = 2 * query_width + kv_width + 3 * math.ceil(mlp.size / cores)
    layers = len(spec.layers) * layer_rows * (1 if config.int8 else value_bytes)
    return spec.hidden_size * (layers + math.ceil(spec.vocab_size / cores) * value_bytes)
