"""Compare a GPU's ops with the plain ones on the CPU. The tests and the trial both run these."""

import itertools
import random

import torch

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops.gpu.launches import Kernels
from shardline_shard.ops.gpu.ops import GpuOps
from shardline_shard.ops.gpu.steps import Tables
from shardline_shard.ops.interface import KV, Activation, DeltaHeads, Heads, Norm, Routing
from shardline_shard.ops.plain import PlainOps
from shardline_shard.ops.plain_matrix import Matrix
from tests.support.packed import as_int8, compare_packed

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FLOAT8S = torch.float8_e4m3fn, torch.float8_e5m2
KEYS = itertools.count(1)
TOLERANCES = {F32: 3e-5, F16: 5e-3, BF16: 4e-2}

# The dtype, the rows, the outputs in each part that is loaded, the inputs, and whether with a bias.
PRODUCTS = [
    (F32, 1, [1], 1, False),
    (F32, 9, [20, 15], 150, True),
    (F32, 17, [20], 64, True),
    (F16, 130, [100, 35], 150, True),
    (F16, 16, [5, 70, 3], 128, True),
    (BF16, 17, [40], 200, False),
    (F16, 0, [40], 64, False),
]
# The dtype, the tokens and choices of each, the stack's shape, and whether with a bias.
STACKS = {
    "one token": (F16, (1, 3), (5, 40, 150), False),
    "few rows each": (BF16, (4, 2), (9, 20, 70), True),
    "float32": (F32, (13, 3), (3, 33, 20), True),
    "shared tiles": (F16, (35, 2), (2, 20, 70), False),
    "prompt": (BF16, (70, 2), (4, 130, 64), True),
    "LoRA's down": (F16, (20, 1), (2, 1, 70), False),
    "LoRA's up": (F16, (20, 1), (2, 40, 3), False),
    "no token": (F16, (0, 2), (3, 20, 20), False),
}
# The dtype, the shape, whether it is centred, whether there is an update to add, and the heads.
NORMS = [
    (F32, (1, 3), True, True),
    (F16, (70, 50), False, True),
    (BF16, (2, 2500), True, False),
    (F16, (30, 60), False, True, 3),
]
# The dtype, the shape, the pairs that rope turns, and whether the heads have norms.
ATTENTIONS = {
    "grouped": (F16, Heads(6, 2, 64, 0.1, rope=0), 32, False),
    "no-rope": (F16, Heads(2, 2, 8, 0.3), 0, False),
    "odd-window": (F32, Heads(3, 1, 80, 0.1, rope=1, window=40), 13, True),
    "window-of-1": (BF16, Heads(2, 1, 22, 0.2, rope=0, window=1), 11, False),
    "soft-cap": (F32, Heads(2, 1, 16, 0.9, rope=1, window=19, soft_cap=2.0), 8, False),
    "wide-group": (BF16, Heads(17, 1, 6, 0.3, rope=0, soft_cap=30.0), 3, True),
    "growth": (F32, Heads(2, 1, 8, 0.3, rope=0, growth=0.4, growth_period=9), 4, False),
    "latent": (F16, Heads(3, 1, 48, 0.2, rope=0, pairs=4, adjacent=True, latent=40), 6, False),
    "wide-head": (F16, Heads(2, 1, 256, 0.06, rope=0, window=33), 32, True),
}
# The dtype, the channels, and the kernel's length.
CONVOLUTIONS = [(F32, 130, 4), (F16, 20, 2), (BF16, 5, 11)]
DELTAS = {
    "grouped": (F16, DeltaHeads(2, 4, 12, 20)),
    "wide": (BF16, DeltaHeads(1, 1, 40, 33)),
    "float32": (F32, DeltaHeads(1, 2, 12, 20)),
    "mamba": (F16, DeltaHeads(2, 4, 12, 20), True),
}
SHAPES = {  # of real models
    "llama": Heads(32, 8, 128, 128**-0.5, rope=0),
    "gemma2": Heads(16, 8, 256, 1 / 16, rope=0, window=4096, soft_cap=50.0),
    "phi3": Heads(32, 32, 96, 96**-0.5, rope=0, window=2047),
    "gpt2": Heads(12, 12, 64, 1 / 8),
    "qwen3_5": Heads(16, 2, 256, 1 / 16, rope=0),
    "ministral3": Heads(32, 8, 128, 128**-0.5, rope=0, growth=0.1, growth_period=512),
    "gemma4": Heads(32, 4, 512, 1.0, rope=0),
    "deepseek": Heads(32, 1, 576, 0.1, rope=0, pairs=32, adjacent=True, latent=512),
}
QWEN3_5_DELTA = DeltaHeads(16, 32, 128, 128)


