"""Every kernel against the plain ops: the tests' awkward cases, and then real models' sizes."""

from functools import partial

import torch

from tests.support import gpu_ops
from tests.support.gpu_ops import BF16, F16, SHAPES
from tests.support.packed import PACKINGS


def checks(gpu, is_small):
    def check(name, compare, dtype, *case, quantise=False, kv_dtype=None, **options):
        def run(folder):
            compare(
                gpu_ops.make(gpu, dtype, quantise=quantise, kv_dtype=kv_dtype),
                gpu,
                dtype,
                *case,
                **options,
            )

        if dtype != BF16 or gpu.has_bfloat16:
            yield f"{name}, {str(dtype).removeprefix('torch.')}", run

    half = BF16 if gpu.has_bfloat16 else F16
    products, norms = [*gpu_ops.PRODUCTS], [*gpu_ops.NORMS]
    stacks = {**gpu_ops.STACKS}
    if not is_small:
        products += [(half, rows, [4096, 2048], 4096, False) for rows in (1, 32, 300, 600)]
        norms += [(half, (300, width), False, True) for width in (4096, 8192)]
        norms += [(half, (300, 4096), False, False, 32)]
        for n in (1, 32, 600):
            stacks[f"real experts on {n} tokens"] = half, (n, 8), (32, 1024, 1024), False

    for dtype, rows, parts, inputs, has_bias in products:
        name = f"int8 product of {rows} x {inputs} x {sum(parts)}"
        compare = partial(gpu_ops.compare_product, is_int8=True)
        yield from check(name, compare, dtype, rows, parts, inputs, has_bias, quantise=True)
    for name, packing in PACKINGS.items():
        yield from check(f"packed products, {name}", gpu_ops.compare_codes, half, packing)
    yield from check("product whose halves cancel", gpu_ops.check_sums, half)
    for name, case in stacks.items():
        for kind in ("", "int8 "):
            compare = partial(gpu_ops.compare_stack, is_int8=bool(kind))
            yield from check(f"{kind}grouped product, {name}", compare, *case, quantise=bool(kind))
    yield from check("routing and its sum", gpu_ops.compare_routing, half)
    for case in gpu_ops.CONVOLUTIONS:
        name = "convolution of {} channels by {}".format(*case[1:])
        yield from check(name, gpu_ops.compare_convolution, *case)
    for name, case in gpu_ops.DELTAS.items():
        yield from check(f"delta rule, {name}", gpu_ops.compare_delta_rule, *case)
    for case in norms:
        yield from check("norm of {} x {}".format(*case[1]), gpu_ops.compare_norm, *case)
    yield from check("norm that overflows", gpu_ops.check_overflow, torch.float32)
    for name, case in gpu_ops.ATTENTIONS.items():
        yield from check(f"rope and attention, {name}", gpu_ops.compare_attention, *case)
    for own in gpu_ops.FLOAT8S:
        yield from check(f"KV in {own}", gpu_ops.compare_float8, F16, kv_dtype=own)
    if is_small:
        return
    case = half, SHAPES["llama"], 64, False
    name, own = "attention over 8-bit KV", gpu_ops.FLOAT8S[0]
    yield from check(name, gpu_ops.compare_attention, *case, kv_dtype=own, longest=200)
    name = "Qwen3.5's {} on 600 tokens"
    yield from check(
        name.format("convolution"), gpu_ops.compare_convolution, half, 8192, 4, longest=600
    )
    case = half, gpu_ops.QWEN3_5_DELTA
    yield from check(name.format("delta rule"), gpu_ops.compare_delta_rule, *case, longest=600)
    for name, shape in SHAPES.items():
        case = half, shape, 0 if shape.rope is None else shape.head_dim // 2, False
        name = f"rope and attention, {name}'s heads on 2,100 tokens"
        yield from check(name, gpu_ops.compare_attention, *case, longest=2100)
    if gpu.free_and_total_bytes()[0] > 10**10:
        yield from check("KV past 2**31 values", gpu_ops.compare_far_attention, half)
        yield from check("a stack past 2**31 values", gpu_ops.compare_far_stack, half)
        yield from check("slots past 2**31 values", gpu_ops.compare_far_slots, half)
