"""A stream outlives its shard."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from shardline_proto import shard_pb2 as pb
from tests.support.breadth import mostly_slow
from tests.support.far_shard import ONE_THREAD, near_and_far_shards
from tests.support.models import save_tiny
from tests.support.processes import Http, Process, Shard, wait_until
from tests.support.streams import ENDLESS, events, pending_request
from tests.support.traffic import Traffic, wait_for_shards

LENGTH = 800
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


@pytest.mark.parametrize(
    "number",
    mostly_slow([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], signal.SIGKILL),
    ids=str,
)
def test_streams_go_on_with_the_same_tokens_on_another_shard(model, number):
    with (
        Shard(model, "-g", 0, env=ONE_THREAD) as doomed,
        Shard(model, env=ONE_THREAD) as other,
        Http("router", "--shard", doomed.address, "--shard", other.address) as router,
    ):
        wait_for_shards(router, 2)

        def disturb():
            assert doomed.describe().status.num_requests == 3
            doomed.popen.send_signal(number)

        assert_undisturbed(router, disturb)


@pytest.mark.slow
def test_streams_outlive_a_cut_cable_and_the_shard_returns_when_it_is_mended(model):
    with near_and_far_shards(model) as layout, Traffic(layout.router, 400) as traffic:
        traffic.wait_until(lambda: min(traffic.num_tokens) > 0 and layout.far_has_requests())
        layout.far_host.cut()
        traffic.wait_for_running_streams()
        layout.router.wait_for_log(f"Lost the shard at {layout.far.address}")
        layout.far_host.mend()
        wait_for_shards(layout.router, 3)
        layout.near.popen.terminate()
        assert layout.near.wait_for_exit() == 0
        traffic.wait_for_running_streams()


# With time to drain, streams end where they are. Without it they move, which counts as no loss.
@pytest.mark.parametrize("drain_s", [0, 25])
@pytest.mark.slow
def test_rolling_all_shards_under_load_fails_no_request(model, tmp_path, drain_s):
    def start(address):
        return stack.enter_context(Shard(model, "-g", drain_s, listen=address, env=ONE_THREAD))

    first, second = (f"unix://{tmp_path}/{name}" for name in "ab")
    with ExitStack() as stack:
        shards = [start(first), start(second)]
        router = stack.enter_context(Http("router", "--shard", first, "--shard", second))
        wait_for_shards(router, 2)
        with Traffic(router, 200, num_clients=4) as traffic:
            for num_joins, old in enumerate(shards, 3):
                traffic.wait_until(lambda old=old: old.describe().status.num_requests)
                old.popen.terminate()
                assert old.wait_for_exit() == 0
                start(old.address)
                wait_for_shards(router, num_joins)
            traffic.wait_for_running_streams()


@pytest.mark.slow
def test_a_request_fails_at_its_second_lost_shard_and_not_before(scripted_model):
    with (
        Shard(scripted_model, env=ONE_THREAD) as one,
        Shard(scripted_model, env=ONE_THREAD) as two,
        Http("router", "--shard", one.address, "--shard", two.address) as router,
    ):
        wait_for_shards(router, 2)
        stream = router.post("/generate_stream", ENDLESS, stream=True)
        [first] = wait_until(lambda: [s for s in (one, two) if s.describe().status.num_requests])
        second = two if first is one else one
        first.popen.kill()
        wait_until(lambda: second.describe().status.num_requests == 1)
        second.popen.kill()
        *tokens, last = events(stream)
        assert "a second shard was lost" in last["error"]
        assert [event["index"] for event in tokens] == list(range(1, len(tokens) + 1))


def test_serve_restarts_its_shard_and_streams_wait_for_it(model):
    with Http("serve", "--model-id", model) as server:

        def disturb():
            assert server.gauges()["tgi_batch_current_size"] > 0
            server.children()["shard"].kill()

        assert_undisturbed(server.ready(), disturb)
        assert "Restarting the shard in 0 s, after this: it was killed" in server.log


@pytest.mark.slow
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


def test_a_step_that_does_not_end_fails_its_shard_its_router_and_all_who_wait(scripted_model):
    flags = ("--step-timeout", 1, "--prefill-chunking", "false", "--max-batch-size", 2)
    sticking = {"inputs": "z" * 130_000, "parameters": {"max_new_tokens": 1}}
    with (
        Shard(scripted_model, *flags) as shard,
        Http("router", "--shard", shard.address, "--resume-timeout", 0.1) as router,
    ):
        streams = [router.ready().post("/generate_stream", ENDLESS, stream=True)]
        with pending_request(router, "/generate", ENDLESS):  # keeps the next two in the queue
            wait_until(lambda: router.gauges()["tgi_batch_current_size"] == 2)
            streams += [
                router.post("/generate_stream", body, stream=True) for body in (sticking, ENDLESS)
            ]
        for stream in streams:
            assert "no shard has been ready" in events(stream)[-1]["error"]
        assert (router.get("/health").status_code, router.get("/live").status_code) == (503, 200)
        assert shard.wait_for_exit() == 1
        assert "taken to be stuck" in shard.log.splitlines()[-1]


@pytest.mark.slow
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
