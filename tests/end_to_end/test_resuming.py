"""A stream outlives its shard."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline_proto import shard_pb2 as pb
from tests.support.models import save_tiny
from tests.support.processes import Http, Process, Shard, wait_until
from tests.support.streams import ENDLESS, events

LENGTH = 1500
BODIES = [
    {
        "inputs": f"hello {n}",
        "parameters": {
            "max_new_tokens": LENGTH,
            "ignore_eos": True,
            "details": True,
            "do_sample": n > 1,
        },
    }
    for n in range(6)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


def assert_undisturbed(server, disturb):
    """Greedy and sampled streams equal a second, undisturbed run with the seeds they report."""
    replies = [server.post("/generate_stream", body, stream=True) for body in BODIES]
    lines = [filter(None, reply.iter_lines()) for reply in replies]
    firsts = [next(own) for own in lines]
    disturb()
    streams = [
        [json.loads(line[6:]) for line in (first, *own)]
        for first, own in zip(firsts, lines, strict=True)
    ]

    def again(body, stream):
        assert "details" in stream[-1], stream[-1]
        return server.generate(
            body["inputs"], **body["parameters"], seed=stream[-1]["details"]["seed"]
        )

    with ThreadPoolExecutor(len(BODIES)) as pool:
        for stream, expected in zip(streams, pool.map(again, BODIES, streams), strict=True):
            assert [event["index"] for event in stream] == list(range(1, LENGTH + 1))
            assert [event["token"] for event in stream] == expected["details"]["tokens"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=str)
def test_streams_go_on_with_the_same_tokens_on_another_shard(model, number):
    one_core = {"env": {"OMP_NUM_THREADS": "1"}}
    with (
        Shard(model, "-g", 0, **one_core) as doomed,
        Shard(model, **one_core) as other,
        Http("router", "--shard", doomed.address, "--shard", other.address) as router,
    ):
        wait_until(lambda: router.log.count("Ready: serving") == 2, 120)

        def disturb():
            assert doomed.describe().status.num_requests == 3
            doomed.popen.send_signal(number)

        assert_undisturbed(router, disturb)


def test_serve_restarts_its_shard_and_streams_wait_for_it(model):
    with Http("serve", "--model-id", model) as server:

        def disturb():
            assert server.gauges()["tgi_batch_current_size"] > 0
            server.children()["shard"].kill()

        assert_undisturbed(server.ready(), disturb)
        assert "Restarting the shard in 0 s, after this: it was killed" in server.log


def test_serve_gives_up_with_the_cause_if_the_shard_keeps_failing(folder):
    with Http("serve", "--model-id", folder) as server:
        shard = server.ready().children()["shard"]
        (folder / "config.json").unlink()
        shard.kill()
        assert server.wait_for_exit() == 1
        assert server.log.count("Restarting the shard") == 4
        assert "has no config.json" in server.log.splitlines()[-1]


def test_a_stream_is_never_resumed_on_another_model(scripted_model, tiny_model, tmp_path):
    address = f"unix://{tmp_path}/shard"
    with Http("router", "--shard", address) as router:
        with Shard(scripted_model, listen=address):
            stream = router.ready().post("/generate_stream", ENDLESS, stream=True)
        with Shard(tiny_model, listen=address):
            assert "another model" in events(stream)[-1]["error"]


def test_a_step_that_does_not_end_fails_its_shard(scripted_model):
    flags = ("--step-timeout", 0.5, "--prefill-chunking", "false")
    with Shard(scripted_model, *flags) as shard:
        shard.ready().stub.Prefill(pb.PrefillRequest(requests=[{"prompt_ids": [77] * 130_000}]))
        assert shard.wait_for_exit() == 1
        assert "taken to be stuck" in shard.log.splitlines()[-1]


def test_health_tells_ready_from_alive_from_gone(scripted_model, tmp_path):
    def statuses():
        with Process("health", address) as ready, Process("health", address, "--live") as live:
            return ready.wait_for_exit(), live.wait_for_exit()

    address = f"unix://{tmp_path}/shard"
    with Shard(scripted_model, listen=address) as shard:
        shard.ready().stub.Prefill(pb.PrefillRequest(requests=[{"text": "x"}]))  # never collected
        assert statuses() == (0, 0)
        shard.popen.terminate()
        shard.wait_for_log("Draining")
        assert statuses() == (1, 0)
    assert statuses() == (1, 1)
