"""Several shards under one `serve`."""

import os
import re
import signal
from types import SimpleNamespace

import psutil
import pytest

from shardline_shard.base import host
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from tests.support.engines import load
from tests.support.processes import Http, customised, wait_until
from tests.support.streams import events

BODY = {"inputs": "x", "parameters": {"max_new_tokens": 600}}


# A host with as much memory free as the file says, whose processes need none for themselves.
SMALL_HOST = """
import pathlib, psutil, types
free = lambda: int(pathlib.Path(__file__).with_name("free").read_text())
psutil.virtual_memory = lambda: types.SimpleNamespace(available=free())
psutil.Process.memory_info = lambda self: types.SimpleNamespace(rss=0, shared=0)
"""
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def weight_bytes(model):
    return inspect(ShardConfig(str(model)), Record(), download=False).weight_bytes


@needs_two_cores
def test_replicas_have_their_own_cores_and_one_is_restarted_while_the_other_serves(scripted_model):
    with Http("serve", "--model-id", scripted_model, "--replicas", 2) as server:
        wait_until(lambda: server.log.count("Ready: serving") == 2, 120)
        first, second = (server.children()[f"shard-{index}"] for index in (0, 1))
        assert sorted(first.cpu_affinity() + second.cpu_affinity()) == sorted(
            os.sched_getaffinity(0)
        )

        streams = [server.post("/generate_stream", BODY, stream=True) for _ in range(4)]
        cores = first.cpu_affinity()
        first.kill()
        assert [events(each)[-1]["generated_text"] for each in streams] == ["x" * 600] * 4
        wait_until(lambda: server.log.count("Ready: serving") == 3, 120)
        assert server.children()["shard-0"].cpu_affinity() == cores
        assert server.children()["shard-1"] == second


@needs_two_cores
@pytest.mark.slow
def test_replicas_that_fit_only_singly_are_refused_and_a_restarted_one_is_not(tiny_model, tmp_path):
    env, free, size = customised(tmp_path, SMALL_HOST), tmp_path / "free", weight_bytes(tiny_model)
    flags = ("--model-id", tiny_model, "--replicas", 2, "--max-total-tokens", 64)
    free.write_text(str(size * 19 // 10))
    with Http("serve", *flags, env=env) as server:
        assert server.wait_for_exit() == 1
        assert re.search("The weights need .* for 2 replicas", server.log.splitlines()[-1])
        assert "Checking" not in server.log

    free.write_text(str(size * 29 // 10))
    with Http("serve", *flags, env=env) as server:
        wait_until(lambda: server.log.count("Ready: serving") == 2, 120)
        free.write_text(str(size * 19 // 10))  # the other holds its weights
        server.children()["shard-0"].kill()
        wait_until(lambda: server.log.count("Ready: serving") == 3, 120)


def test_a_replica_leaves_room_for_the_others_processes_and_weights(tiny_model, monkeypatch):
    own = SimpleNamespace(rss=3 * 2**20, shared=2**20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: own)
    taken = 2 * (own.rss - own.shared + weight_bytes(tiny_model))
    monkeypatch.setenv(host.SHARED_MEMORY_VARIABLE, str(taken - 1))
    with pytest.raises(Refusal, match="for 2 replicas"):
        load(tiny_model, replicas=2)

    monkeypatch.setenv(host.SHARED_MEMORY_VARIABLE, str(taken + 2**20))
    limits = load(tiny_model, replicas=2, disable_custom_kernels=True).engine.limits
    bytes_per_token = 2 * 2 * 2 * 8 * 4  # layers, K and V, heads, head_dim, float32
    assert limits.max_batch_total_tokens == 2**20 // 4 // bytes_per_token


def test_more_replicas_than_cores_are_refused(scripted_model):
    with Http("serve", "--model-id", scripted_model, "--replicas", 1024) as server:
        assert server.wait_for_exit() == 2
        assert "each replica needs its own" in server.log


@pytest.mark.slow
def test_serve_replaces_a_frozen_shard(scripted_model):
    with Http("serve", "--model-id", scripted_model) as server:
        stream = server.ready().post("/generate_stream", BODY, stream=True)
        server.children()["shard"].send_signal(signal.SIGSTOP)
        server.wait_for_log("Restarting the shard in 0 s, after this: it gave no sign of life")
        assert b"x" * 600 in stream.content
