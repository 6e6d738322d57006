"""How the CPU kernels' threads share a step."""

import os
import subprocess
import sys

import pytest
import torch

from shardline_shard.base.request import Request
from shardline_shard.ops.cpu import select
from shardline_shard.ops.cpu.library import supported_sets
from shardline_shard.ops.cpu.ops import CpuOps
from tests.support.engines import generate, load, random_prompts
from tests.support.models import save_tiny


@pytest.mark.skipif(not supported_sets(), reason="the kernels need AVX2 or NEON")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_far_more_threads_than_cores_give_the_bits_of_one(tmp_path, monkeypatch, family):
    """Most are then late for most phases of a replayed step."""
    model = save_tiny(tmp_path, family, dtype=torch.bfloat16)
    requests = [Request(prompt, 24, ignore_eos=True) for prompt in random_prompts([3, 250, 300])]

    def tokens_with(threads):
        def with_threads(library, name, dtype, _, **options):
            return CpuOps(library, name, dtype, threads, **options)

        monkeypatch.setattr(select, "CpuOps", with_threads)
        return generate(load(model).engine, requests)

    assert tokens_with(1) == tokens_with(32)


@pytest.mark.parametrize(
    ("given", "turns"),
    [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_torchs_threads_spin_only_briefly_unless_told_otherwise(given, turns):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    shown = subprocess.run(
        [sys.executable, "-c", "import shardline_shard.base.group"],
        env=others | given | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"GOMP_SPINCOUNT = '{turns}'" in shown.stderr
