"""The Triton kernels that keep a recurrent state. The rules of kernels.py hold here too."""

# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def _span(spans):
    """Its first row, its tokens, those that are not drafts, its source slot or -1, its target."""
    own = spans + 5 * tl.program_id(0)
    source, target = tl.load(own + 3).to(tl.int64), tl.load(own + 4).to(tl.int64)
    return tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2), source, target


@triton.jit
def convolve(
    x,  # [tokens, CHANNELS]
    taps,  # [CHANNELS, KERNEL]
    spans,
    history,  # [slots, KERNEL - 1, CHANNELS]
    out,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    ROWS: tl.constexpr,  # at least KERNEL - 1
    COLUMNS: tl.constexpr,
):
    """Some channels of a span, whose tiles of tokens are dealt out to the parts."""
    first_row, count, num_kept, source, target = _span(spans)
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_channel = channels < CHANNELS
    # Both count from the span's first token, so the history is at negative rows.
    new = x + first_row * CHANNELS + channels
    old = history + (source + 1) * (KERNEL - 1) * CHANNELS + channels

    for at in range(tl.program_id(2) * ROWS, count, tl.num_programs(2) * ROWS):
        is_real = (at + rows < count) & is_channel
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for tap in tl.static_range(KERNEL):
            inputs = _inputs(new, old, source, at + rows + tap + 1 - KERNEL, is_real, CHANNELS)
            total += inputs * tl.load(taps + channels * KERNEL + tap, mask=is_channel, other=0.0)
        places = (first_row + at + rows) * CHANNELS + channels
        tl.store(out + places, total.to(out.dtype.element_ty), mask=is_real)

    if tl.program_id(2) == 0:  # no other part reads the history, which this may overwrite
        is_kept = (rows < KERNEL - 1) & is_channel
        latest = _inputs(new, old, source, num_kept + rows + 1 - KERNEL, is_kept, CHANNELS)
        tl.debug_barrier()  # all of this program's threads have read it
        places = (target * (KERNEL - 1) + rows) * CHANNELS + channels
        tl.store(history + places, latest, mask=is_kept)


@triton.jit
def _inputs(new, old, source, rows, mask, CHANNELS: tl.constexpr):
    own = tl.load(new + rows * CHANNELS, mask=mask & (rows >= 0), other=0.0).to(tl.float32)
    return own + tl.load(old + rows * CHANNELS, mask=mask & (rows < 0) & (source >= 0), other=0.0)


@triton.jit
def delta_rule(
    qkv,  # [tokens, 2 KEY_HEADS x KEY_DIM + VALUE_HEADS x VALUE_DIM]
    gates,  # [tokens, b and a, VALUE_HEADS]
    a_log,  # [VALUE_HEADS]
    dt_bias,
    skips,  # Mamba-2's D, or None
    spans,
    memory,  # [slots, VALUE_HEADS, KEY_DIM, VALUE_DIM]
    out,  # [tokens, VALUE_HEADS, VALUE_DIM]
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Some columns of one head's state, which stay in registers for the whole span."""
    first_row, count, num_kept, source, target = _span(spans)
    head = tl.program_id(1)
    keys = tl.arange(0, KEYS)
    values = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    cells = memory + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values
    is_cell = (keys[:, None] < KEY_DIM) & (values < VALUE_DIM)
    slot_size = VALUE_HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(cells + source * slot_size, mask=is_cell & (source >= 0), other=0.0)
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    own_keys = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]

    at = 0
    while at < count:
        end = tl.minimum(at + CHUNK, tl.where(at < num_kept, num_kept, count))
        tokens = (at + tl.arange(0, CHUNK))[:, None]
        rows, is_token = first_row + tokens, tokens < end
        own = qkv + rows * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
        is_key, is_value = is_token & (keys[None, :] < KEY_DIM), is_token & (values < VALUE_DIM)
        q = tl.load(own + own_keys, mask=is_key, other=0.0).to(tl.float32)
        k = tl.load(own + KEY_HEADS * KEY_DIM + own_keys, mask=is_key, other=0.0).to(tl.float32)
        own_values = own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
        v = tl.load(own_values, mask=is_value, other=0.0).to(tl.float32)
        own_gates = gates + rows * (2 * VALUE_HEADS) + head
        a = tl.load(own_gates + VALUE_HEADS, mask=is_token, other=0.0).to(tl.float32) + bias
        time_step = tl.where(is_token, tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0.0)
        log_decay, strength = rate * time_step, time_step
        if skips is None:
            q, k = _unit(q) * KEY_DIM**-0.5, _unit(k)
            strength = tl.sigmoid(tl.load(own_gates, mask=is_token, other=0.0).to(tl.float32))

        if CHUNK == 1:
            state *= tl.exp(log_decay)
            error = v
            if skips is None:
                error -= tl.sum(tl.trans(k) * state, 0)[None, :]
            state += tl.trans(k) * (strength * error)
            result = tl.sum(tl.trans(q) * state, 0)[None, :]
        else:
            result, state = _chunk(
                q, k, v, strength, log_decay, state, qkv.dtype.element_ty, CHUNK, skips is None
            )
        if skips is not None:
            result += tl.load(skips + head) * v
        tl.store(out + (rows * VALUE_HEADS + head) * VALUE_DIM + values, result, mask=is_value)
        if end == num_kept:
            tl.store(cells + target * slot_size, state, mask=is_cell)
        at = end


