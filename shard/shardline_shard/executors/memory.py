"""The one memory plan, of every back end and of `shardline check`. This imports no torch."""

from bisect import bisect
from dataclasses import dataclass, replace

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.limits import Limits, blocks_for, check_input
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.entries import FLOAT_BYTES
from shardline_shard.checkpoint.record import size_text
from shardline_shard.model.layers.experts import Experts
from shardline_shard.model.spec import ModelSpec

SAMPLER_BYTES = 4096  # for each id, on a GPU
# With the copies that sampling makes: in torch's calls, and with the Triton kernel.
BYTES_PER_LOGIT, FUSED_BYTES_PER_LOGIT = 32, 16
TYPICAL_TOKENS = 512  # that a running request holds
PLAIN_COPIES = 3  # plain attention copies one layer's part of a sequence's KV, and widens it
USEFUL_TOKENS = 4096  # of KV, which recurrent state leaves room for unless a length is given
LEAST_STEP_TOKENS = 256  # that a window has room for, since the self-check chooses its own chunks


@dataclass(frozen=True)
class Needs:
    """What a model takes of each device, beside its weights."""

    context_length: int
    block_bytes: int
    windows: tuple[int | None, ...] = (None,)
    slot_bytes: int = 0
    step_bytes: int = 0  # the largest step's own tensors
    copy_bytes: int = 0  # more of those, for each block that a step reads

    @classmethod
    def of(cls, spec: ModelSpec, config: ShardConfig, can: Capabilities, dtype: str) -> "Needs":
        share = Share(0, config.num_parts)
        layout = spec.states(share)
        value_bytes = 1 if config.kv_cache_dtype else FLOAT_BYTES[dtype]
        block_bytes = layout.block_bytes(can.block_size, value_bytes, can.value_lanes)
        needs = cls(spec.context_length, max(1, block_bytes), layout.windows, layout.slot_bytes)
        if not can.scratch_bytes:
            return needs
        is_plain = config.disable_custom_kernels or not config.use_flash_attention
        copies = (PLAIN_COPIES + 2 * bool(config.kv_cache_dtype)) * is_plain
        copy_bytes = copies * block_bytes // max(1, len(layout.caches))
        return replace(needs, step_bytes=_step_bytes(spec, config, share), copy_bytes=copy_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    state_bytes: int  # KV and recurrent state, on each device


def left_by_weights(device_bytes: int, weight_bytes: int) -> int:
    if weight_bytes >= device_bytes:
        raise Refusal(
            f"The weights need {size_text(weight_bytes)} on each device, where "
            f"{size_text(device_bytes)} may be used. Raise --num-shard, or use --quantize int8."
        )
    return device_bytes - weight_bytes


def plan_memory(
    config: ShardConfig, can: Capabilities, needs: Needs, free_bytes: int
) -> MemoryPlan:
    """`free_bytes` is what the weights leave on each device. Raises Refusal if it is too little."""
    if free_bytes < (working_bytes := needs.step_bytes + can.scratch_bytes):
        raise Refusal(
            f"The weights leave {size_text(free_bytes)} on each device, and a step needs about "
            f"{size_text(working_bytes)}, before any KV cache. {ways_to_make_room(config)}"
        )
    limits = Limits(
        max_input_tokens=0,
        max_total_tokens=0,
        max_batch_prefill_tokens=config.max_batch_prefill_tokens or can.default_prefill_tokens,
        max_batch_size=config.batch_size,
        num_blocks=0,
        block_size=can.block_size,
        max_draft_tokens=config.speculate,
        windows=needs.windows,
        max_loras=config.num_lora_slots,
    )
    budget = min(int(free_bytes * can.kv_share), free_bytes - working_bytes)
    if needs.slot_bytes:
        limits = _with_slots(limits, config, can, needs, budget)
    slots_bytes = (limits.num_slots + can.num_spares) * needs.slot_bytes
    readable = (free_bytes - working_bytes - slots_bytes) // (needs.block_bytes + needs.copy_bytes)
    affordable = min((budget - slots_bytes) // needs.block_bytes, readable) - can.num_spares
    limits = _with_blocks(limits, config, can, needs.context_length, max(0, affordable))
    if can.static_shapes and not (can.fixed_slots or config.max_batch_size):
        # Each size costs graphs, so there are none for more requests than the KV would hold.
        typical = min(TYPICAL_TOKENS, limits.max_total_tokens)
        fitting = 2 ** max(1, limits.assured_tokens // typical).bit_length() // 2
        limits = replace(limits, max_batch_size=min(limits.max_batch_size, max(16, fitting)))
    return MemoryPlan(
        limits, (limits.num_blocks + can.num_spares) * needs.block_bytes + slots_bytes
    )


def logit_rows(config: ShardConfig) -> int:
    """That exist at a time on a GPU."""
    is_plain = config.disable_custom_kernels
    return SAMPLER_BYTES // (BYTES_PER_LOGIT if is_plain else FUSED_BYTES_PER_LOGIT)


def ways_to_make_room(config: ShardConfig) -> str:
    flag = "--max-batch-prefill-tokens" if config.prefill_chunking else "--max-input-tokens"
    more = " raise --cuda-memory-fraction," * (config.cuda_memory_fraction < 1)
    return f"To make room, lower {flag},{more} or split the model over more GPUs."


def _with_slots(
    limits: Limits, config: ShardConfig, can: Capabilities, needs: Needs, budget: int
) -> Limits:
    """A slot for each request, and as many again for the prefix cache, in half of the memory."""
    length = config.max_total_tokens or max(USEFUL_TOKENS, (config.max_input_tokens or 0) + 1)
    longest = limits.blocks_held(min(length, needs.context_length), _step_tokens(limits, can))
    kv_bytes = (longest + can.num_spares) * needs.block_bytes
    least = (config.max_batch_size or 1) + 1  # a request that starts from a copy holds two
    if least > (most := (budget - kv_bytes) // needs.slot_bytes - can.num_spares):
        remedy = f"set --max-batch-size to {most - 1}" if most > 1 else "lower --max-total-tokens"
        raise Refusal(
            f"After the weights there is memory for {max(0, most - 1)} requests' recurrent state, "
            f"at {size_text(needs.slot_bytes)} each, and {least - 1} must fit. Give the shard more "
            f"memory, or {remedy}."
        )
    wanted = limits.max_batch_size + (max(limits.max_batch_size, 8) if can.reuses_prefixes else 1)
    count = max(least, min(wanted, most, budget // 2 // needs.slot_bytes))
    for_copies = max(1, count // 4 * can.reuses_prefixes)
    batch_size = config.max_batch_size or min(limits.max_batch_size, count - for_copies)
    return replace(limits, num_slots=count, max_batch_size=batch_size)


def _with_blocks(
    limits: Limits, config: ShardConfig, can: Capabilities, context_length: int, affordable: int
) -> Limits:
    size, step_tokens = limits.block_size, _step_tokens(limits, can)
    lengths = range(size, 2**40, size)
    room = size * bisect(lengths, affordable, key=lambda n: limits.blocks_held(n, step_tokens))
    # A power of two, so that replicas whose free memory differs a little still have equal limits.
    steady = 2 ** room.bit_length() // 2
    if steady <= (prompt := config.max_input_tokens or 0):
        steady = room
    usual = max(can.default_total_tokens, 2 * prompt)
    total = config.max_total_tokens or min(
        context_length, usual, steady, config.max_batch_total_tokens or room
    )
    if room < max(total, 2):
        remedy = f"set --max-total-tokens to {room} or less" if room else "use a smaller model"
        raise Refusal(
            f"After the weights there is memory for {room} tokens of KV cache, which is too few "
            f"for one request. Give the shard more memory, or {remedy}."
        )
    check_input(config, total)

    # The flag's tokens fit however short the requests are. Otherwise the longest ones are counted.
    whole, held = blocks_for(total, size), limits.blocks_held(total, step_tokens)
    most, useful = whole * limits.max_batch_size, held * limits.max_batch_size
    if config.max_batch_total_tokens is not None:
        most = min(most, max(whole, config.max_batch_total_tokens // size))
    num_blocks = min(affordable, useful, most * len(limits.windows))
    return replace(
        limits,
        max_input_tokens=config.max_input_tokens or total - 1,
        max_total_tokens=total,
        num_blocks=num_blocks,
        block_worth=min(whole / limits.blocks_held(total, 1), most / num_blocks),
    )


def _step_tokens(limits: Limits, can: Capabilities) -> int:
    longest = max(limits.max_batch_prefill_tokens, LEAST_STEP_TOKENS)
    return longest if can.chunks_prompts else 2**40


def _step_bytes(spec: ModelSpec, config: ShardConfig, share: Share) -> int:
    """A generous estimate of the most that one layer holds at a time, or the sampler."""
    num_tokens = config.max_batch_prefill_tokens or config.kind.default_prefill_tokens
    if not config.prefill_chunking:
        longest = config.max_input_tokens or config.max_total_tokens or spec.context_length
        num_tokens = max(num_tokens, longest)
    kinds = replace(spec, layers=tuple(set(spec.layers)))
    blocks = (getattr(b, "experts", b) for layer in kinds.layers for _, b in layer.blocks)
    chosen = max((each.routing.chosen for each in blocks if isinstance(each, Experts)), default=1)
    widest = max(
        weight.shape[0] * chosen // weight.stacked
        if ".experts_" in name and weight.stacked
        else weight.shape[0]
        for name, weight in kinds.weights(share).items()
        if "." in name
    )
    stream = 4 * (spec.hidden_size + len(spec.layers) * spec.per_layer_size)
    layer_bytes = (num_tokens + config.batch_size) * 4 * (stream + 2 * widest)
    return max(layer_bytes, spec.vocab_size * SAMPLER_BYTES)
