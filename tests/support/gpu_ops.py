"""Compare a GPU's ops with the plain ones on the CPU. The tests and the trial both run these."""

import random

import torch

from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Span
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops import int8
from shardline_shard.ops.gpu.launches import Kernels
from shardline_shard.ops.gpu.ops import GpuOps
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.plain import PlainOps

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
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
# The dtype, the shape, whether it is centred, and whether there is an update to add.
NORMS = [(F32, (1, 3), True, True), (F16, (70, 50), False, True), (BF16, (2, 2500), True, False)]
# The dtype, the shape, the pairs that rope turns, and whether the heads have norms.
ATTENTIONS = {
    "grouped": (F16, Attention(6, 2, 64, 0.1, rope=0), 32, False),
    "no-rope": (F16, Attention(2, 2, 8, 0.3), 0, False),
    "odd-window": (F32, Attention(3, 1, 80, 0.1, rope=1, window=40), 13, True),
    "window-of-1": (BF16, Attention(2, 1, 22, 0.2, rope=0, window=1), 11, False),
    "soft-cap": (F32, Attention(2, 1, 16, 0.9, rope=1, window=19, soft_cap=2.0), 8, False),
    "wide-group": (BF16, Attention(17, 1, 6, 0.3, rope=0, soft_cap=30.0), 3, True),
}
SHAPES = {  # of real models
    "llama": Attention(32, 8, 128, 128**-0.5, rope=0),
    "gemma2": Attention(16, 8, 256, 1 / 16, rope=0, window=4096, soft_cap=50.0),
    "phi3": Attention(32, 32, 96, 96**-0.5, rope=0, window=2047),
    "gpt2": Attention(12, 12, 64, 1 / 8),
}


def make(gpu, dtype, *, has_kernels=True, quantise=False):
    torch.manual_seed(0)
    kernels = Kernels(dtype, gpu) if has_kernels else None
    return GpuOps(gpu.device, dtype, kernels, quantise=quantise)


def compare_product(ops, gpu, dtype, rows, parts, inputs, has_bias, *, is_int8):
    plain = PlainOps(dtype, quantise=is_int8)
    # Groups of unlike sizes, so that a wrong scale shows.
    weight = torch.randn(sum(parts), inputs) * torch.linspace(0.02, 0.2, inputs)
    # None halfway between two codes: a GPU divides with another last bit, and might round it down.
    weight = weight.lerp(int8.widen(*int8.quantise(weight)), 0.1)
    bias = torch.randn(len(weight)) if has_bias else None
    ours, theirs = (o.matrix(weight.split(parts), weight.shape, bias) for o in (ops, plain))
    x, ids = torch.randn(rows, inputs).to(dtype).float(), torch.arange(len(weight)).flip(0)
    out = ops.linear(x.to(gpu.device), ours)
    assert out.dtype == dtype
    _assert_close(out, plain.linear(x, theirs), dtype)
    _assert_close(ops.embed(ours, ids), plain.embed(theirs, ids), F32)


def check_sums(ops, gpu, dtype):
    """Each half of this product is too large to be exact in 16 bits, and they all but cancel."""
    x = torch.tensor([4.0, -4.0]).repeat_interleave(4096)[None]
    x[0, 0] += 1
    matrix = ops.matrix([torch.ones(16, 8192)], (16, 8192), None)
    _assert_close(ops.linear(x.to(gpu.device), matrix), torch.ones(1, 16), dtype)


def compare_norm(ops, gpu, dtype, shape, centred, has_update):
    x, update = torch.randn(shape) + 2, torch.randn(shape).to(dtype)
    norm = Norm(
        torch.randn(shape[1]), torch.randn(shape[1]) if centred else None, 1e-2, centred, 0.7
    )
    expected = PlainOps(dtype).add_norm(x, update.float() if has_update else None, norm)
    own_update = update.to(gpu.device) if has_update else None
    residual, out = ops.add_norm(x.to(gpu.device), own_update, _norm_on(ops, norm))
    _assert_close(residual, expected[0], F32)
    _assert_close(out, expected[1], dtype)


def check_overflow(ops, gpu, dtype):
    norm = _norm_on(ops, Norm(torch.ones(20), None, 0, False))
    assert ops.add_norm(torch.full((1, 20), 1e30).to(gpu.device), None, norm)[1].isnan().all()


def compare_attention(ops, gpu, dtype, shape, rotated_pairs, has_norms, longest=71, first_block=0):
    width, n = (shape.heads + 2 * shape.kv_heads) * shape.head_dim, longest
    sequences = [torch.randn(length, width).to(dtype) for length in (n, 19, 2)]
    if n > 100:  # each token must heed a few others, or all results would be near 0 and pass
        sequences[0][:, : shape.heads * shape.head_dim] *= 3
    rotations = torch.rand(2, n, 2, rotated_pairs) if rotated_pairs else None
    norms = [Norm(torch.rand(shape.head_dim), None, 1e-3, False) for _ in "qk"] * has_norms or None
    whole = [[(0, 0, n), (1, 0, 19), (2, 0, 2)]]
    pieces = [[(0, 0, 7)], [(1, 0, 17), (2, 0, 1), (0, 7, n - 2)], [(1, 17, 18)]]
    pieces += [[(2, 1, 2), (0, n - 2, n - 1), (1, 18, 19)], [(0, n - 1, n)]]
    widened = [each.float() for each in sequences]
    expected = _attend(PlainOps(dtype), "cpu", shape, norms, rotations, widened, whole, 0)
    got = _attend(ops, gpu.device, shape, norms, rotations, sequences, pieces, first_block)
    _assert_close(got, expected, dtype)


def compare_far_attention(ops, gpu, dtype):
    """Where an offset into one layer's keys overflows int32. The cache takes 8.6 GB."""
    shape = Attention(2, 1, 64, 0.1, rope=0)
    first_block = 2**31 // (ops.block_size * shape.head_dim)
    compare_attention(ops, gpu, dtype, shape, 32, False, longest=21, first_block=first_block)


def _attend(ops, device, shape, norms, rotations, sequences, plans, first_block):
    """Feed each sequence in the stretches that `plans` lists, through scattered, dirty blocks."""
    each = 3 + blocks_for(len(sequences[0]), ops.block_size)
    blocks = range(first_block, first_block + 3 * each)
    cache = ops.cache(shape, blocks.stop, norms and [_norm_on(ops, norm) for norm in norms])
    for half in (cache.keys, cache.values):
        half[first_block * ops.block_size :].fill_(torch.nan)
    order = random.Random(0).sample(blocks, len(blocks))
    outputs = [[] for _ in sequences]
    for parts in plans:
        plan = [Span([0] * (b - a), a, order[each * i :][:each], b, b) for i, a, b in parts]
        qkv = torch.cat([sequences[i][a:b] for i, a, b in parts]).to(device)
        own = None if rotations is None else torch.cat([rotations[:, a:b] for _, a, b in parts], 1)
        out = ops.attention(qkv, cache, ops.step(plan, own))
        for (i, _, _), own in zip(parts, out.split([b - a for _, a, b in parts]), strict=True):
            outputs[i].append(own)
    return torch.cat([torch.cat(own) for own in outputs])


def _assert_close(got, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(got.cpu().float(), expected, atol=tolerance, rtol=tolerance)


def _norm_on(ops, norm):
    bias = None if norm.bias is None else ops.vector(norm.bias)
    return Norm(ops.vector(norm.weight), bias, norm.eps, norm.centred, norm.update_scale)
