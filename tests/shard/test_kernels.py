"""Each C kernel against the plain op, in each instruction set and storage type."""

import random
import subprocess
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch

from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.model.layers.attention import Attention
from shardline_shard.model.layers.delta_net import DeltaNet
from shardline_shard.model.layers.experts import Experts
from shardline_shard.model.layers.mlp import Mlp
from shardline_shard.model.spec import Pass
from shardline_shard.ops.codes import Codes
from shardline_shard.ops.cpu.library import library_path, load_library, supported_sets
from shardline_shard.ops.cpu.ops import CpuOps
from shardline_shard.ops.interface import KV, Activation, DeltaHeads, Heads, Norm, Routing, WideNorm
from shardline_shard.ops.packing import INT8
from shardline_shard.ops.plain import PlainOps
from tests.support.packed import PACKINGS, as_int8, compare_packed, random_codes
from tests.support.tools import ROOT, simde_include_folder

pytestmark = pytest.mark.skipif(not supported_sets(), reason="the kernels need AVX2 or NEON")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
storage_types = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8], ids=str
)
PLAIN = PlainOps(torch.float32)


@pytest.fixture(
    scope="module", params=["neon"] if "neon" in supported_sets() else ["avx2", "avx512"]
)
def make_ops(request, tmp_path_factory):
    path = library_path(request.param)
    assert path, "the package's build did not compile the kernels"
    if request.param not in supported_sets():
        path = tmp_path_factory.mktemp("simde") / "avx512.so"
        flags = "-Og -shared -fPIC -ffp-contract=off -mavx2 -mfma -mf16c -Wno-psabi"
        includes = ["-I", Path(__file__).parent / "simde", "-I", simde_include_folder()]
        source = ROOT / "shard/shardline_shard/ops/cpu/kernels/avx512.c"
        subprocess.run(["cc", *flags.split(), *includes, source, "-o", path, "-lm"], check=True)
    library = load_library(str(path))
    assert library.panel_width() == {"neon": 8, "avx2": 16, "avx512": 32}[request.param]
    return lambda dtype=torch.float32, threads=2, **options: CpuOps(
        library, request.param, dtype, threads, **options
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(got, expected, tolerance=2e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@storage_types
@pytest.mark.parametrize(
    ("parts", "inputs"), [([1], 1), ([5, 70, 3], 37), ([320, 64], 348), ([70], 900)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_and_embed(make_ops, dtype, parts, inputs, has_bias):
    outputs = sum(parts)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs) if has_bias else None
    quantise = dtype == torch.int8
    fast, plain = make_ops(dtype, quantise=quantise), PlainOps(dtype, quantise=quantise)
    ours, theirs = (o.matrix(weight.split(parts), weight.shape, bias) for o in (fast, plain))
    ids = torch.tensor([outputs - 1, *range(outputs)])
    error = fast.embed(ours, ids) - plain.embed(theirs, ids)
    assert error.abs().max() <= (2**-14 * weight.abs().max() if dtype == torch.bfloat16 else 0)

    x = torch.randn(200, inputs)
    whole = fast.linear(x, ours)
    is_rounded = dtype in (torch.bfloat16, torch.int8)
    assert_close(whole, plain.linear(x, theirs), 2**-11 * inputs**0.5 if is_rounded else 1e-4)
    for rows in (*range(15), 49, 133):
        other_threads = make_ops(dtype, threads=1 + rows % 3)
        assert torch.equal(other_threads.linear(x[9 : 9 + rows], ours), whole[9 : 9 + rows])


@pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)
@pytest.mark.parametrize("shape", [(37, 150), (6, 2), (330, 900)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_codes(make_ops, packing, shape, dtype):
    """With a 16-bit dtype, most nibbles are multiplied as whole numbers."""
    compare_packed(PLAIN, "cpu", packing, 2e-5, shape=shape)
    tolerance = 2e-5 if dtype == torch.float32 or packing.bits == 8 or packing.listed else 1e-3
    matrix = compare_packed(make_ops(dtype), "cpu", packing, tolerance, (1, 4, 140), shape)
    x, _ = with_outliers("x", 1e4, 2, 200, inputs=shape[1])
    x[::2] = torch.randn(100, shape[1])
    whole, weight = make_ops().linear(x, matrix), make_ops().embed(matrix, torch.arange(shape[0]))
    bias = make_ops().linear(0 * x, matrix)
    assert_no_worse_than_bfloat16(whole - bias, x, weight)
    for rows in (*range(10), 49):
        other_threads = make_ops(threads=1 + rows % 3)
        assert torch.equal(other_threads.linear(x[9 : 9 + rows], matrix), whole[9 : 9 + rows])


@pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)
@dtypes
def test_codes_take_the_memory_that_is_stated(make_ops, packing, dtype):
    codes, _ = random_codes(packing, 64, 256)
    memory = make_ops(dtype).matrix([codes], (64, 256), None, packing=packing).memory
    assert sum(t.nbytes for t in memory if t is not None) == packing.num_bytes(64, 256)


def test_the_largest_sum_of_nibbles_does_not_overflow(make_ops):
    ops, codes = make_ops(torch.bfloat16), Codes(torch.full((2, 64), 15).char(), torch.ones(2, 1))
    matrix = ops.matrix([codes], (2, 64), None, packing=PACKINGS["nf4"])
    for rows in (1, 9):
        assert_close(ops.linear(torch.ones(rows, 64), matrix), torch.full((rows, 2), 64.0), 2e-4)


def packed(ops, weight):
    return ops.matrix([weight], weight.shape, None)


def read_back(ops, weight):
    return ops.embed(packed(ops, weight), torch.arange(len(weight)))


def test_packing_keeps_every_bfloat16_among_its_like(make_ops):
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(-1, INT8.group)
    weight = every[(every.isfinite() & (every.abs() > 2**-100)).all(1)]
    assert len(weight) > 800
    assert torch.equal(read_back(make_ops(torch.bfloat16), weight), weight.float())


@pytest.mark.parametrize("spread", [0, 1, 8])
def test_packing_changes_only_weights_far_below_their_groups_largest(make_ops, spread):
    shape = (700, 4, INT8.group)
    weight = (torch.randn(shape) * (torch.randn(shape) * spread).exp()).bfloat16().float()
    weight[torch.rand(shape) < 0.1] = 0
    error = (read_back(make_ops(torch.bfloat16), weight.flatten(1)).view(shape) - weight).abs()
    largest = weight.abs().amax(2, keepdim=True)
    assert (error <= 2**-14 * largest).all()
    assert not error[(weight.abs() >= largest / 64) | (weight == 0)].any()


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_whole_numbers_err_far_less_than_rounding_x_to_bfloat16(make_ops, spread):
    ops, weight = make_ops(torch.bfloat16), torch.randn(700, 532).bfloat16()
    x = torch.randn(60, 532) * (torch.randn(60, 532) * spread).exp()
    exact = x.double() @ weight.double().T
    rounded = x.bfloat16().double() @ weight.double().T
    assert (ops.linear(x, packed(ops, weight)) - exact).norm() < (rounded - exact).norm() / 12


def test_packed_weights_take_about_three_quarters_of_the_memory(make_ops):
    weight = torch.randn(256, 1024).bfloat16()
    memory = packed(make_ops(torch.bfloat16), weight).memory
    assert sum(t.nbytes for t in memory if t is not None) < 0.77 * weight.nbytes


whole_weights = pytest.mark.parametrize("quantise", [False, True], ids=["bfloat16", "int8"])


@whole_weights
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e30])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("count", [1, 4, 15, 16, 17, 62, 200])
def test_the_largest_whole_sums_do_not_overflow(make_ops, quantise, size, rows, count):
    """A sum is largest when x and the weights point the same way."""
    ops, row = make_ops(torch.bfloat16, quantise=quantise), (torch.arange(200) < count).float()
    steps = 1 + torch.arange(128) / 128
    factors = torch.cat([steps, -steps])
    out = ops.linear((row * size).repeat(rows, 1), packed(ops, factors.outer(row)))
    torch.testing.assert_close(out, (count * size * factors).expand(rows, -1), rtol=2e-4, atol=0)


@whole_weights
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_rounding_x_hides_no_fault(make_ops, quantise, fault):
    ops, x = make_ops(torch.bfloat16, quantise=quantise), torch.randn(70, 70).fill_diagonal_(fault)
    assert not ops.linear(x, packed(ops, torch.randn(3, 70))).isfinite().any()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_packing_hides_no_fault(make_ops, fault):
    ops, weight = make_ops(torch.bfloat16), torch.randn(71, 70).fill_diagonal_(fault)
    is_finite = ops.linear(torch.randn(3, 70), packed(ops, weight)).isfinite()
    assert is_finite.tolist() == [[False] * 70 + [True]] * 3
    assert not read_back(ops, weight).diagonal().isfinite().any()


def test_the_bound_on_a_weights_error_is_reached(make_ops):
    """Large weights fill the group, so its length sets the scale, and the last is half a step."""
    weight = torch.ones(32, INT8.group)
    weight[0, -1] = 2**-13
    assert (read_back(make_ops(torch.bfloat16), weight) - weight).abs().max() == 2**-13


def spread_out(rows, spread):
    """[rows, 3 groups], a tenth of them zeros."""
    shape = (rows, 3 * INT8.group)
    return torch.randn(shape) * (torch.randn(shape) * spread).exp() * (torch.rand(shape) > 0.1)


def assert_within_a_512th_of_the_median(got, values):
    error, sizes = (t.abs().unflatten(1, (-1, INT8.group)) for t in (got - values, values))
    median = sizes.masked_fill(sizes == 0, torch.nan).nanmedian(2, keepdim=True).values
    assert (error <= 2**-9 * median).all()
    return error, sizes


@pytest.mark.parametrize("spread", [0, 0.5, 1, 2, 8])
def test_weights_stay_within_their_stated_bounds(make_ops, spread):
    weight = spread_out(700, spread).bfloat16().float()
    weight[::100, 5] *= 2**20
    got = read_back(make_ops(torch.bfloat16), weight)
    error, sizes = assert_within_a_512th_of_the_median(got, weight)
    largest = sizes.amax(2, keepdim=True)
    assert (error <= 2**-13 * largest).all()
    assert not error[sizes >= largest / 32].any()


@pytest.mark.parametrize("spread", [0, 1, 2, 8])
def test_x_stays_within_its_stated_bound(make_ops, spread):
    """int8 keeps no weight apart, so its identity matrix shows x as it was rounded."""
    ops, x = make_ops(torch.bfloat16, quantise=True), spread_out(700, spread)
    x[::100, 5] *= 2**20
    got = ops.linear(x, packed(ops, 127 * torch.eye(x.shape[1]))) / 127
    is_exact = torch.isclose(got, x, rtol=2**-22, atol=0)  # but for float32's own rounding
    assert_within_a_512th_of_the_median(torch.where(is_exact, x, got), x)


def places(rows, count, inputs):
    """`count` inputs of each group, drawn anew for each row."""
    draws = torch.rand(rows, -(-inputs // INT8.group), INT8.group)
    return (draws.argsort(2) < count).flatten(1)[:, :inputs]


def with_outliers(kind, size, count, rows=20, outputs=70, inputs=180):
    """Against a zero or a tiny value, an outlier adds too little to hide the others' error."""
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    channels = places(1, count, inputs)
    others = channels.roll(1) & ~channels
    x_factors, weight_factors = {
        "x": ([(places(rows, count, inputs), size)], []),
        "weights": ([], [(places(outputs, count, inputs), size)]),
        "both": ([(channels, size)], [(channels, size)]),
        "x, on zeros": ([(channels, size)], [(channels, 0)]),
        "x, on small weights": ([(channels, size)], [(channels, 1 / 40)]),
        "x, on tiny weights": ([(channels, size)], [(channels, 1 / size)]),
        "weights, on zeros": ([(channels, 0)], [(channels, size)]),
        "weights, on tiny x": ([(channels, 1 / size)], [(channels, size)]),
        "a few weights, on zeros": (
            [(channels, 0)],
            [(channels & (torch.arange(outputs) % 9 == 0)[:, None], size)],
        ),
        "each, where the other is tiny": (
            [(channels, size), (others, 1 / size)],
            [(channels, 1 / size), (others, size)],
        ),
    }[kind]
    for values, factors in ((x, x_factors), (weight, weight_factors)):
        for where, factor in factors:
            values *= torch.where(where, factor, 1.0)
    return x, weight.bfloat16()


def assert_no_worse_than_bfloat16(got, x, weight):
    """Which is granted exact sums, and a result that is not rounded."""
    exact = x.double() @ weight.double().T
    rounded = x.bfloat16().double() @ weight.double().T
    assert (got - exact).norm() < (rounded - exact).norm()


OUTLIERS = [
    *("x", "weights", "both", "x, on zeros", "x, on small weights", "x, on tiny weights"),
    *("weights, on zeros", "weights, on tiny x", "a few weights, on zeros"),
    "each, where the other is tiny",
]


@pytest.mark.parametrize("kind", OUTLIERS)
def test_outliers_leave_a_product_no_worse_than_bfloat16(make_ops, kind):
    ops = make_ops(torch.bfloat16)
    # In a column of its own, what fills most of a group is no outlier.
    counts = [1, 4, 20] if kind.startswith("a few") else [1, 4, 20, 32, 60]
    for size, count in product([1e2, 1e3, 1e4, 1e6], counts):
        x, weight = with_outliers(kind, size, count)
        assert_no_worse_than_bfloat16(ops.linear(x, packed(ops, weight)), x, weight)


@pytest.mark.parametrize("kind", ["x", "x, on zeros", "x, on tiny weights"])
def test_outliers_in_x_add_no_more_than_bfloat16_to_the_error_of_int8(make_ops, kind):
    ops = make_ops(torch.bfloat16, quantise=True)
    for size, count in product([1e2, 1e3, 1e4, 1e6], [1, 4, 20]):
        x, weight = with_outliers(kind, size, count)
        held = as_int8(weight)
        assert_no_worse_than_bfloat16(ops.linear(x, packed(ops, weight)), x, held)


@whole_weights
@pytest.mark.parametrize("count", [1, 30])
def test_outliers_give_the_same_bits_in_any_company(make_ops, quantise, count):
    x, weight = with_outliers("each, where the other is tiny", 1e4, count, 140, inputs=1610)
    x[::3] = torch.randn(47, 1610)
    bias, ops = torch.randn(70), make_ops(torch.bfloat16, quantise=quantise)
    whole = ops.linear(x, ops.matrix([weight], weight.shape, bias))
    for rows in (*range(1, 11), 49):
        other = make_ops(torch.bfloat16, threads=1 + rows % 3, quantise=quantise)
        in_parts = other.matrix(weight.split(rows), weight.shape, bias)
        assert torch.equal(other.linear(x[9 : 9 + rows], in_parts), whole[9 : 9 + rows])


@whole_weights
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_outliers_hide_no_fault(make_ops, quantise, fault):
    ops = make_ops(torch.bfloat16, quantise=quantise)
    x, weight = with_outliers("each, where the other is tiny", 1e4, 9, 70, 71, 70)
    assert not ops.linear(x.clone().fill_diagonal_(fault), packed(ops, weight)).isfinite().any()
    is_finite = ops.linear(x, packed(ops, weight.fill_diagonal_(fault))).isfinite()
    assert is_finite.tolist() == [[False] * 70 + [True]] * 70


@pytest.mark.parametrize(("spread", "count", "most_bits"), [(0, 1, 12.7), (8, 32, 28.4)])
def test_outliers_take_a_bounded_amount_of_memory(make_ops, spread, count, most_bits):
    weight = with_outliers("both", 1e4, count, outputs=256, inputs=1024)[1]
    weight = weight * (torch.randn(weight.shape) * spread).exp()
    memory = packed(ops := make_ops(torch.bfloat16), weight).memory
    most_bits += 32 / ops.block_size if spread else 0  # every input is then listed, for each panel
    assert 8 * sum(t.nbytes for t in memory if t is not None) < most_bits * weight.numel()


@pytest.mark.parametrize("shape", [(1, 3), (5, 50), (40, 576)])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_norm(make_ops, shape, centred, has_update):
    x, update = torch.randn(shape) + 2, torch.randn(shape) if has_update else None
    norm = Norm(
        torch.randn(shape[1]), torch.randn(shape[1]) if centred else None, 1e-2, centred, 0.7
    )
    expected = PlainOps(torch.float32).add_norm(x, update, norm)
    assert_close(make_ops().add_norm(x.clone(), update, norm), expected)


@pytest.mark.parametrize("shape", [(2, 3, 5), (40, 4, 64)])
def test_a_narrow_norm_applies_to_each_head(make_ops, shape):
    x, update = torch.randn(2, *shape).flatten(2)
    norm = Norm(torch.randn(shape[2]), None, 1e-2, False, 0.7)
    assert_close(make_ops().add_norm(x.clone(), update, norm), PLAIN.add_norm(x, update, norm))


def test_a_norm_that_overflows_gives_nan_and_not_zeros(make_ops):
    for ops in (make_ops(), PlainOps(torch.float32)):
        _, out = ops.add_norm(torch.full((1, 20), 1e30), None, Norm(torch.ones(20), None, 0, False))
        assert out.isnan().all()


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(1, 10), (30, 1002)])
def test_activate(make_ops, activation, gated, shape):
    x = torch.randn(shape) * 4
    x[0, :5] = torch.tensor([-1e4, 1e4, 0, -90, torch.nan])
    expected = PlainOps(torch.float32).activate(x, activation, gated)
    assert_close(make_ops().activate(x, activation, gated), expected)


@pytest.mark.parametrize("activation", [Activation.SIGMOID, Activation.SILU])
@pytest.mark.parametrize("count", [1, 7, 301])
def test_gate_and_add(make_ops, activation, count):
    ops, (x, y), gates = make_ops(), torch.randn(2, 30, 301), torch.randn(30, count) * 4
    gates[:4, 0] = torch.tensor([-1e4, 1e4, -90, torch.nan])
    assert_close(ops.gate(x, gates, activation), PLAIN.gate(x, gates, activation))
    assert torch.equal(ops.add(x, y), x + y)


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (5, 5), (32, 8), (130, 3)])
def test_route(make_ops, count, chosen, renormalise):
    scores, routing = torch.randn(70, count) * 3, Routing(count, chosen, renormalise)
    scores[:30] = scores[:30].round()  # ties
    scores[0], scores[1], scores[2, -1] = 0, scores[1] * 1e4, -torch.inf
    scores[3, -1], scores[4, -1], scores[5] = torch.nan, torch.inf, torch.nan
    assert_close(make_ops().route(scores, routing), PLAIN.route(scores, routing), 1e-6)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("groups", "kept"), [(1, 1), (8, 3), (4, 1)])
