"""Several shards under one `serve`."""

import os
import signal

import pytest

from tests.support.processes import Http, wait_until
from tests.support.streams import events

BODY = {"inputs": "x", "parameters": {"max_new_tokens": 2000}}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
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
        assert [events(each)[-1]["generated_text"] for each in streams] == ["x" * 2000] * 4
        wait_until(lambda: server.log.count("Ready: serving") == 3, 120)
        assert server.children()["shard-0"].cpu_affinity() == cores
        assert server.children()["shard-1"] == second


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
        assert b"x" * 2000 in stream.content