def make(gpu, dtype, *, has_kernels=True, quantise=False, kv_dtype=None):
    torch.manual_seed(0)
    kernels = Kernels(dtype, gpu) if has_kernels else None
    ops = GpuOps(gpu.device, dtype, kernels, quantise=quantise, kv_dtype=kv_dtype)
    ops.tables = Tables((2, 3, 200), gpu.device)
    return ops


def compare_product(ops, gpu, dtype, rows, parts, inputs, has_bias, *, is_int8):
    plain = PlainOps(dtype, quantise=is_int8)
    # Groups of unlike sizes, so that a wrong scale shows.
    weight = torch.randn(sum(parts), inputs) * torch.linspace(0.02, 0.2, inputs)
    # None halfway between two codes: a GPU divides with another last bit, and might round it down.
    weight = weight.lerp(as_int8(weight), 0.1)
    bias = torch.randn(len(weight)) if has_bias else None
    ours, theirs = (o.matrix(weight.split(parts), weight.shape, bias) for o in (ops, plain))
    x, ids = torch.randn(rows, inputs).to(dtype).float(), torch.arange(len(weight)).flip(0)
    out = ops.linear(x.to(gpu.device), ours)
    assert out.dtype == dtype
    _assert_close(out, plain.linear(x, theirs), dtype)
    _assert_close(ops.embed(ours, ids), plain.embed(theirs, ids), F32)


def compare_codes(ops, gpu, dtype, packing):
    compare_packed(ops, gpu.device, packing, TOLERANCES[dtype], dtype=dtype)


def check_sums(ops, gpu, dtype):
    """Each half of this product is too large to be exact in 16 bits, and they all but cancel."""
    x = torch.tensor([4.0, -4.0]).repeat_interleave(4096)[None]
    x[0, 0] += 1
    matrix = ops.matrix([torch.ones(16, 8192)], (16, 8192), None)
    _assert_close(ops.linear(x.to(gpu.device), matrix), torch.ones(1, 16), dtype)


def compare_stack(ops, gpu, dtype, choices, shape, has_bias, *, is_int8):
    """With a row for each token, and then with one for each choice. Some choices are of nothing."""
    plain, (entries, outputs, inputs) = PlainOps(dtype, quantise=is_int8), shape
    weight = torch.randn(entries * outputs, inputs) * torch.linspace(0.5, 2, inputs) / inputs**0.5
    weight = weight.lerp(as_int8(weight), 0.1)
    bias = torch.randn(len(weight)) if has_bias else None
    ours, theirs = (o.matrix([weight], weight.shape, bias, stacked=entries) for o in (ops, plain))
    for num_rows in (choices[0], choices[0] * choices[1]):
        chosen = torch.randint(entries, choices, dtype=torch.int32)
        chosen.view(-1)[1::5], chosen.view(-1)[4::11] = -1, -7
        x = torch.randn(num_rows, inputs).to(dtype).float()
        if num_rows == chosen.numel():
            x[chosen.flatten() < 0] = torch.nan
        out = ops.grouped_linear(x.to(gpu.device), ours, chosen.to(gpu.device))
        assert out.dtype == dtype
        _assert_close(out, plain.grouped_linear(x, theirs, chosen), dtype)


def compare_far_stack(ops, gpu, dtype):
    """Where an offset into the stack overflows int32. It takes 4.3 GB."""
    last, x, entry = 2**31 // 2**10, torch.randn(2, 32).to(dtype), torch.randn(32, 32).to(dtype)
    weight = torch.empty(32 * (last + 1), 32, dtype=dtype, device=gpu.device)
    weight[-32:] = entry.to(gpu.device)
    chosen = torch.full((2, 1), last, dtype=torch.int32, device=gpu.device)
    out = ops.grouped_linear(x.to(gpu.device), Matrix(weight, None, last + 1), chosen)
    _assert_close(out, x.float() @ entry.float().T, dtype)


def compare_routing(ops, gpu, dtype):
    """Scores tie often. A row that has overflowed must still name experts that exist."""
    plain, scores = PlainOps(dtype), torch.randint(4, (9, 70)).to(dtype)
    scores[0], x = torch.nan, torch.randn(9 * 5, 20).to(dtype)
    for routing in (Routing(70, 5, True), Routing(70, 5, False)):
        chosen, weights = ops.route(scores.to(gpu.device), routing)
        best = [sorted(range(70), key=lambda e: -own[e])[:5] for own in scores[1:].tolist()]
        assert (chosen.dtype, chosen[1:].tolist()) == (torch.int32, best)
        assert set(chosen[0].tolist()) <= set(range(70))
        expected = plain.weighted_sum(x.float(), plain.route(scores, routing)[1])
        _assert_close(ops.weighted_sum(x.to(gpu.device), weights), expected, dtype)