def test_route_by_groups_with_a_bias_and_gains(make_ops, sigmoid, groups, kept):
    routing, scores = Routing(32, 5, True, sigmoid, groups, kept, 2.5), torch.randn(70, 32) * 3
    vectors = torch.randn(32) / 4, torch.rand(32)
    assert_close(*(ops.route(scores, routing, *vectors) for ops in (make_ops(), PLAIN)), 1e-6)


@pytest.mark.parametrize(("rows", "heads", "dim"), [(1, 1, 3), (9, 6, 37)])
def test_the_ops_that_move_or_scale_columns(make_ops, rows, heads, dim):
    (x, y), weight = torch.randn(2, rows, heads * dim), torch.randn(heads * 5, dim)
    of = torch.stack([torch.arange(heads) // 2, torch.rand(heads)], dim=1)
    norm = WideNorm(torch.randn(heads * dim), of, 4, 1e-3)

    def results(ops):
        stack = ops.matrix([weight], weight.shape, None, delicate=True, stacked=heads)
        return [
            ops.linear_by_head(x, stack),
            ops.affine(x, torch.tensor([0.3]), y[0]),
            ops.affine(x, None, y[0]),
            ops.columns(x, 1, dim),
            ops.join(x, y[:, :heads], heads),
            squares := ops.mean_squares(x, norm),
            ops.wide_norm(y, squares, norm),
        ]

    assert_close(results(make_ops()), results(PLAIN))


@dtypes
@pytest.mark.parametrize(("outputs", "rank", "k"), [(1, 1, 1), (37, 7, 2), (600, 48, 1)])
def test_low_rank_through_slots_that_are_written_again(make_ops, dtype, outputs, rank, k):
    both, shapes = (make_ops(dtype), PlainOps(dtype)), ((rank, 21), (outputs, rank))
    stacks = [[ops.blank(5, shape, is_split=True) for shape in shapes] for ops in both]
    for rows in 1, 9, 700:
        down, up = ((torch.randint(-9, 10, (1, 2, *shape)) / 16).to(dtype) for shape in shapes)
        up[:, 0, : outputs // 2, rank // 3 :] = up[:, 0, outputs // 2 :, : rank // 3] = 0
        up[:, 1, :40] = 0
        x, out = torch.randn(rows, 21), torch.randn(rows * k, outputs)
        chosen = torch.randint(-1, 5, (rows, k), dtype=torch.int32)
        for ops, own in zip(both, stacks, strict=True):
            for stack, values in zip(own, (down, up), strict=True):
                ops.write(stack, rows % 4, values)
        got, expected = (
            ops.add_low_rank(out.clone(), x, *own, chosen)
            for ops, own in zip(both, stacks, strict=True)
        )
        assert_close(got, expected)
        alone = both[0].add_low_rank(out[-k:].clone(), x[-1:], *stacks[0], chosen[-1:])
        assert torch.equal(alone, got[-k:])


@pytest.mark.parametrize("shape", [(1, 1, 3), (9, 8, 301)])
def test_weighted_sum(make_ops, shape):
    x, weights = torch.randn(shape).flatten(0, 1), torch.rand(shape[:2])
    x[0, 0], weights[0, 0] = torch.nan, 0
    assert_close(make_ops().weighted_sum(x, weights), PLAIN.weighted_sum(x, weights))


@storage_types
@pytest.mark.parametrize(
    ("outputs", "inputs", "has_bias", "is_shared"),
    [(1, 37, False, True), (70, 2, False, False), (75, 180, True, True), (64, 132, True, False)],
)
def test_grouped_linear(make_ops, dtype, outputs, inputs, has_bias, is_shared):
    """Entry 0 has several blocks of rows, entry 3 has one row, and entry 4 has none."""
    entries, tokens, k, quantise = 6, 100, 3, dtype == torch.int8
    fast, plain = make_ops(dtype, quantise=quantise), PlainOps(dtype, quantise=quantise)
    weight = torch.randn(entries * outputs, inputs)
    bias = torch.randn(len(weight)) if has_bias else None
    chosen = torch.tensor([0, 0, 0, 0, 0, 1, 2, 5, -1, -7])[torch.randint(10, (tokens, k))].int()
    chosen[9], each = torch.tensor([3, -1, 0]), 1 if is_shared else k
    x = torch.randn(tokens * each, inputs)
    ours, theirs = (
        ops.matrix(weight.split(50), weight.shape, bias, stacked=entries) for ops in (fast, plain)
    )
    tolerance = 2**-10 * inputs**0.5 if dtype in (torch.bfloat16, torch.int8) else 1e-4
    got = fast.grouped_linear(x, ours, chosen)
    assert_close(got, plain.grouped_linear(x, theirs, chosen), tolerance)

    # With outliers on both sides, each row has the bits that its matrix alone gives it.
    x[::3, -1] *= 1e4
    weight[::40, 0] *= 1e4
    stack = fast.matrix(weight.split(7), weight.shape, bias, stacked=entries)
    expected = torch.zeros(tokens * k, outputs)
    for entry, own in enumerate(torch.arange(len(weight)).split(outputs)):
        alone = fast.matrix([weight[own]], (outputs, inputs), bias[own] if has_bias else None)
        rows = chosen.flatten() == entry
        expected[rows] = fast.linear(x.repeat_interleave(k // each, 0)[rows], alone)
    for first, end, threads in [(0, 100, 3), (9, 10, 1), (9, 10, 3), (5, 17, 2), (0, 0, 2)]:
        other = make_ops(dtype, threads=threads)
        got = other.grouped_linear(x[first * each : end * each], stack, chosen[first:end])
        assert torch.equal(got, expected[first * k : end * k])


def test_a_choice_beyond_the_stack_gives_nan(make_ops):
    ops, chosen = make_ops(), torch.tensor([[2, 1, 2**31 - 1]]).int()
    stack = ops.matrix([torch.ones(6, 4)], (6, 4), None, stacked=2)
    expected = torch.tensor([[torch.nan], [4], [torch.nan]]).expand(3, 3)
    assert_close(ops.grouped_linear(torch.ones(1, 4), stack, chosen), expected)


def attend(ops, shape, norms, rotations, sequences, steps):
    """Feed each sequence in the stretches that `steps` lists, through scattered, dirty blocks.

    The layer has the second table, whose entries before the window are -1 or a dirty block.
    """
    each = max(map(len, sequences)) // ops.block_size + 1
    num_blocks = 3 * each
    cache = ops.paged(Paged(shape.kv_heads, shape.head_dim, None, shape.latent > 0), num_blocks + 1)
    sinks = torch.linspace(-3, 6, shape.heads) if shape.window else None
    for memory in (cache.keys, cache.values)[: 1 if shape.latent else 2]:
        memory.view(torch.uint8).fill_(255)  # NaN in every type
    order = random.Random(0).sample(range(num_blocks), num_blocks)

    def tables(i, start):
        gone = max(0, start + 1 - (shape.window or start + 1)) // ops.block_size
        return [num_blocks] * each, ([-1, num_blocks] * each)[:gone] + order[i::3][gone:]

    outputs = [[] for _ in sequences]
    for step in steps:
        plan = [Span([0] * (b - a), a, tables(i, a), b, b) for i, a, b in step]
        qkv = torch.cat([sequences[i][a:b] for i, a, b in step])
        own = None if rotations is None else torch.cat([rotations[:, a:b] for _, a, b in step], 1)
        out = ops.attention(qkv, shape, norms, KV(cache, 1), ops.step(plan, own), sinks)
        for (i, _, _), own in zip(step, out.split([b - a for _, a, b in step]), strict=True):
            outputs[i].append(own)
    return torch.cat([torch.cat(own) for own in outputs])


@dtypes
@pytest.mark.parametrize(
    ("shape", "rotated_pairs", "has_norms"),
    [
        (Attention(9, 3, 64, 0.3, rope=0), 32, False),
        (Attention(4, 4, 8, 0.3), 0, False),
        (Attention(7, 1, 80, 0.3, rope=1, window=40), 13, True),
        (Attention(4, 2, 22, 0.3, rope=0, window=1), 11, False),
        (Attention(6, 2, 16, 0.9, rope=1, window=19, soft_cap=2.0), 8, False),
        (Attention(4, 2, 16, 0.3, growth=0.5, growth_period=7), 8, False),  # others have rope
        (Heads(7, 1, 48, 0.2, rope=0, pairs=4, adjacent=True, latent=40), 6, False),
        (Heads(2, 1, 26, 0.2, rope=1, latent=20), 3, False),
    ],
)
def test_attention(make_ops, dtype, shape, rotated_pairs, has_norms):
    width = sum(shape.counts) * shape.head_dim
    sequences = [torch.randn(length, width) for length in (101, 33, 1)]
    rotations = torch.rand(2, 101, 2, rotated_pairs) if rotated_pairs else None
    norms = [Norm(torch.randn(shape.head_dim), None, 1e-3, False) for _ in "qk"] * has_norms or None
    whole = [[(0, 0, 101), (1, 0, 33), (2, 0, 1)]]
    pieces = [[(0, 0, 17)], [(1, 0, 31), (0, 17, 99)], [(0, 99, 100), (2, 0, 1), (1, 31, 32)]]
    pieces.append([(1, 32, 33), (0, 100, 101)])

    got = attend(make_ops(dtype), shape, norms, rotations, sequences, whole)
    # A norm's last bit can tip a key to the next 16-bit number.
    tolerance = 2e-2 if has_norms and dtype != torch.float32 else 2e-5
    assert_close(
        got, attend(PlainOps(dtype), shape, norms, rotations, sequences, pieces), tolerance
    )
    assert torch.equal(
        got, attend(make_ops(dtype, threads=3), shape, norms, rotations, sequences, pieces)
    )


@pytest.mark.parametrize(
    "shape",
    [
        Attention(8, 1, 20, 1.0),
        Attention(2, 2, 8, 0.3, window=300),
        Attention(2, 1, 8, 0.3, window=3, soft_cap=2.0),
        Heads(3, 1, 26, 0.2, latent=20),
    ],
)
def test_a_long_context_gives_the_same_whether_or_not_threads_share_its_parts(make_ops, shape):
    sequences = [torch.randn(n, sum(shape.counts) * shape.head_dim) for n in (780, 259)]
    ends = [0, 254, 259, 511, 512, 513, 555, 556, 767, 770, 779, 780]
    pieces = [[(0, a, b)] for a, b in pairwise(ends)] + [[(1, 0, 258)]]
    pieces[-2:] = pieces[-1], [*pieces[-2], (1, 258, 259)]
    whole = [[(0, 0, 780), (1, 0, 259)]]

    got = attend(make_ops(threads=1), shape, None, None, sequences, whole)
    assert_close(got, attend(PLAIN, shape, None, None, sequences, whole))
    assert torch.equal(got, attend(make_ops(threads=9), shape, None, None, sequences, pieces))


DELTA = DeltaHeads(2, 4, 10, 40)


def recur(ops, heads, kernel, sequences, steps, is_mamba=False):
    """Convolve each sequence's [qkv and gates], and apply the delta rule to it as it came.

    A step lists (sequence, start, end, drafted). Drafts are NaN, as slots are at first. A sequence
    moves to its other slot after each span of odd length.
    """
    channels = 2 * heads.key_heads * heads.key_dim + heads.value_heads * heads.value_dim
    draws = torch.Generator().manual_seed(0)
    taps = torch.randn(channels, kernel, generator=draws)
    a_log, *others = torch.randn(2 + is_mamba, heads.value_heads, generator=draws)
    rates, shape = (a_log - 3, *others), (heads.value_heads, heads.key_dim, heads.value_dim)
    history, memory = (ops.slots(s, 6).fill_(torch.nan) for s in ((kernel - 1, channels), shape))
    slot_of, outputs = [0, 2, 4], [[] for _ in sequences]
    for listed in steps:
        plan, rows = [], []
        for i, a, b, drafted in listed:
            slots = slot_of[i], slot_of[i] ^ (b - a) % 2
            slot_of[i] = slots[1]
            plan.append(Span([0] * (b - a + drafted), a, [range(20)], b, b, "", slots, drafted))
            rows += sequences[i][a:b], torch.full((drafted, sequences[i].shape[1]), torch.nan)
        step, (qkv, gates) = ops.step(plan, None), torch.cat(rows).tensor_split([channels], 1)
        out = torch.cat(
            [
                ops.convolve(qkv, taps, Activation.SILU, history, step),
                ops.delta_rule(qkv, gates, heads, rates, memory, step),
            ],
            dim=1,
        )
        for (i, *_), own in zip(listed, out.split([*map(len, rows)])[::2], strict=True):
            outputs[i].append(own)
    return torch.cat([torch.cat(own) for own in outputs])


def delta_inputs(heads, length):
    width = 2 * heads.key_heads * heads.key_dim + heads.value_heads * (heads.value_dim + 2)
    return torch.randn(length, width)


@pytest.mark.parametrize(
    ("heads", "kernel"), [(DELTA, 4), (DeltaHeads(1, 1, 3, 5), 1), (DeltaHeads(1, 3, 128, 128), 5)]
)
@pytest.mark.parametrize("is_mamba", [False, True])
def test_convolve_and_delta_rule(make_ops, heads, kernel, is_mamba):
    sequences = [delta_inputs(heads, length) for length in (40, 9, 1)]
    sequences[0][20, -1], sequences[0][21, -1], sequences[0][22] = 100, -100, 0
    whole = [[(0, 0, 40, 0), (1, 0, 9, 0), (2, 0, 1, 0)]]
    pieces = [[(0, 0, 1, 2)], [(1, 0, 2, 0), (0, 1, 3, 0)], [(0, 3, 36, 0), (2, 0, 1, 0)]]
    pieces += [[(1, 2, 8, 1), (0, 36, 37, 5)], [(0, 37, 39, 0)], [(0, 39, 40, 0), (1, 8, 9, 0)]]

    got = recur(make_ops(), heads, kernel, sequences, whole, is_mamba)
    assert got.isfinite().all()
    case = heads, kernel, sequences, pieces, is_mamba
    assert_close(got, recur(PLAIN, *case), 5e-4 if is_mamba else 2e-5)  # its q and k are long
    for threads in (1, 3):
        assert torch.equal(got, recur(make_ops(threads=threads), *case))


@pytest.mark.parametrize("column", [0, 20, 40, -8, -1], ids=["q", "k", "v", "b", "a"])
def test_a_recurrent_state_hides_no_fault_and_keeps_it_to_its_sequence(make_ops, column):
    sequences = [delta_inputs(DELTA, 6), delta_inputs(DELTA, 6)]
    sequences[0][2, column] = torch.nan
    sequences[0][3, -4:] = 1e6  # a decay of exactly 0
    steps = [[(0, 0, 3, 0), (1, 0, 3, 0)], [(0, 3, 6, 0), (1, 3, 6, 0)]]
    got = recur(make_ops(), DELTA, 4, sequences, steps)
    assert_close(got, recur(PLAIN, DELTA, 4, sequences, steps))
    assert got[2, 200:].isnan().any()
    assert got[6:].isfinite().all()


def test_a_fading_state_skips_the_denormals_and_leaves_them_to_torch(make_ops):
    ops, heads = make_ops(), DeltaHeads(1, 2, 4, 4)
    memory = ops.slots((2, 4, 4), 1).fill_(1e-30)
    step = ops.step([Span([0] * 30, 1, [range(2)], 31, 31)], None)
    halving = torch.zeros(2), torch.zeros(2)  # softplus(0) is ln 2
    ops.delta_rule(torch.zeros(30, 16), torch.zeros(30, 4), heads, halving, memory, step)
    assert not memory.any()
    assert (torch.full((2**17,), 1e-30) * 2.0**-30).all()  # enough for all of torch's threads


def every_op(ops):
    """For each op, a function of its tensors, and tensors that it takes."""
    ones, gated = torch.ones(4), Activation.SILU
    matrix, stack = (ops.matrix([torch.randn(8, 4)], (8, 4), None, stacked=n) for n in (0, 2))
    heads, delta, routing = Attention(2, 1, 4, 0.5), DeltaHeads(1, 2, 2, 2), Routing(4, 2, True)
    kv, history, memory = (
        KV(ops.paged(heads.state, 1), 0),
        ops.slots((3, 4), 1),
        ops.slots((2, 2, 2), 1),
    )
    step = ops.step([Span([0] * 3, 0, [[0]], 3, 3)], None)

    def rows(*widths):
        return [torch.randn(3, width) for width in widths]

    def norm(weight):
        return Norm(weight, None, 1e-5, False)

    return {
        "embed": (lambda ids: ops.embed(matrix, ids), [torch.tensor([7, 0, 2])]),
        "linear": (lambda x: ops.linear(x, matrix), rows(4)),
        "add": (ops.add, rows(4, 4)),
        "add_norm": (lambda x, y, w: ops.add_norm(x, y, norm(w)), [*rows(4, 4), ones.cumsum(0)]),
        "activate": (lambda x: ops.activate(x, gated, True), rows(4)),
        "gate": (lambda x, gates: ops.gate(x, gates, gated), rows(4, 2)),
        "attention": (
            lambda x, w: ops.attention(x, heads, (norm(w), norm(w)), kv, step),
            [*rows(16), ones.cumsum(0)],
        ),
        "route": (lambda x: ops.route(x, routing), rows(4)),
        "grouped_linear": (
            lambda x, chosen: ops.grouped_linear(x, stack, chosen),
            [*rows(4), torch.tensor([[0, 1], [1, -1], [0, 0]]).int()],
        ),
        "weighted_sum": (ops.weighted_sum, [torch.randn(6, 4), *rows(2)]),
        "convolve": (
            lambda x, taps: ops.convolve(x, taps, gated, history, step),
            [*rows(4), torch.randn(4, 4)],
        ),
        "delta_rule": (
            lambda x, gates, *rates: ops.delta_rule(x, gates, delta, rates, memory, step),
            [*rows(8, 4), torch.randn(2), torch.randn(2)],
        ),
    }


def test_every_op_reads_a_strided_tensor_as_its_values(make_ops):
    for name, (op, tensors) in every_op(make_ops()).items():
        strided = [torch.stack([t, t * 0], dim=-1)[..., 0] for t in tensors]
        assert not any(t.is_contiguous() for t in strided)
        torch.testing.assert_close(op(*strided), op(*tensors), atol=0, rtol=0, msg=name)


def test_every_op_refuses_another_type_device_or_shape(make_ops):
    for name, (op, tensors) in every_op(make_ops()).items():
        for at, right in enumerate(tensors):
            wrong = [right.half(), right.to("meta"), right[None]]
            if name not in ("embed", "weighted_sum") and right.is_floating_point():
                wrong.append(torch.cat([right, right[..., :1]], dim=-1))
            if len(tensors) > 1:
                wrong.append(torch.cat([right, right[:1]]))
            for tensor in wrong:
                with pytest.raises(ValueError, match=r"A CPU kernel takes|does not fit"):
                    op(*tensors[:at], tensor, *tensors[at + 1 :])


@pytest.mark.parametrize(
    ("span", "heads", "table", "message"),
    [
        (Span([0], 40, [[0]], 1, 1), Attention(1, 1, 4, 1), 0, "too short"),
        (Span([0], 0, [[0], [2]], 1, 1), Attention(1, 1, 4, 1), 0, "beyond 2 blocks"),
        (Span([0], 0, [[0]], 1, 1, slots=(0, 3)), Attention(1, 1, 4, 1), 0, r"\(0, 3\), of 3"),
        (Span([0], 0, [[0]], 1, 1), Attention(1, 1, 4, 1), 1, "1 block tables"),
        (Span([0], 0, [[0]], 1, 1), Attention(1, 1, 4, 1, rope=0), 0, "no rotations"),
        (Span([0], 0, [[0]], 1, 1), Attention(4, 1, 2, 1), 0, "does not fit"),
    ],
)
def test_a_step_that_does_not_fit_the_state_is_refused(make_ops, span, heads, table, message):
    ops = make_ops()
    kv, _ = KV(ops.paged(Paged(1, 4), 2), table), ops.slots((1,), 3)
    with pytest.raises(ValueError, match=message):
        ops.attention(torch.ones(1, 12), heads, None, kv, ops.step([span], None))


@pytest.mark.parametrize(
    ("parts", "stacked", "message"),
    [
        ([(5, 4)], 0, "Only 5 rows"),
        ([(5, 4), (2, 4)], 0, "at row 5"),
        ([(6, 3)], 0, "at row 0"),
        ([(6, 4)], 4, "4 equal"),
    ],
)
def test_parts_that_do_not_make_the_matrix_are_refused(make_ops, parts, stacked, message):
    with pytest.raises(ValueError, match=message):
        make_ops().matrix(map(torch.ones, parts), (6, 4), None, stacked=stacked)


def test_a_replay_gives_what_the_calls_give(make_ops):
    ops = make_ops()
    matrix = ops.matrix([torch.randn(20, 20)], (20, 20), None)
    norm = Norm(torch.randn(20), None, 1e-5, False)

    def layers(residual, step):
        update = None
        for _ in range(3):
            residual, x = ops.add_norm(residual, update, norm)
            update = ops.linear(ops.linear(x, matrix), matrix)
        return update

    inputs = [torch.randn(rows, 20) for rows in (1, 3, 1, 70, 3, 1)]
    replayed = [ops.replay(layers, x.clone(), ()) for x in inputs]
    assert all(torch.equal(got, layers(x, ())) for got, x in zip(replayed, inputs, strict=True))


def test_experts_and_recurrent_layers_are_replayed(make_ops):
    net = DeltaNet(1, 2, 8, 8, 4, Activation.SILU)
    experts = Experts(Routing(6, 5, True), Mlp(12, Activation.SILU), Mlp(12, Activation.SILU))
    shapes = {"delta_qkv": (32, 16), "delta_gates": (4, 16), "output_gate": (16, 16)}
    shapes |= {"delta_out": (16, 16), "router": (6, 16), "shared_gate": (1, 16)}
    shapes |= {"mlp_in": (24, 16), "mlp_out": (16, 12)}
    shapes |= {"experts_in": (6 * 24, 16), "experts_out": (6 * 16, 12)}
    ops, sizes_run = make_ops(torch.bfloat16), []
    w = {
        name: ops.matrix([torch.randn(shape) / 4], shape, None, stacked=6 * ("experts" in name))
        for name, shape in shapes.items()
    }
    w |= {"taps": torch.randn(32, 4), "a_log": torch.randn(2) - 3, "dt_bias": torch.randn(2)}
    w["delta_norm"] = Norm(torch.randn(8), None, 1e-5, False)
    replayed_state, called_state = ([ops.slots(s, 64) for s in net.state.shapes] for _ in "ab")

    def layer(x, step, state=replayed_state):
        sizes_run.extend([len(x)] * (state is replayed_state))
        at = Pass(ops, step, lambda part: part, x)
        return experts.forward(at, net.forward(at, x, w | {"state": state}), w)

    # The same number of rows comes again as other spans, which choose other experts.
    for start, lengths in enumerate([[1] * 64, [1], [3], [1], [2, 1], [60, 4], [1, 1, 1]]):
        plan = [Span([0] * n, start, [range(5)], 0, 0, "", (i, i)) for i, n in enumerate(lengths)]
        x, step = torch.randn(sum(lengths), 16), ops.step(plan, None)
        assert torch.equal(ops.replay(layer, x, step), layer(x, step, called_state))
    assert sizes_run == [64, 1, 3]


@pytest.mark.parametrize(
    ("name", "torch_op"),
    [
        ("mul", lambda x: x * 2),
        ("add_", lambda x: x.add_(1)),
        ("__setitem__", lambda x: x.__setitem__(0, 1) or x),
        ("softmax", lambda x: torch.softmax(x, 1)),
        ("tolist", lambda x: x if x.tolist()[0][0] > 0 else None),
    ],
)
def test_a_torch_op_in_a_recorded_step_is_an_error(make_ops, name, torch_op):
    ops, x = make_ops(), torch.ones(2, 4)

    def layer(x, step):
        return ops.add(torch_op(ops.add(x, x)), x)

    for _ in range(2):  # no half-made recording is kept
        with pytest.raises(RuntimeError, match=rf"called torch\S*\.{name} while"):
            ops.replay(layer, x, ())
    assert torch.equal(ops.replay(lambda x, step: ops.add(x, x), x, ()), x * 2)
