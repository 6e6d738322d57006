"""The GPU's ops, with Triton and without, against the plain ones on the CPU."""

import random

import pytest
import torch

from shardline_shard.devices.gpu import ops as gpu_ops
from shardline_shard.devices.gpu import steps
from shardline_shard.devices.gpu.launches import Kernels
from shardline_shard.devices.gpu.ops import GpuOps
from shardline_shard.devices.ops import Norm
from shardline_shard.devices.plain import PlainOps
from shardline_shard.engine.plan import Span
from shardline_shard.model.spec import Attention

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 3e-5, F16: 5e-3, BF16: 4e-2}


@pytest.fixture(params=["triton", "torch"])
def make_ops(request, gpu, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(steps, "BUNDLE_VALUES", 9000)
    monkeypatch.setattr(gpu_ops, "WIDENED_VALUES", 3000)

    def make(dtype, **options):
        if dtype == BF16 and not gpu.has_bfloat16:
            pytest.skip("this GPU has no bfloat16")
        kernels = Kernels(dtype, gpu) if request.param == "triton" else None
        return GpuOps(gpu.device, dtype, kernels, **options)

    return make


def assert_close(got, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(got.cpu().float(), expected, atol=tolerance, rtol=tolerance)


def norm_on(ops, norm):
    bias = None if norm.bias is None else ops.vector(norm.bias)
    return Norm(ops.vector(norm.weight), bias, norm.eps, norm.centred, norm.update_scale)


@pytest.mark.parametrize(
    ("dtype", "rows", "parts", "inputs", "has_bias"),
    [
        (F32, 1, [1], 1, False),
        (F32, 9, [20, 15], 150, True),
        (F32, 17, [20], 64, True),
        (F16, 130, [100, 35], 150, True),
        (F16, 16, [5, 70, 3], 128, True),
        (BF16, 17, [40], 200, False),
        (F16, 0, [40], 64, False),
    ],
)
@pytest.mark.parametrize("quantise", [True, False])
def test_linear_and_embed(make_ops, gpu, dtype, rows, parts, inputs, has_bias, quantise):
    ops, plain = make_ops(dtype, quantise=quantise), PlainOps(dtype, quantise=quantise)
    # Groups of unlike sizes, so that a wrong scale shows.
    weight = torch.randn(sum(parts), inputs) * torch.linspace(0.02, 0.2, inputs)
    bias = torch.randn(len(weight)) if has_bias else None
    ours, theirs = (o.matrix(weight.split(parts), weight.shape, bias) for o in (ops, plain))
    x, ids = torch.randn(rows, inputs), torch.arange(len(weight)).flip(0)
    out = ops.linear(x.to(gpu.device), ours)
    assert out.dtype == dtype
    assert_close(out, plain.linear(x, theirs), dtype)
    assert_close(ops.embed(ours, ids), plain.embed(theirs, ids), F32)


@pytest.mark.parametrize(
    ("dtype", "shape", "centred", "has_update"),
    [(F32, (1, 3), True, True), (F16, (70, 50), False, True), (BF16, (2, 2500), True, False)],
)
def test_add_norm(make_ops, gpu, dtype, shape, centred, has_update):
    ops, x, update = make_ops(dtype), torch.randn(shape) + 2, torch.randn(shape).to(dtype)
    norm = Norm(
        torch.randn(shape[1]), torch.randn(shape[1]) if centred else None, 1e-2, centred, 0.7
    )
    expected = PlainOps(dtype).add_norm(x, update.float() if has_update else None, norm)
    own_update = update.to(gpu.device) if has_update else None
    residual, out = ops.add_norm(x.to(gpu.device), own_update, norm_on(ops, norm))
    assert_close(residual, expected[0], F32)
    assert_close(out, expected[1], dtype)


def test_a_norm_that_overflows_gives_nan_and_not_zeros(make_ops, gpu):
    ops = make_ops(F32)
    norm = norm_on(ops, Norm(torch.ones(20), None, 0, False))
    assert ops.add_norm(torch.full((1, 20), 1e30).to(gpu.device), None, norm)[1].isnan().all()


def attend(ops, device, shape, norms, rotations, sequences, plans):
    """Feed each sequence in the stretches that `plans` lists, through scattered, dirty blocks."""
    cache = ops.cache(shape, 3 * 8, norms and [norm_on(ops, norm) for norm in norms])
    cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    order = random.Random(0).sample(range(3 * 8), 3 * 8)
    outputs = [[] for _ in sequences]
    for parts in plans:
        plan = [Span([0] * (b - a), a, order[8 * i : 8 * i + 8], b, b) for i, a, b in parts]
        qkv = torch.cat([sequences[i][a:b] for i, a, b in parts]).to(device)
        own = None if rotations is None else torch.cat([rotations[:, a:b] for _, a, b in parts], 1)
        out = ops.attention(qkv, cache, ops.step(plan, own))
        for (i, _, _), own in zip(parts, out.split([b - a for _, a, b in parts]), strict=True):
            outputs[i].append(own)
    return torch.cat([torch.cat(own) for own in outputs])


@pytest.mark.parametrize(
    ("dtype", "shape", "rotated_pairs", "has_norms"),
    [
        (F16, Attention(6, 2, 64, 0.1, rope=0), 32, False),
        (F16, Attention(2, 2, 8, 0.3), 0, False),
        (F32, Attention(3, 1, 80, 0.1, rope=1, window=40), 13, True),
        (BF16, Attention(2, 1, 22, 0.2, rope=0, window=1), 11, False),
        (F32, Attention(2, 1, 16, 0.9, rope=1, window=19, soft_cap=2.0), 8, False),
        (BF16, Attention(17, 1, 6, 0.3, rope=0, soft_cap=30.0), 3, True),
    ],
    ids=["grouped", "no-rope", "odd-window", "window-of-1", "soft-cap", "wide-group"],
)
def test_attention(make_ops, gpu, dtype, shape, rotated_pairs, has_norms):
    ops, width = make_ops(dtype), (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    sequences = [torch.randn(length, width).to(dtype) for length in (71, 19, 2)]
    rotations = torch.rand(2, 71, 2, rotated_pairs) if rotated_pairs else None
    norms = [Norm(torch.rand(shape.head_dim), None, 1e-3, False) for _ in "qk"] * has_norms or None
    whole = [[(0, 0, 71), (1, 0, 19), (2, 0, 2)]]
    pieces = [[(0, 0, 7)], [(1, 0, 17), (2, 0, 1), (0, 7, 69)], [(1, 17, 18)]]
    pieces += [[(2, 1, 2), (0, 69, 70), (1, 18, 19)], [(0, 70, 71)]]
    widened = [each.float() for each in sequences]
    expected = attend(PlainOps(dtype), "cpu", shape, norms, rotations, widened, whole)
    assert_close(
        attend(ops, gpu.device, shape, norms, rotations, sequences, pieces), expected, dtype
    )
