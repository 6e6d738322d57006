"""The check before ready goes through the GPU's own sampler."""

import pytest
import torch

from shardline_shard.base.errors import Refusal
from shardline_shard.executors.gpu import sampling
from tests.support.engines import load


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "probe"),
    [
        (sampling, "uniform", lambda seed, position: 0.5, "probe 3 alone"),
        (torch.Tensor, "argmax", torch.Tensor.argmin, "long probe 1"),
    ],
)
def test_a_wrong_sampler_blocks_readiness(
    plug_in, tiny_model, tmp_path, monkeypatch, owner, name, wrong, probe
):
    plug_in()
    monkeypatch.setattr(owner, name, wrong)
    plain = {"disable_custom_kernels": True, "max_batch_size": 2, "cache_dir": str(tmp_path)}
    with pytest.raises(Refusal, match=f"the sampler is wrong: {probe}"):
        load(tiny_model, device="cuda", skip_self_check=False, **plain)