@triton.jit
def _chunk(
    q,
    k,
    v,
    strength,
    log_decay,
    state,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    CORRECTS: tl.constexpr,
):
    """The results of several tokens, and the state after them, in products.

    Token i adds k_i (x) u_i, where u_i depends on each earlier u_j through k_i . k_j. That is a
    triangular system, (I + overlap) u = error, where the errors are against the first state.
    As in attention, products take the model's dtype. The state and the system stay float32.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # A weight of 0 would not hide a fault from earlier tokens, whose KV another request may share.
    check = tl.sum(k, 1)[:, None] + tl.sum(v, 1)[:, None] + strength + log_decay
    is_sound = i < tl.min(tl.where(tl.abs(check) < float("inf"), CHUNK, i))
    k, v = tl.where(is_sound, k, 0.0), tl.where(is_sound, v, 0.0)
    strength = tl.where(is_sound, strength, 0.0)
    # Nothing outlives e^-80, and a far larger term would swamp the differences of these sums.
    log_decay = tl.where(is_sound, tl.maximum(log_decay, -80.0), 0.0)
    faded = tl.sum(tl.where(j <= i, tl.trans(log_decay), 0.0), 1)[:, None]
    fading = tl.where(j <= i, tl.exp(faded - tl.trans(faded)), 0.0)  # from token j to token i
    u = strength * v
    if CORRECTS:
        overlap = strength * _dot(k, tl.trans(k), DTYPE) * fading

        # Invert the diagonal's blocks of 2, and join them in pairs. Powers would cancel.
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -overlap, 0.0))
        for level in tl.static_range(1, 8):
            if 2**level < CHUNK:
                between = tl.where((i ^ j) >> level == 1, overlap, 0.0)
                inverse -= _dot(inverse, _dot(between, inverse, tl.float32), tl.float32)

        u = _dot(inverse, strength * (v - tl.exp(faded) * _dot(k, state, DTYPE)), tl.float32)
    fits = tl.max(tl.abs(u), 1)[:, None].to(DTYPE).to(tl.float32) < float("inf")
    is_sound = is_sound & (i < tl.min(tl.where(fits, CHUNK, i)))
    u = tl.where(is_sound, u, 0.0)
    result = tl.exp(faded) * _dot(q, state, DTYPE)
    result += _dot(_dot(q, tl.trans(k), DTYPE) * fading, u, DTYPE)
    whole = tl.sum(log_decay)
    u = tl.where(is_sound, u * tl.exp(whole - faded), float("nan"))
    state = state * tl.exp(whole) + _dot(tl.trans(k), u, DTYPE)
    return tl.where(is_sound, result, float("nan")), state


@triton.jit
def _dot(a, b, DTYPE: tl.constexpr):
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="ieee")


@triton.jit
def _unit(x):
    squares = tl.sum(x * x, 1)[:, None]
    return x / tl.sqrt(tl.where(squares == float("inf"), float("nan"), squares) + 1e-6)
