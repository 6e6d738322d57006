"""The GPU's ops, with Triton and without, against the plain ones on the CPU."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.plan import Span
from shardline_shard.ops.gpu import attention, ops, steps, vendor
from shardline_shard.ops.gpu.recurrent import RecurrentKernels
from shardline_shard.ops.gpu.runtime import open_gpu
from shardline_shard.ops.interface import DeltaHeads
from shardline_shard.ops.spans import Spans
from tests.support import gpu_ops
from tests.support.breadth import mostly_slow
from tests.support.fake_gpu import H100
from tests.support.gpu_ops import (
    ATTENTIONS,
    BF16,
    CONVOLUTIONS,
    DELTAS,
    F16,
    F32,
    FLOAT8S,
    NORMS,
    PRODUCTS,
    STACKS,
)
from tests.support.packed import PACKINGS

TORCHS_OWN = "flash_attention", "grouped_product"


@pytest.fixture(params=["triton", "torch"])
def make_ops(request, gpu, monkeypatch):
    monkeypatch.setattr(steps, "BUNDLE_VALUES", 9000)
    monkeypatch.setattr(ops, "WIDENED_VALUES", 3000)

    def make(dtype, **options):
        if dtype == BF16 and not gpu.has_bfloat16:
            pytest.skip("this GPU has no bfloat16")
        return gpu_ops.make(gpu, dtype, has_kernels=request.param == "triton", **options)

    return make


@pytest.mark.parametrize("case", PRODUCTS, ids=str)
@pytest.mark.parametrize("quantise", [True, False])
def test_linear_and_embed(make_ops, gpu, case, quantise):
    gpu_ops.compare_product(make_ops(case[0], quantise=quantise), gpu, *case, is_int8=quantise)


@pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)
@pytest.mark.parametrize("dtype", mostly_slow([F16, BF16, F32], F16), ids=str)
def test_codes(make_ops, gpu, dtype, packing):
    gpu_ops.compare_codes(make_ops(dtype), gpu, dtype, packing)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_16_bit_product_is_summed_in_float32(make_ops, gpu, dtype):
    gpu_ops.check_sums(make_ops(dtype), gpu, dtype)


@pytest.mark.parametrize("case", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("quantise", [True, False])
def test_grouped_linear(make_ops, gpu, case, quantise):
    gpu_ops.compare_stack(make_ops(case[0], quantise=quantise), gpu, *case, is_int8=quantise)


def test_a_stack_reaches_past_what_int32_can_address(make_ops, gpu):
    gpu_ops.compare_far_stack(make_ops(F16), gpu, F16)


def test_route_and_weighted_sum(make_ops, gpu):
    gpu_ops.compare_routing(make_ops(F16), gpu, F16)


def test_gate_and_add(make_ops, gpu):
    gpu_ops.compare_gates(make_ops(F16), gpu, F16)


@pytest.mark.parametrize("case", NORMS, ids=str)
def test_add_norm(make_ops, gpu, case):
    gpu_ops.compare_norm(make_ops(case[0]), gpu, *case)


def test_a_norm_that_overflows_gives_nan_and_not_zeros(make_ops, gpu):
    gpu_ops.check_overflow(make_ops(F32), gpu, F32)


@pytest.mark.parametrize("case", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention(make_ops, gpu, case):
    gpu_ops.compare_attention(make_ops(case[0]), gpu, *case)


def test_attention_reaches_past_what_int32_can_address(make_ops, gpu):
    gpu_ops.compare_far_attention(make_ops(F16), gpu, F16)


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolve(make_ops, gpu, case):
    gpu_ops.compare_convolution(make_ops(case[0]), gpu, *case)


@pytest.mark.parametrize("case", DELTAS.values(), ids=DELTAS)
def test_delta_rule(make_ops, gpu, case):
    longest = 6 if case[0] == F32 else 37  # float32 goes a token at a time
    gpu_ops.compare_delta_rule(make_ops(case[0]), gpu, *case, longest=longest)


def test_the_chunked_delta_rule_is_exact_but_for_its_dtype(gpu):
    ops = gpu_ops.make(gpu, F32)
    ops.kernels.recurrent = RecurrentKernels(takes_chunks=True)
    gpu_ops.compare_delta_rule(ops, gpu, F32, DeltaHeads(1, 2, 12, 20))


def test_slots_reach_past_what_int32_can_address(make_ops, gpu):
    gpu_ops.compare_far_slots(make_ops(F16), gpu, F16)


@pytest.mark.parametrize("kv_dtype", FLOAT8S, ids=str)
def test_8_bit_kv_is_rounded_to_nearest_saturates_and_keeps_a_fault(make_ops, gpu, kv_dtype):
    gpu_ops.compare_float8(make_ops(F16, kv_dtype=kv_dtype), gpu, F16)


@pytest.mark.parametrize(("case", "kv_dtype"), [*zip(["grouped", "latent"], FLOAT8S, strict=True)])
def test_attention_over_8_bit_kv(make_ops, gpu, case, kv_dtype):
    gpu_ops.compare_attention(make_ops(F16, kv_dtype=kv_dtype), gpu, *ATTENTIONS[case])


@pytest.mark.parametrize("case", ["odd-window", "latent"])
def test_attention_in_many_parts(gpu, monkeypatch, case):
    monkeypatch.setattr(steps, "PART_TOKENS", 2)
    many = replace(gpu, processors=6)
    gpu_ops.compare_attention(gpu_ops.make(many, ATTENTIONS[case][0]), gpu, *ATTENTIONS[case])


@pytest.mark.parametrize("kv_dtype", [None, FLOAT8S[0]], ids=str)
def test_long_spans_take_torchs_fused_attention_beside_short_ones(gpu, monkeypatch, kv_dtype):
    monkeypatch.setattr(attention, "FUSED_TOKENS", 18)
    own = gpu_ops.make(gpu, F16, kv_dtype=kv_dtype)
    with patch.object(vendor, "flash_attention", wraps=vendor.flash_attention) as fused:
        gpu_ops.compare_attention(own, gpu, *ATTENTIONS["grouped"])
    assert fused.call_count == gpu.has_flash_attention


def test_a_prompts_experts_take_torchs_grouped_product_on_an_h100(plug_in):
    plug_in(H100)
    own = gpu_ops.make(gpu := open_gpu(ShardConfig("", device="cuda"), 0), BF16)
    with patch.object(vendor, "grouped_product", wraps=vendor.grouped_product) as grouped:
        gpu_ops.compare_stack(own, gpu, BF16, (40, 2), (4, 72, 64), False, is_int8=False)
    assert grouped.call_count == 2


@pytest.mark.parametrize("name", TORCHS_OWN)
def test_a_kernel_of_torchs_that_is_wrong_is_left_out(plug_in, monkeypatch, caplog, name):
    plug_in(H100)
    real = getattr(vendor, name)
    monkeypatch.setattr(vendor, name, lambda *given: real(*given).flip(0))
    own = gpu_ops.make(open_gpu(ShardConfig("", device="cuda"), 0), BF16).kernels
    assert [own.attention.has_fused, own.has_grouped] == [n != name for n in TORCHS_OWN]
    assert "it gave a wrong result" in caplog.text


@given(st.lists(st.integers(1, 50_000), min_size=1, max_size=40), st.sampled_from([None, 900]))
def test_attention_is_cut_into_equal_parts_by_the_real_lengths(lengths, window):
    spans = [Span([0], n - 1, [range(3200)], 0, 0) for n in lengths]
    step = steps.Step(spans, None, steps.Tables((1, 40, 3200), torch.device("cpu")), True)
    items = steps.work(step, None, 1, window, 66)
    seen = [min(n, window or n) for n in lengths]
    assert max(items[:, 5] - items[:, 4]) <= sum(seen) / 66 + steps.PART_TOKENS
    assert not (items[2 * 66 :, 7] > 1).any()
    for row, length in enumerate(lengths):
        own = items[(items[:, 0] == row) & (items[:, 1] == 1)]
        assert [*own[:, 4], length] == [length - seen[row], *own[:, 5]]
        assert own[:, 6:].tolist() == [[part, len(own)] for part in range(len(own))]


def test_a_step_sends_only_the_blocks_that_are_new(monkeypatch):
    tables, sent = steps.Tables((1, 2, 600), torch.device("cpu")), []
    monkeypatch.setattr(steps, "send", lambda own, _: sent.append(own[1]) or torch.tensor(own))

    def blocks_at(*starts):
        spans = [Span([0], at, [range(key, 9999)], 0, 0, key=key) for key, at in starts]
        offsets = tables.update(Spans.of(spans))
        return [
            int(tables.blocks[0, o + at // 16]) for o, (_, at) in zip(offsets, starts, strict=True)
        ]

    assert blocks_at((1, 8014), (2, 3)) == [501, 2]
    assert blocks_at((2, 4), (1, 8015)) == [2, 501]
    assert blocks_at((1, 8016)) == [502]
    assert blocks_at((3, 0), (1, 8017)) == [3, 502]
    assert blocks_at((2, 5), (1, 8018)) == [2, 502]
    assert [*map(len, sent)] == [502, 1, 1, 1]
