"""The Triton kernels of attention, by the rules in kernels.py. attention.py calls them."""

# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from shardline_shard.ops.gpu.kernels import from_float8, to_float8


@triton.jit
def attend(
    query,  # [tokens, heads, HEAD_DIM]
    keys,  # [slots, KV_HEADS, HEAD_DIM]
    values,
    sinks,  # [heads], or None
    items,  # see steps.work
    table,
    out,  # [tokens, heads, VALUE_DIM]
    partials,  # [items, ROWS // GROUP, heads, VALUE_DIM], for those that are one part of several
    log_totals,  # the same but for the last axis: the weight of each part's result
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TURNED: tl.constexpr,  # if it is latent, room for the dimensions after the values; else 0
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    SOFT_CAP: tl.constexpr,  # 0 for none
    MANTISSA: tl.constexpr,  # bits, if the cache holds 8-bit floats; else 0
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One tile of tokens, on one KV head, over one part of the context.

    A row is one query head of one token, so a group of heads reads its keys once. All groups
    read the one head of a latent cache.
    """
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    item = items + 8 * number
    first_token = tl.load(item).to(tl.int64)
    count = tl.load(item + 1)
    first_position = tl.load(item + 2)
    own_blocks = table + tl.load(item + 3)
    start = tl.load(item + 4)
    end = tl.load(item + 5)

    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, DIMS)[None, :]
    is_real = (tokens < count)[:, None] & (dims < VALUE_DIM)
    rows = (first_token + tokens) * (KV_HEADS * GROUP) + heads
    q = tl.load(query + rows[:, None] * HEAD_DIM + dims, mask=is_real, other=0.0)
    if TURNED > 0:
        turned = VALUE_DIM + tl.arange(0, TURNED)[None, :]
        is_turned = (tokens < count)[:, None] & (turned < HEAD_DIM)

    best = tl.full([ROWS], -1e30, tl.float32)  # finite, for a row that has seen no key yet
    total = tl.full([ROWS], 0, tl.float32)
    if sinks is not None:  # one more score in the first part, with no value
        is_first = tl.load(item + 6) == 0
        best = tl.where(is_first, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(is_first, 1.0, total)
    mixed = tl.full([ROWS, DIMS], 0, tl.float32)
    for at in range(start, end, KEYS):
        context = at + tl.arange(0, KEYS)
        block = tl.load(own_blocks + context // BLOCK_SIZE, mask=context < end, other=0)
        slots = block.to(tl.int64) * BLOCK_SIZE + context % BLOCK_SIZE
        if TURNED == 0:
            slots = slots * KV_HEADS + kv_head
        places = slots[:, None] * HEAD_DIM
        # What lies past the end may be NaN, which a weight of 0 would not cancel.
        is_written = (context < end)[:, None]
        k = tl.load(keys + places + dims, mask=is_written & (dims < VALUE_DIM), other=0)
        k = from_float8(k, MANTISSA).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TURNED > 0:
            v = k
            # Read anew each time, or it would hold shared memory that a T4 does not have.
            own_turned = query + rows[:, None] * HEAD_DIM + turned
            turned_q = tl.load(own_turned, mask=is_turned, other=0.0, volatile=True)
            turned_k = tl.load(keys + places + turned, is_written & (turned < HEAD_DIM), other=0)
            turned_k = from_float8(turned_k, MANTISSA).to(q.dtype)
            scores = tl.dot(turned_q, tl.trans(turned_k), scores, input_precision="ieee")
        else:
            v = tl.load(values + places + dims, mask=is_written & (dims < VALUE_DIM), other=0)
            v = from_float8(v, MANTISSA).to(q.dtype)

        scores *= SCALE
        if SOFT_CAP > 0:  # tanh, which only a vendor's own library has
            scores = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(scores * (2 / SOFT_CAP)) + 1)
        age = (first_position + tokens)[:, None] - context[None, :]
        is_seen = (age >= 0) & (context < end)[None, :]
        if WINDOW > 0:
            is_seen = is_seen & (age < WINDOW)
        scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp(scores - new_best[:, None])
        fading = tl.exp(best - new_best)
        total = total * fading + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)  # an empty part, whose `best` gives it no weight
    mixed = mixed / total[:, None]
    if tl.load(item + 7) == 1:
        tl.store(out + rows[:, None] * VALUE_DIM + dims, mixed.to(q.dtype), mask=is_real)
    else:
        own = (number * (ROWS // GROUP) + tokens) * (KV_HEADS * GROUP) + heads
        tl.store(partials + own[:, None] * VALUE_DIM + dims, mixed, mask=is_real)
        tl.store(log_totals + own, best + tl.log(total), mask=tokens < count)


@triton.jit
def merge(
    items,  # this and the next three are as in `attend`
    out,
    partials,
    log_totals,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One head of one token, if the item is the first of several parts."""
    item, head, token = items + 8 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_parts = tl.load(item + 7)
    if (tl.load(item + 6) == 0) & (num_parts > 1) & (token < tl.load(item + 1)):
        dims = tl.arange(0, DIMS)
        best = tl.full([PARTS], -1e30, tl.float32)
        total = tl.full([PARTS], 0, tl.float32)
        mixed = tl.full([PARTS, DIMS], 0, tl.float32)
        for at in range(0, num_parts, PARTS):
            parts = at + tl.arange(0, PARTS)
            own = ((tl.program_id(0) + parts) * TOKENS + token) * HEADS + head
            logs = tl.load(log_totals + own, mask=parts < num_parts, other=float("-inf"))
            is_real = (parts < num_parts)[:, None] & (dims < VALUE_DIM)[None, :]
            results = tl.load(partials + own[:, None] * VALUE_DIM + dims[None, :], is_real, 0.0)
            new_best = tl.maximum(best, logs)
            weights, fading = tl.exp(logs - new_best), tl.exp(best - new_best)
            total = total * fading + weights
            mixed = mixed * fading[:, None] + results * weights[:, None]
            best = new_best
        fading = tl.exp(best - tl.max(best, 0))
        whole = tl.sum(mixed * fading[:, None], 0) / tl.sum(total * fading, 0)
        row = (tl.load(item).to(tl.int64) + token) * HEADS + head
        tl.store(out + row * VALUE_DIM + dims, whole.to(out.dtype.element_ty), dims < VALUE_DIM)


@triton.jit(do_not_specialize=["num_tokens"])
def rotate_and_store(
    qkv,  # [tokens, ALL_HEADS, HEAD_DIM]
    rotations,  # [ropes, tokens, cosine and sine, STRIDE]
    places,  # see steps.places
    table,
    query,  # [tokens, HEADS, HEAD_DIM]
    keys,  # [slots, KV_HEADS, HEAD_DIM]
    values,
    num_tokens,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ALL_HEADS: tl.constexpr,  # the queries, and then any keys and values
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,  # 0 for no rope
    ADJACENT: tl.constexpr,
    GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    MANTISSA: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """A row is one head of one token."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token = rows // ALL_HEADS
    head = rows % ALL_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    is_token = token < num_tokens
    is_real = is_token & (dims < HEAD_DIM)
    position = tl.load(places + 2 * token, mask=is_token, other=0)
    x = tl.load(qkv + rows * HEAD_DIM + dims, mask=is_real, other=0.0).to(tl.float32)

    if PAIRS > 0:
        at = tl.maximum(dims - LATENT, 0)
        turns = is_real & (head < HEADS + KV_HEADS) & (dims >= LATENT) & (at < 2 * PAIRS)
        if ADJACENT:
            pair, other, is_low = at // 2, at ^ 1, at % 2 == 0
        else:
            pair, other, is_low = at % PAIRS, (at + PAIRS) % (2 * PAIRS), at < PAIRS
        partner = tl.load(qkv + rows * HEAD_DIM + LATENT + other, turns, other=0.0).to(tl.float32)
        cosines = rotations + (ROPE * num_tokens + token) * (2 * STRIDE) + pair
        cos = tl.load(cosines, mask=turns, other=1.0)
        sin = tl.load(cosines + STRIDE, mask=turns, other=0.0)
        x = x * cos + tl.where(is_low, -partner, partner) * sin
    if GROWTH != 0:
        periods = (position // GROWTH_PERIOD).to(tl.float32)
        x *= tl.where(head < HEADS, 1 + GROWTH * tl.log(1 + periods), 1.0)

    # A value's fault moves to its key, as in plain_attention.storable.
    is_key, is_value = (head >= HEADS) & (head < HEADS + KV_HEADS), head >= HEADS + KV_HEADS
    if LATENT > 0:
        value, is_marker = tl.where(is_key & (dims < LATENT), x, 0.0), is_key & (dims >= LATENT)
    else:
        own_value = qkv + tl.where(is_key, rows + KV_HEADS, rows) * HEAD_DIM + dims
        value, is_marker = tl.load(own_value, mask=is_real & (head >= HEADS), other=0.0), is_key
    value = value.to(query.dtype.element_ty).to(tl.float32)
    is_sound = tl.min((tl.abs(value) < float("inf")).to(tl.int32), axis=1)[:, None] > 0
    x = tl.where(is_sound, x, tl.where(is_marker, float("nan"), 0.0))

    own_query = query + (token * HEADS + head) * HEAD_DIM + dims
    tl.store(own_query, x.to(query.dtype.element_ty), mask=is_real & (head < HEADS))
    own_blocks = table + tl.load(places + 2 * token + 1, mask=is_token, other=0)
    block = tl.load(own_blocks + position // BLOCK_SIZE, mask=is_token, other=0)
    slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
    own = (slot * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_DIM + dims
    stored = to_float8(x, MANTISSA).to(keys.dtype.element_ty)
    tl.store(keys + own, stored, mask=is_real & is_key)
    tl.store(values + own, stored, mask=is_real & is_value)
