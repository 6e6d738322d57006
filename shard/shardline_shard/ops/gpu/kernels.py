"""The Triton kernels, in what Triton 3.2 and later have in common. launches.py calls them.

All tensors are contiguous. A model's own sizes are constants and a step's are not specialised on,
so that what was compiled at start-up serves every step. Sums are float32 whatever the dtype.
"""

# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

SMALLEST_DOT = 16  # along each side
ROWWISE_VALUES = 2048  # for each program of a kernel that has no product


def padded(size: int) -> int:
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())


@triton.jit
def from_float8(x, MANTISSA: tl.constexpr):
    """From the bits of E4M3 or E5M2 in an int8, which any GPU reads. 0 leaves `x` as it is."""
    if MANTISSA == 2:
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif MANTISSA == 3:  # in a float16 they are its value / 256
        wide = ((x.to(tl.int16) << 7) & -0x4080).to(tl.int16).to(tl.float16, bitcast=True)
        x = tl.where(x & 127 == 127, float("nan"), wide * 256).to(tl.float16)
    return x


@triton.jit
def to_float8(x, MANTISSA: tl.constexpr):
    """The reverse, from float32: the nearest finite value, or NaN for what is not finite."""
    if MANTISSA > 0:
        size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
        normal = tl.maximum(size, 2.0**-6 if MANTISSA == 3 else 2.0**-14)
        power = (normal.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        size = (size + power * 2.0 ** (23 - MANTISSA)) - power * 2.0 ** (23 - MANTISSA)
        exact = (size * (1 / 256 if MANTISSA == 3 else 1.0)).to(tl.float16)
        bits = exact.to(tl.int16, bitcast=True).to(tl.int32) >> (10 - MANTISSA)
        x = tl.where(tl.abs(x) < float("inf"), tl.where(x < 0, bits - 128, bits), 127).to(tl.int8)
    return x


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
    MANTISSA: tl.constexpr,  # bits, if the codes are floats
    GROUP: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A tile takes the entries that its rows chose in turn, so the grid depends on no value."""
    SHARED: tl.constexpr = min(GROUP, DEPTH)
    rows = tl.program_id(0) * rows_each + tl.arange(0, ROWS)
    is_left = (tl.arange(0, ROWS) < rows_each) & (rows < num_rows)
    entries = tl.full([ROWS], 0, tl.int32)
    if chosen is not None:
        if rows_each > 1:
            rows = tl.load(order + rows, mask=is_left, other=0).to(tl.int32)
        entries = tl.maximum(tl.load(chosen + rows, mask=is_left, other=0), -1)
    own_x = x + (rows // repeats).to(tl.int64)[:, None] * INPUTS
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]

    while tl.max(is_left.to(tl.int32)) > 0:
        entry = tl.max(tl.where(is_left, entries, -1))
        is_own = (is_left & (entries == entry))[:, None]
        outputs, is_output = entry.to(tl.int64) * OUTPUTS + columns, columns < OUTPUTS
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for step in range(tl.where(entry < 0, 0, (INPUTS + DEPTH - 1) // DEPTH)):
            inputs = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
            a = tl.load(own_x + inputs, is_own & (inputs < INPUTS), other=0.0)
            has_weight = is_output & (inputs < INPUTS)
            if BITS == 4:  # each byte is read once, and beside its neighbours
                pairs = (step * (DEPTH // 2) + tl.arange(0, DEPTH // 2))[None, :]
                has_pair = is_output & (pairs < INPUTS // 2)
                b = tl.load(weight + outputs * (INPUTS // 2) + pairs, has_pair, 0).to(tl.int32)
                b = tl.interleave(b & 15, b >> 4)
                b = b - 8 if table is None else tl.load(table + b)
            else:
                b = tl.load(weight + outputs * INPUTS + inputs, mask=has_weight, other=0)
            if BITS > 0:
                b = from_float8(b, MANTISSA).to(tl.float32)
                if groups is None:  # so each group's scale is read once
                    b = tl.reshape(b, [COLUMNS, DEPTH // SHARED, SHARED])
                    own = (step * DEPTH // GROUP + tl.arange(0, DEPTH // SHARED))[None, :]
                else:
                    b = b[:, :, None]
                    own = tl.load(groups + entry * INPUTS + inputs, inputs < INPUTS, other=0)
                has_scale, own = is_output & (own < NUM_GROUPS), outputs * NUM_GROUPS + own
                if zeros is not None:
                    b -= tl.load(zeros + own, has_scale, 0.0).to(tl.float32)[:, :, None]
                b *= tl.load(scales + own, has_scale, 0.0).to(tl.float32)[:, :, None]
                b = tl.reshape(b, [COLUMNS, DEPTH])
                if gains is not None:
                    b *= tl.load(gains + outputs, mask=is_output, other=0.0)
            total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
        outputs, is_output = tl.trans(outputs), tl.trans(is_output)
        if bias is not None:
            total += tl.load(bias + outputs, is_output & (entry >= 0), other=0.0).to(tl.float32)
        places = rows.to(tl.int64)[:, None] * OUTPUTS + tl.trans(columns)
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
