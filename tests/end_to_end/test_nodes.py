"""One shard over two hosts, which are network namespaces."""

import socket
import sys
from contextlib import ExitStack

import pytest

from tests.support.models import Reference, save_tiny
from tests.support.network import two_hosts
from tests.support.processes import Http, failure_of, have_ended, wait_until
from tests.support.streams import ENDLESS, events


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def serve(hosts):
    """The same command on each host, but for its node rank, as a LeaderWorkerSet would run it."""

    def serve(node, model, *flags):
        env = {"SHARDLINE_NODE_RANK": str(node), "MASTER_ADDR": hosts[0].address}
        command = (*hosts[node].command, sys.executable, "-m", "shardline")
        flags = ("--model-id", model, "--num-nodes", 2, *flags)
        return stack.enter_context(Http("serve", *flags, env=env, command=command))

    with ExitStack() as stack, hosts[0].entered():
        yield serve


@pytest.mark.slow
def test_a_shard_spans_two_hosts_and_stops_when_either_is_told_to(serve, tiny_model):
    worker = serve(1, tiny_model)
    worker.wait_for_log("Joining node 0")
    leader = serve(0, tiny_model).ready()
    reply = leader.generate("hello world", max_new_tokens=8, decoder_input_details=True)["details"]
    prompt, ids = ([token["id"] for token in reply[part]] for part in ("prefill", "tokens"))
    Reference(tiny_model).assert_greedy(prompt, ids, [t["logprob"] for t in reply["tokens"]])

    body = {"inputs": "x", "parameters": {"max_new_tokens": 200, "ignore_eos": True}}
    stream, children = leader.post("/generate_stream", body, stream=True), worker.children()
    wait_until(lambda: leader.gauges()["shardline_kv_used_tokens"])
    worker.popen.terminate()
    assert events(stream)[-1]["index"] == 200
    assert worker.wait_for_exit() == 0
    assert have_ended(children)


@pytest.mark.slow
def test_both_hosts_name_a_lost_rank_and_the_stream_goes_on_after_they_restart(
    serve, hosts, scripted_model
):
    leader = serve(0, scripted_model, "--num-shard", 4)
    leader.wait_for_log("Waiting on port 29500")
    with socket.create_connection((hosts[0].address, 29500)) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    worker = serve(1, scripted_model, "--num-shard", 4)
    body = {"inputs": "x", "parameters": {"max_new_tokens": 500}}
    stream = leader.ready().post("/generate_stream", body, stream=True)
    worker.children()["rank-3"].kill()
    for host in (leader, worker):
        host.wait_for_log("Restarting the shard in 0 s, after this: Rank 3 failed: it was killed")
    assert events(stream)[-1]["generated_text"] == "x" * 500


@pytest.mark.slow
def test_both_hosts_notice_a_cut_cable(serve, hosts, scripted_model):
    leader, worker = (serve(node, scripted_model) for node in (0, 1))
    with leader.ready().post("/generate_stream", ENDLESS, stream=True):
        hosts[1].cut()
        leader.wait_for_log("Rank 1 gave no sign of life")
        worker.wait_for_log("connection to rank 0 has closed|Rank 0 gave no sign of life")


@pytest.mark.slow
def test_the_other_host_notices_a_frozen_rank_0(serve, scripted_model):
    leader, worker = (serve(node, scripted_model) for node in (0, 1))
    leader.ready().children()["shard"].suspend()
    worker.wait_for_log("Rank 0 gave no sign of life for 10 s")


@pytest.mark.slow
def test_hosts_with_different_weights_refuse_to_start(serve, tiny_model, tmp_path):
    for host in [serve(0, tiny_model), serve(1, save_tiny(tmp_path, seed=1))]:
        assert "Rank 1 has another model" in failure_of(host, {})


@pytest.mark.slow
def test_hosts_that_count_the_ranks_differently_refuse_to_start(serve, tiny_model):
    for host in [serve(0, tiny_model), serve(1, tiny_model, "--num-shard", 4)]:
        assert "Node 1 has --num-shard 4, and node 0 has 2" in failure_of(host, {})


@pytest.mark.parametrize(
    ("node", "message"), [(0, "Node 1 (rank 1) has not joined"), (1, "Node 0 did not answer")]
)
def test_a_host_waits_for_the_other_only_until_a_deadline(serve, tiny_model, node, message):
    assert message in failure_of(serve(node, tiny_model, "--start-timeout", 1), {})
