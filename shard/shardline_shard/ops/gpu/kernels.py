"""The Triton kernels, in what Triton 3.2 and later have in common. launches.py calls them.

All tensors are contiguous. A model's own sizes are constants and a step's are not specialised on,
so that what was compiled at start-up serves every step. Sums are float32 whatever the dtype.
"""

# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def attend(
    query,  # [tokens, heads, HEAD_DIM]
    keys,  # [slots, KV_HEADS, HEAD_DIM]
    values,
    tiles,  # see steps.Step, for this and the next
    table,
    out,  # [tokens, parts, heads, VALUE_DIM]
    log_totals,  # [tokens, parts, heads]: the weight of each part's result
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TURNED: tl.constexpr,  # if it is latent, room for the dimensions after the values; else 0
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    SOFT_CAP: tl.constexpr,  # 0 for none
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One tile of tokens, on one KV head, over one part of the context.

    A row is one query head of one token, so a group of heads reads its keys once. All groups
    read the one head of a latent cache.
    """
    tile = tiles + 4 * tl.program_id(0)
    kv_head = tl.program_id(1)
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    first_token = tl.load(tile).to(tl.int64)
    count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    own_blocks = table + tl.load(table + tl.load(tile + 3))

    tokens = tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, DIMS)[None, :]
    is_real = (tokens < count)[:, None] & (dims < VALUE_DIM)
    rows = (first_token + tokens) * (KV_HEADS * GROUP) + heads
    q = tl.load(query + rows[:, None] * HEAD_DIM + dims, mask=is_real, other=0.0)
    if TURNED > 0:
        turned = VALUE_DIM + tl.arange(0, TURNED)[None, :]
        is_turned = (tokens < count)[:, None] & (turned < HEAD_DIM)

    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(first_position + 1 - WINDOW, 0)
    part_length = tl.cdiv(first_position + count - oldest, KEYS * parts) * KEYS
    start = oldest + part * part_length
    end = tl.minimum(start + part_length, first_position + count)

    best = tl.full([ROWS], -1e30, tl.float32)  # finite, for a row that has seen no key yet
    total = tl.full([ROWS], 0, tl.float32)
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
        k = tl.load(keys + places + dims, mask=is_written & (dims < VALUE_DIM), other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TURNED > 0:
            v = k
            # Read anew each time, or it would hold shared memory that a T4 does not have.
            own_turned = query + rows[:, None] * HEAD_DIM + turned
            turned_q = tl.load(own_turned, mask=is_turned, other=0.0, volatile=True)
            turned_k = tl.load(keys + places + turned, is_written & (turned < HEAD_DIM), other=0.0)
            scores = tl.dot(turned_q, tl.trans(turned_k), scores, input_precision="ieee")
        else:
            v = tl.load(values + places + dims, mask=is_written & (dims < VALUE_DIM), other=0.0)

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
    results = ((first_token + tokens) * parts + part) * (KV_HEADS * GROUP) + heads
    tl.store(out + results[:, None] * VALUE_DIM + dims, mixed / total[:, None], mask=is_real)
    tl.store(log_totals + results, best + tl.log(total), mask=tokens < count)


@triton.jit(do_not_specialize=["num_tokens"])
def rotate_and_store(
    qkv,  # [tokens, ALL_HEADS, HEAD_DIM]
    rotations,  # [ropes, tokens, cosine and sine, STRIDE]
    tiles,  # of one token each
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
    position = tl.load(tiles + 4 * token + 2, mask=is_token, other=0)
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

    x = x.to(query.dtype.element_ty)
    own_blocks = table + tl.load(table + tl.load(tiles + 4 * token + 3, mask=is_token, other=0))
    block = tl.load(own_blocks + position // BLOCK_SIZE, mask=is_token, other=0)
    slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
    places = (slot * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_DIM + dims
    tl.store(query + (token * HEADS + head) * HEAD_DIM + dims, x, mask=is_real & (head < HEADS))
    tl.store(keys + places, x, mask=is_real & is_key)
    tl.store(values + places, x, mask=is_real & is_value)


@triton.jit(do_not_specialize=["num_rows", "rows_each", "repeats"])
def linear(
    x,  # [rows / repeats, INPUTS]
    weight,  # [entries, OUTPUTS, INPUTS], or half as wide; it and the next five are a `Matrix`'s
    scales,  # [entries, OUTPUTS, NUM_GROUPS], or None
    zeros,
    gains,
    groups,  # [entries, INPUTS], or None if each GROUP inputs in turn are one
    table,
    bias,  # [entries, OUTPUTS], or None
    chosen,  # [rows]: each one's entry, or None if there is only one
    order,  # the rows by entry, unless each program has one row
    out,  # [rows, OUTPUTS]
    num_rows,
    rows_each,  # at most ROWS
    repeats,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,  # of a code, or 0
    IS_E4M3: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,  # it divides GROUP
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A tile takes the entries that its rows chose in turn, so the grid depends on no value."""
    rows = tl.program_id(0) * rows_each + tl.arange(0, ROWS)
    is_left = (tl.arange(0, ROWS) < rows_each) & (rows < num_rows)
    entries = tl.full([ROWS], 0, tl.int32)
    if chosen is not None:
        if rows_each > 1:
            rows = tl.load(order + rows, mask=is_left, other=0).to(tl.int32)
        entries = tl.maximum(tl.load(chosen + rows, mask=is_left, other=0), -1)
    own_x = x + (rows // repeats).to(tl.int64)[:, None] * INPUTS
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    while tl.max(is_left.to(tl.int32)) > 0:
        entry = tl.max(tl.where(is_left, entries, -1))
        is_own = (is_left & (entries == entry))[:, None]
        outputs, is_output = entry.to(tl.int64) * OUTPUTS + columns, columns < OUTPUTS
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for step in range(tl.where(entry < 0, 0, (INPUTS + DEPTH - 1) // DEPTH)):
            inputs = step * DEPTH + tl.arange(0, DEPTH)
            a = tl.load(own_x + inputs[None, :], is_own & (inputs[None, :] < INPUTS), other=0.0)
            has_weight = is_output & (inputs[:, None] < INPUTS)
            if BITS == 4:
                pairs = weight + outputs * (INPUTS // 2) + inputs[:, None] // 2
                b = tl.load(pairs, mask=has_weight, other=0).to(tl.int32)
                b = (b >> (inputs[:, None] % 2 * 4)) & 15
                b = b - 8 if table is None else tl.load(table + b)
            else:
                b = tl.load(weight + outputs * INPUTS + inputs[:, None], mask=has_weight, other=0)
            if IS_E4M3:  # its bits, in a float16, are its value / 256; so any GPU reads it
                b = ((b.to(tl.int32) << 7) & -0x4080).to(tl.int16).to(tl.float16, bitcast=True)
                b = b.to(tl.float32) * 256
            if BITS == 0:
                total = tl.dot(a, b, total, input_precision="ieee")
            else:
                if groups is None:
                    own, has_scale = outputs * NUM_GROUPS + step * DEPTH // GROUP, is_output
                else:
                    listed = groups + entry * INPUTS + inputs[:, None]
                    own = outputs * NUM_GROUPS + tl.load(listed, inputs[:, None] < INPUTS, other=0)
                    has_scale = has_weight
                b, scale = b.to(tl.float32), tl.load(scales + own, has_scale, 0.0).to(tl.float32)
                if zeros is not None:
                    b -= tl.load(zeros + own, mask=has_scale, other=0.0).to(tl.float32)
                if groups is None:  # most codes are exact in any dtype, so the scale comes last
                    total += tl.dot(a, b.to(a.dtype), input_precision="ieee") * scale
                else:
                    total = tl.dot(a, (b * scale).to(a.dtype), total, input_precision="ieee")
        if gains is not None:
            total *= tl.load(gains + outputs, is_output & (entry >= 0), other=0.0)
        if bias is not None:
            total += tl.load(bias + outputs, is_output & (entry >= 0), other=0.0).to(tl.float32)
        places = rows.to(tl.int64)[:, None] * OUTPUTS + columns
        tl.store(out + places, total.to(out.dtype.element_ty), mask=is_own & is_output)
        is_left = is_left & (entries < entry)


@triton.jit(do_not_specialize=["num_rows"])
def add_norm(
    residual,  # [rows, WIDTH], which becomes the sum
    update,  # the same shape, or None
    weight,
    bias,  # or None
    out,
    num_rows,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    UPDATE_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places = rows * WIDTH + columns
    is_real = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(residual + places, mask=is_real, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + places, mask=is_real, other=0.0).to(tl.float32) * UPDATE_SCALE
        tl.store(residual + places, x, mask=is_real)
    if CENTRED:
        x = tl.where(is_real, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    variance = tl.sum(x * x, 1)[:, None] / WIDTH
    # An overflow here would scale the row to zeros, which look like an answer.
    variance = tl.where(variance == float("inf"), float("nan"), variance)
    x = x / tl.sqrt(variance + EPS) * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    if bias is not None:
        x += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
    tl.store(out + places, x.to(out.dtype.element_ty), mask=is_real)
