import gc
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.ops.gpu.runtime import open_gpu
from tests.support.fake_gpu import A100
from tests.support.fake_gpu.runtime import plugged_in


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Gives this process a stand-in GPU, and returns its runtime."""
    if os.environ["TRITON_INTERPRET"] != "1":
        pytest.skip("beside a real GPU, the stand-in needs TRITON_INTERPRET=1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as stack:
        yield lambda machine=A100, **changes: stack.enter_context(
            plugged_in(replace(machine, **changes))
        )


@pytest.fixture(params=["stand-in", "real"])
def gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("plug_in")()
        return open_gpu(ShardConfig("", device="cuda"), 0)
    if os.environ["TRITON_INTERPRET"] == "1":
        pytest.skip("needs a GPU")
    gc.collect()  # or another test's graphs might be destroyed in the middle of a capture
    return open_gpu(ShardConfig("", device=torch.accelerator.current_accelerator().type), 0)
