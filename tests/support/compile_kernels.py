"""Compile the kernels for a GPU that is not here, with the very arguments that the ops pass.

python -m tests.support.compile_kernels CAPABILITY DTYPE SHAPE... prints what it made, as JSON.
"""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardline_shard.base.plan import Span
from shardline_shard.base.states import Paged
from shardline_shard.ops.gpu.launches import Kernels
from shardline_shard.ops.gpu.ops import GpuOps
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.gpu.steps import Tables
from shardline_shard.ops.interface import KV, Activation, DeltaHeads, Norm
from tests.support.gpu_ops import FLOAT8S, QWEN3_5_DELTA, SHAPES
from tests.support.packed import PACKINGS


def compile_instead_of_launching(capability):
    compiled, run = {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )

    def only_compile(*args, **options):
        kernel = run(*args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    return compiled


def layer(gpu, dtype, attention, has_products, kv_dtype=None):
    """Returns what runs one layer's ops on spans of given lengths."""
    kernels = Kernels(dtype, gpu)
    ops = GpuOps(gpu.device, dtype, kernels, quantise=has_products, kv_dtype=kv_dtype)
    ops.tables = Tables((1, 40, 20), gpu.device)
    hidden, has_rope = min(8192, attention.heads * attention.head_dim), attention.rope is not None
    width = sum(attention.counts) * attention.head_dim
    matrix = ops.matrix([], (width, hidden), None if has_rope else torch.zeros(width))
    norm = Norm(torch.ones(hidden), None if has_rope else torch.ones(hidden), 1e-5, not has_rope)
    kv = KV(
        ops.paged(Paged(attention.kv_heads, attention.head_dim, None, attention.latent > 0), 1), 0
    )
    sinks = torch.ones(attention.heads) if kv_dtype == FLOAT8S[1] else None
    kernels.compile_products()

    def run(*lengths):
        plan, count = spans(lengths), sum(lengths)
        rotations = torch.ones(1, count, 2, attention.head_dim // 2) if has_rope else None
        x = ops.add_norm(torch.ones(count, hidden), torch.ones(count, hidden, dtype=dtype), norm)[1]
        qkv = ops.linear(x, matrix) if has_products else x.new_empty(count, width)
        ops.attention(qkv, attention, None, kv, ops.step(plan, rotations), sinks)

    return run


def experts(gpu, dtype):
    """Those of Qwen3.5-35B-A3B, in the dtype and in int8, and LoRA of rank 4 that no step warms."""
    kernels = Kernels(dtype, gpu)
    ops = GpuOps(gpu.device, dtype, kernels, quantise=True)
    stacks = [
        ops.matrix([], (16 * outputs, inputs), None, delicate=not is_int8, stacked=16)
        for outputs, inputs, is_int8 in [(1024, 2048, 0), (2048, 512, 1), (4, 2048, 0), (64, 4, 0)]
    ]
    kernels.compile_products()

    def run(*lengths):
        chosen = torch.zeros(sum(lengths), 8, dtype=torch.int32)
        for stack in stacks if sum(lengths) > 2 else ():
            for num_rows in (len(chosen), chosen.numel()):
                ops.grouped_linear(torch.empty(num_rows, stack.weight.shape[1]), stack, chosen)

    return run


def codes(gpu, dtype):
    """A matrix of each packing, of which every other one is a stack."""
    kernels = Kernels(dtype, gpu)
    ops = GpuOps(gpu.device, dtype, kernels)
    matrices = [  # which are expected only while they are held
        ops.matrix([], (4096, 4096), None, stacked=number % 2 * 4, packing=packing)
        for number, packing in enumerate(PACKINGS.values())
    ]
    kernels.compile_products()
    return lambda *lengths: matrices


def delta_net(gpu, dtype, heads=QWEN3_5_DELTA, num_rates=2):
    ops = GpuOps(gpu.device, dtype, Kernels(dtype, gpu))
    width = 2 * heads.key_heads * heads.key_dim + heads.value_heads * heads.value_dim
    rates, slots = [torch.ones(heads.value_heads)] * num_rates, torch.empty(1)

    def run(*lengths):
        step, x = ops.step(spans(lengths), None), torch.empty(sum(lengths), width, dtype=dtype)
        x = ops.convolve(x, torch.ones(width, 4), Activation.SILU, slots, step)
        ops.delta_rule(x, x.new_empty(len(x), 2 * heads.value_heads), heads, rates, slots, step)

    return run


def sampler(gpu, dtype, size=128_256):
    def run(*lengths):
        logits, settings = torch.empty(len(lengths), size, dtype=dtype), torch.empty(1, 9)
        masks = torch.empty(len(lengths), size // 8, dtype=torch.uint8) if lengths[1:] else None
        for scores in (logits, torch.empty(logits.shape)):
            Kernels(dtype, gpu).choose(logits, scores, masks, settings)

    return run


OTHERS = {"experts": experts, "codes": codes, "delta_net": delta_net, "sampler": sampler}
OTHERS["e4m3"] = lambda gpu, dtype: layer(gpu, dtype, SHAPES["llama"], False, FLOAT8S[0])
OTHERS["e5m2"] = lambda gpu, dtype: layer(gpu, dtype, SHAPES["gpt2"], False, FLOAT8S[1])
OTHERS["mamba"] = lambda gpu, dtype: delta_net(gpu, dtype, DeltaHeads(8, 64, 128, 64), 3)


def spans(lengths):
    return [Span([0] * n, 0, [[0] * n], n, n) for n in lengths]


def spilled_bytes(kernel):
    """What did not fit in registers."""
    command = [
        triton.knobs.nvidia.cuobjdump.path,
        "-res-usage",
        kernel.metadata_group[f"{kernel.name}.cubin"],
    ]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(capability, dtype, *shapes):
    compiled = compile_instead_of_launching(int(capability))
    is_recent = int(capability) >= 80
    gpu = Gpu(torch.device("cpu"), "", 108, is_recent, is_recent)
    dtype = getattr(torch, dtype)
    layers = [
        OTHERS[s](gpu, dtype) if s in OTHERS else layer(gpu, dtype, SHAPES[s], s == shapes[0])
        for s in shapes
    ]
    for run in layers:
        run(2), run(1)  # as a shard does before it is ready
    at_start = set(compiled)
    for run in layers:
        run(*[1] * 16), run(*[1] * 33), run(1, 47), run(300, 1, 20)
    facts = [
        {
            "name": kernel.name,
            "is_late": key not in at_start,
            "is_cubin": kernel.asm["cubin"].startswith(b"\x7fELF"),
            "target": kernel.asm["ptx"].partition(".target ")[2].split()[0],
            "has_tensor_cores": "mma" in kernel.asm["ptx"],
            "has_wide_loads": bool(re.search(r"cp\.async|ld\.global\S*\.v4", kernel.asm["ptx"])),
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": spilled_bytes(kernel),
        }
        for key, kernel in compiled.items()
    ]
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
