import pytest

from shardline_shard.base.errors import Refusal
from shardline_shard.executors import backend
from shardline_shard.ops.cpu import select
from tests.support.engines import limits_with, load


def test_weights_that_do_not_fit_are_refused_before_they_are_loaded(folder, monkeypatch):
    monkeypatch.setattr(backend, "free_memory_bytes", lambda: 1000)
    with pytest.raises(Refusal, match="The weights need"):
        load(folder)


def test_the_kv_cache_takes_half_of_the_free_memory(folder, monkeypatch):
    monkeypatch.setattr(backend, "free_memory_bytes", lambda: 2**20)
    bytes_per_token = 2 * 2 * 2 * 8 * 4  # layers, K and V, heads, head_dim, float32
    limits = load(folder, disable_custom_kernels=True).engine.limits
    assert limits.max_batch_total_tokens == 2**19 // bytes_per_token


def test_replicas_with_slightly_different_memory_have_the_same_length_limits():
    limits = [limits_with(blocks, 10**6) for blocks in (700, 710)]
    assert [each.max_total_tokens for each in limits] == [8192, 8192]


def test_without_compiled_kernels_plain_torch_runs_with_one_log_line(folder, monkeypatch, caplog):
    monkeypatch.setattr(select, "library_path", lambda instruction_set: None)
    assert "plain torch" in load(folder).device
    assert sum("Running plain torch" in message for message in caplog.messages) == 1
