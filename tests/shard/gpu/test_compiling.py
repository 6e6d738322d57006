"""Triton's compiler and ptxas make real binaries of the kernels, with no GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

# The most that a program may have on the smallest GPU of each generation: T4, A10 and H100.
SHARED_BYTES = {70: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (70, "float16", ["phi3", "qwen3_5", "codes", "gemma4", "deepseek"]),
        (70, "float32", ["qwen3_5"]),
        (80, "bfloat16", ["gemma2", "qwen3_5", "codes", "gemma4", "deepseek", "mamba"]),
        (90, "bfloat16", ["llama", "ministral3", "qwen3_5", "codes", "gemma4", "deepseek"]),
    ],
)
def test_each_kernel_compiles_and_none_again_after_start_up(capability, dtype, shapes):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), dtype]
    shapes = [*shapes, "experts", "delta_net", "sampler", "e4m3", "e5m2"]
    # Triton keys its cache by the source and by its own version.
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / ".pytest_cache" / "triton")}
    kernels = json.loads(subprocess.check_output(command + shapes, env=os.environ | own, cwd=ROOT))
    names = {"attend", "rotate_and_store", "linear", "add_norm", "convolve", "delta_rule"}
    names |= {"merge", "choose"}
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["is_cubin"]
        assert kernel["target"].startswith(f"sm_{capability}")
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability]
        assert not kernel["is_late"]
        if capability >= 80 and kernel["name"] in ("attend", "linear"):
            assert kernel["has_tensor_cores"]
            assert kernel["has_wide_loads"]
    # Without tensor cores, attention over heads of 512 numbers outgrows the registers.
    spilling = [kernel["name"] for kernel in kernels if kernel["spilled_bytes"] > 64]
    assert spilling == ["attend"] * 2 * (capability == 70 and "gemma4" in shapes)
    chunked = [k for k in kernels if k["name"] == "delta_rule" and k["has_tensor_cores"]]
    assert len(chunked) == (capability >= 80) + ("mamba" in shapes)
