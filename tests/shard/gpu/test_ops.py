"""The GPU's ops, with Triton and without, against the plain ones on the CPU."""

import pytest
import torch

from shardline_shard.base.plan import Span
from shardline_shard.ops.gpu import ops, steps
from shardline_shard.ops.gpu.recurrent import RecurrentKernels
from shardline_shard.ops.interface import DeltaHeads
from tests.support import gpu_ops
from tests.support.breadth import mostly_slow
from tests.support.gpu_ops import (
    ATTENTIONS,
    BF16,
    CONVOLUTIONS,
    DELTAS,
    F16,
    F32,
    NORMS,
    PRODUCTS,
    STACKS,
)
from tests.support.packed import PACKINGS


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


def test_a_table_sends_only_what_its_window_covers():
    blocks = [-1] * 500 + [7, 8, 9]
    step = steps.Step([Span([0], 8040, [blocks], 0, 0)], None, torch.device("cpu"))
    assert step.block_table(0, 30).tolist() == [1 - 500, 7, 8, 9]
