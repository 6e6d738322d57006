"""sampling/sampler.py's stages after the penalties as one Triton kernel, by kernels.py's rules.

A program takes one row, whose scores stay in the GPU's cache from each pass to the next.
"""

# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

HUGE, LOWEST = tl.constexpr(1e37), tl.constexpr(-3e38)  # as in sampler.py
TOP_K, TOP_P, TYPICAL_P = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit(do_not_specialize=["mask_stride"])
def choose(
    logits,  # [rows, SIZE]
    scores,  # the same, after any penalties
    masks,  # [rows or 1, SIZE / 8]
    settings,  # [rows, the fields of Settings]
    left,  # [rows, SIZE]: the scores that the draw is from
    out,  # [rows, 3]: see Candidates.report
    mask_stride,  # -1 if there are none
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits, scores, left = logits + row * SIZE, scores + row * SIZE, left + row * SIZE
    own, lanes = settings + 9 * row, tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    firsts = tl.full([BLOCK], 0, tl.int32)
    checksums = tl.full([BLOCK], 0, tl.float32)
    for at in range(0, SIZE, BLOCK):
        ids = at + lanes
        checksums += tl.load(logits + ids, mask=ids < SIZE, other=0.0).to(tl.float32) * 2.0**-24
        bits = tl.load(masks + row * mask_stride + ids // 8, (ids < SIZE) & (mask_stride >= 0), 255)
        score = tl.where((bits.to(tl.int32) >> ids % 8) & 1 > 0, _read(scores, ids, SIZE), LOWEST)
        tl.store(left + ids, score, mask=ids < SIZE)
        firsts, peaks = tl.where(score > peaks, ids, firsts), tl.maximum(peaks, score)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks < peak, SIZE, firsts), 0)
    tl.debug_barrier()

    fraction = tl.load(own + 2)
    if fraction >= 0:
        scale, floor, most_gap = tl.load(own + 3), tl.load(own + 4), tl.load(own + 8)
        most_gap = tl.where(most_gap < HUGE, most_gap, float("inf"))
        for at in range(0, SIZE, BLOCK):
            before = _read(left, at + lanes, SIZE)
            after = tl.maximum(before - peak, floor) * scale
            is_out = (before <= LOWEST) | (tl.abs(after) > most_gap)
            tl.store(left + at + lanes, tl.where(is_out, LOWEST, after), mask=at + lanes < SIZE)
        tl.debug_barrier()
        for kind in tl.static_range(3):
            amount = tl.load(own + 5 + kind)
            if amount < HUGE:
                _keep_nearest(left, amount, kind, SIZE, BLOCK)
        token = _draw(left, fraction, SIZE, BLOCK)

    given = tl.load(own).to(tl.int32)
    token = tl.minimum(tl.where(given < 0, token, given), SIZE - 1)
    if tl.load(own + 1) > 0:
        logprob = _logprob(left, token, SIZE, BLOCK)
    else:
        logprob = _logprob(logits, token, SIZE, BLOCK)
    tl.store(out + 3 * row, token.to(tl.float32))
    tl.store(out + 3 * row + 1, logprob)
    tl.store(out + 3 * row + 2, tl.sum(checksums, 0))


@triton.jit
def _read(scores, ids, SIZE: tl.constexpr):
    return tl.where(ids < SIZE, tl.load(scores + ids, ids < SIZE, 0.0).to(tl.float32), LOWEST)


@triton.jit
def _peak_and_total(scores, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The largest, and the sum of the exponentials of each less that."""
    peaks, totals = tl.full([BLOCK], LOWEST, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for at in range(0, SIZE, BLOCK):
        score = _read(scores, at + tl.arange(0, BLOCK), SIZE)
        higher = tl.maximum(peaks, score)
        totals, peaks = totals * tl.exp(peaks - higher) + tl.exp(score - higher), higher
    peak = tl.max(peaks, 0)
    return peak, tl.sum(totals * tl.exp(peaks - peak), 0)


@triton.jit
def _logprob(scores, token, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    peak, total = _peak_and_total(scores, SIZE, BLOCK)
    return tl.load(scores + token).to(tl.float32) - peak - tl.log(total)


@triton.jit
def _distances(score, logprob, mean, KIND: tl.constexpr):
    if KIND == TOP_K:
        distances = tl.abs(score)
    elif KIND == TOP_P:
        distances = 1 - score
    else:
        distances = tl.abs(logprob - mean)
    return distances.to(tl.int32, bitcast=True)  # which keeps their order


@triton.jit
def _keep_nearest(left, amount, KIND: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """As Candidates.keep_nearest, but each pass finds three bits of the last distance."""
    lanes, peak, log_total, mean = tl.arange(0, BLOCK), 0.0, 0.0, 0.0
    if KIND != TOP_K:
        peak, total = _peak_and_total(left, SIZE, BLOCK)
        log_total = tl.log(total)
    if KIND == TYPICAL_P:
        terms = tl.full([BLOCK], 0, tl.float32)
        for at in range(0, SIZE, BLOCK):
            logprob = _read(left, at + lanes, SIZE) - peak - log_total
            terms += tl.exp(logprob) * logprob
        mean = tl.sum(terms, 0)

    limit = tl.full([], 0, tl.int64)
    for turn in range(11):
        steps = tl.arange(0, 8).to(tl.int64) << tl.maximum(28 - 3 * turn, 0)
        trials = tl.minimum(limit + steps, 0x7F800000).to(tl.int32)
        nearer = tl.full([8, BLOCK], 0, tl.float32)
        for at in range(0, SIZE, BLOCK):
            score = _read(left, at + lanes, SIZE)
            logprob = score - peak - log_total
            is_nearer = _distances(score, logprob, mean, KIND)[None, :] < trials[:, None]
            nearer += tl.where(is_nearer, 1.0 if KIND == TOP_K else tl.exp(logprob)[None, :], 0.0)
        limit = tl.max(tl.where(tl.sum(nearer, 1) < amount, trials, 0), 0).to(tl.int64)

    tl.debug_barrier()
    for at in range(0, SIZE, BLOCK):
        score = _read(left, at + lanes, SIZE)
        is_far = _distances(score, score - peak - log_total, mean, KIND) > limit
        tl.store(left + at + lanes, tl.where(is_far, LOWEST, score), mask=at + lanes < SIZE)
    tl.debug_barrier()


@triton.jit
def _draw(left, fraction, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Rounding cannot land it on a weight of 0."""
    peak, total = _peak_and_total(left, SIZE, BLOCK)
    target = fraction * total
    firsts, lasts = tl.full([BLOCK], SIZE, tl.int32), tl.full([BLOCK], 0, tl.int32)
    for at in range(0, SIZE, BLOCK):
        ids = at + tl.arange(0, BLOCK)
        weights = tl.exp(_read(left, ids, SIZE) - peak)
        is_past = (weights > 0) & (tl.cumsum(weights, 0) > target)
        firsts = tl.minimum(firsts, tl.where(is_past, ids, SIZE))
        lasts, target = tl.where(weights > 0, ids, lasts), target - tl.sum(weights, 0)
    return tl.minimum(tl.min(firsts, 0), tl.max(lasts, 0))