def compare_gates(ops, gpu, dtype):
    plain, x = PlainOps(dtype), torch.randn(3, 12).to(dtype)
    for width in (1, 4, 12):
        gates = torch.randn(3, width).to(dtype)
        ours, theirs = (
            o.add(a, o.gate(a, b, Activation.SIGMOID))
            for o, a, b in [
                (ops, x.to(gpu.device), gates.to(gpu.device)),
                (plain, x.float(), gates),
            ]
        )
        assert ours.dtype == dtype
        _assert_close(ours, theirs, dtype)


def compare_norm(ops, gpu, dtype, shape, centred, has_update, heads=1):
    x, update, width = torch.randn(shape) + 2, torch.randn(shape).to(dtype), shape[1] // heads
    norm = Norm(torch.randn(width), torch.randn(width) if centred else None, 1e-2, centred, 0.7)
    expected = PlainOps(dtype).add_norm(x, update.float() if has_update else None, norm)
    own_update = update.to(gpu.device) if has_update else None
    residual, out = ops.add_norm(x.to(gpu.device), own_update, _norm_on(ops, norm))
    _assert_close(residual, expected[0], F32)
    _assert_close(out, expected[1], dtype)


def check_overflow(ops, gpu, dtype):
    norm = _norm_on(ops, Norm(torch.ones(20), None, 0, False))
    assert ops.add_norm(torch.full((1, 20), 1e30).to(gpu.device), None, norm)[1].isnan().all()


def compare_attention(ops, gpu, dtype, shape, rotated_pairs, has_norms, longest=71, first_block=0):
    width, n = sum(shape.counts) * shape.head_dim, longest
    sequences = [torch.randn(length, width).to(dtype) for length in (n, 19, 2)]
    if n > 100:  # each token must heed a few others, or all results would be near 0 and pass
        sequences[0][:, : shape.heads * shape.head_dim] *= 3
    rotations = torch.rand(2, n, 2, rotated_pairs or 2)  # a layer without rope must ignore them
    norms = [Norm(torch.rand(shape.head_dim), None, 1e-3, False) for _ in "qk"] * has_norms or None
    sinks = torch.randn(shape.heads) * 3 if shape.window else None
    whole = [[(0, 0, n), (1, 0, 19), (2, 0, 2)]]
    pieces = [[(0, 0, 7)], [(1, 0, 17), (2, 0, 1), (0, 7, n - 2)], [(1, 17, 18)]]
    pieces += [[(2, 1, 2), (0, n - 2, n - 1), (1, 18, 19)], [(0, n - 1, n)]]
    widened = [each.float() for each in sequences]
    plain = PlainOps(dtype, kv_dtype=ops._kv_dtype)
    expected = _attend(plain, "cpu", shape, norms, sinks, rotations, widened, whole, 0)
    got = _attend(ops, gpu.device, shape, norms, sinks, rotations, sequences, pieces, first_block)
    assert expected.isfinite().all()
    _assert_close(got, expected, dtype)


def compare_float8(ops, gpu, dtype):
    """Each float16 is stored as torch would round it, but for saturation. One key is all that each
    token sees, so the result is its value as it was read back."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[::3][:21760]
    values, shape = every.nan_to_num(0, 0, 0).view(-1, 128).to(dtype), Heads(1, 1, 128, 1, window=1)
    qkv, count = torch.cat([values * 0, values * 0, values], 1), len(values)
    qkv[3, 128], qkv[5, 300] = torch.inf, torch.nan
    cache = ops.paged(Paged(1, 128), 11)
    step = ops.step([Span([0] * count, 0, [range(11)] * 2, count, count)], None)
    out = ops.attention(qkv.to(gpu.device), shape, None, KV(cache, 0), step).cpu().float()
    most = torch.finfo(ops._kv_dtype).max
    expected = values.float().clamp(-most, most).to(ops._kv_dtype).float()
    expected[[3, 5]] = torch.nan
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


def compare_far_attention(ops, gpu, dtype):
    """Where an offset into one layer's keys overflows int32. The cache takes 8.6 GB."""
    shape = Heads(2, 1, 64, 0.1, rope=0)
    first_block = 2**31 // (ops.block_size * shape.head_dim)
    compare_attention(ops, gpu, dtype, shape, 32, False, longest=21, first_block=first_block)


def _attend(ops, device, shape, norms, sinks, rotations, sequences, plans, first_block):
    """Feed each sequence in the stretches that `plans` lists, through scattered, dirty blocks."""
    each = 3 + blocks_for(len(sequences[0]), ops.block_size)
    blocks = range(first_block, first_block + 3 * each)
    cache = ops.paged(Paged(shape.kv_heads, shape.head_dim, None, shape.latent > 0), blocks.stop)
    sinks = None if sinks is None else ops.vector(sinks)
    norms = norms and [_norm_on(ops, norm) for norm in norms]
    for half in (cache.keys, cache.values):
        half[first_block * ops.block_size :].view(torch.int8).fill_(-1)  # NaN in every dtype
    order = random.Random(0).sample(blocks, len(blocks))
    outputs, keys = [[] for _ in sequences], [next(KEYS) for _ in sequences]

    def span(i, start, end):
        """No cache has the blocks of the other table, nor those that have left the window."""
        gone = max(0, start + 1 - (shape.window or end)) // ops.block_size
        own = [2**30] * gone + order[each * i :][gone:each]
        return Span([0] * (end - start), start, [[2**30] * each, own], end, end, key=keys[i])

    for parts in plans:
        qkv = torch.cat([sequences[i][a:b] for i, a, b in parts]).to(device)
        own = torch.cat([rotations[:, a:b] for _, a, b in parts], 1)
        step = ops.step([span(*part) for part in parts], own)
        out = ops.attention(qkv, shape, norms, KV(cache, 1), step, sinks)
        for (i, _, _), own in zip(parts, out.split([b - a for _, a, b in parts]), strict=True):
            outputs[i].append(own)
    return torch.cat([torch.cat(own) for own in outputs])


def compare_convolution(ops, gpu, dtype, channels, kernel, **options):
    taps = torch.randn(channels, kernel) / kernel**0.5

    def run(ops, x, slots, step):
        return ops.convolve(x, ops.vector(taps), Activation.SILU, slots, step)

    _compare_recurrence(ops, gpu, dtype, run, channels, (kernel - 1, channels), **options)


def compare_delta_rule(ops, gpu, dtype, heads, is_mamba=False, **options):
    """The first head forgets within a token or two, and the others slowly."""
    count = heads.value_heads
    rates = torch.linspace(2 if count > 1 else -3, -5, count), *torch.randn(1 + is_mamba, count)
    width = 2 * heads.key_heads * heads.key_dim + count * heads.value_dim

    def run(ops, x, slots, step):
        qkv, gates = x.split([width, 2 * count], dim=1)
        qkv = qkv / 4 if is_mamba else qkv  # which does not normalise them
        return ops.delta_rule(qkv, 4 * gates, heads, [*map(ops.vector, rates)], slots, step)

    shape = count, heads.key_dim, heads.value_dim
    _compare_recurrence(ops, gpu, dtype, run, width + 2 * count, shape, **options)


def compare_far_slots(ops, gpu, dtype):
    """Where an offset into one layer's slots overflows int32. They take 8.6 GB."""
    compare_convolution(ops, gpu, dtype, 16, 3, longest=5, first_slot=2**31 // 32)
    compare_delta_rule(ops, gpu, dtype, DeltaHeads(1, 1, 8, 8), longest=5, first_slot=2**31 // 64)


def _compare_recurrence(ops, gpu, dtype, run, width, shape, longest=37, first_slot=0):
    """The slots start dirty. All of them are compared after each step."""
    plans = [  # of each span: its start, tokens, drafts, source and target, and any token's fault
        [(0, longest, 0, 0, 0, None), (0, 1, 0, 0, 1, None), (0, 4, 2, 2, 2, 3)],
        [(9, 1, 0, 1, 1, None), (9, 1, 0, 0, 3, None), (0, 1, 0, 4, 4, None)],
        [(9, 2, 0, 2, 2, None), (9, longest, longest - 3, 3, 3, None), (9, 5, 0, 0, 1, 3)],
    ]
    plain = PlainOps(dtype)
    ours, theirs = ops.slots(shape, first_slot + 6), plain.slots(shape, 6)
    ours[first_slot:].fill_(torch.nan), theirs.fill_(torch.nan)

    def step(ops, parts, first):
        spans = [
            Span([0] * count, start, [], 99, 99, "", (first + source, first + target), drafts)
            for start, count, drafts, source, target, _ in parts
        ]
        return ops.step(spans, None)

    for parts in plans:
        inputs = [torch.randn(count, width).to(dtype) for _, count, *_ in parts]
        inputs[0][8:, : width // 2] = inputs[0][0, : width // 2]  # equal keys overlap the most
        for own, (*_, fault) in zip(inputs, parts, strict=True):
            if fault:
                own[fault] = torch.nan
        x = torch.cat(inputs)
        out = run(ops, x.to(gpu.device), ours, step(ops, parts, first_slot))
        _assert_close(out, run(plain, x.float(), theirs, step(plain, parts, 0)), dtype)
        _assert_close(ours[first_slot:], theirs, dtype)


def _assert_close(got, expected, dtype):
    tolerances = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
    torch.testing.assert_close(got.cpu().float(), expected, **tolerances, equal_nan=True)


def _norm_on(ops, norm):
    bias = None if norm.bias is None else ops.vector(norm.bias)
    return Norm(ops.vector(norm.weight), bias, norm.eps, norm.centred, norm.update_scale)
