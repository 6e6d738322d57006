"""Starting, failing and stopping, with real processes and signals."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline_proto import shard_pb2 as pb
from tests.support.models import edit_json, edit_tensors
from tests.support.processes import Http, Process, Shard, have_ended, wait_until
from tests.support.streams import ENDLESS, events, pending_request


def last_line_of_failure(process):
    assert process.wait_for_exit() != 0
    assert "Traceback" not in process.log
    return process.log.splitlines()[-1]


def test_start_up_shows_its_phases_in_order(tiny):
    phases = ["Starting", "Loading", "Checking", "Ready"]
    places = [tiny.log.index(f" {phase}: ") for phase in phases]
    assert places == sorted(places)
    [warning] = [
        line for line in tiny.log.partition("Ready: serving")[0].splitlines() if "WARNING" in line
    ]
    assert "the template writes no calls" in warning


def test_a_shards_refusal_is_the_last_line_and_a_failure(folder):
    edit_json(folder / "config.json", num_hidden_layers=3)
    with Http("serve", "--model-id", folder) as server:
        assert "lack the tensor model.layers.2" in last_line_of_failure(server)


@pytest.mark.slow
def test_a_shard_that_fails_after_loading_is_the_last_line_and_a_failure(folder):
    def overflow(tensors):
        tensors["model.embed_tokens.weight"] *= 1e30

    edit_tensors(folder / "model.safetensors", overflow)
    with Http("serve", "--model-id", folder, self_check=True) as server:
        server.wait_for_log("Checking")
        assert "NaN" in last_line_of_failure(server)
        assert "Ready" not in server.log


def test_a_shard_that_is_killed_while_starting_is_reported(tiny_model):
    with Http("serve", "--model-id", tiny_model) as server:
        server.wait_for_log("Starting")
        children = server.children()
        children["shard"].kill()
        assert "The shard failed: it was killed" in last_line_of_failure(server)
        assert have_ended(children)


def test_a_port_in_use_is_the_last_line_and_a_failure(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ("--model-id", tiny_model, "--hostname", "127.0.0.1", "--port", port)
        with Process("serve", *flags) as server:
            assert f"Cannot listen on 127.0.0.1:{port}" in last_line_of_failure(server)


@pytest.mark.parametrize("over_unix", [False, True])
def test_a_second_shard_does_not_take_a_running_ones_address(tiny_model, tmp_path, over_unix):
    with Shard(tiny_model, listen=f"unix://{tmp_path}/s" if over_unix else "127.0.0.1:0") as first:
        boot_id = first.describe().status.boot_id
        with Process("shard", "--model-id", tiny_model, "--listen", first.address) as second:
            assert "Change --listen" in last_line_of_failure(second)
        assert first.describe().status.boot_id == boot_id


def test_a_router_whose_limits_the_shard_cannot_meet_says_so(scripted_shard):
    with Http("router", "--shard", scripted_shard.address, "--max-total-tokens", 10**6) as router:
        assert "this shard allows 131072" in last_line_of_failure(router)


def test_sigterm_finishes_running_streams_and_leaves_no_process(scripted_model):
    with Http("serve", "--model-id", scripted_model) as server:
        children = server.ready().children()
        body = {"inputs": "x", "parameters": {"max_new_tokens": 1500}}
        stream = server.post("/generate_stream", body, stream=True)
        with pending_request(server, "/generate_stream", ENDLESS) as holding_the_drain_open:
            holding_the_drain_open.recv(1)
            server.popen.terminate()
            server.wait_for_log("Draining")
            assert (server.get("/health").status_code, server.get("/live").status_code) == (
                503,
                200,
            )
            assert server.post("/generate", {"inputs": "x"}).status_code == 503
        assert events(stream)[-1]["generated_text"] == "x" * 1500
        assert server.wait_for_exit() == 0
        assert have_ended(children)


@pytest.mark.parametrize("is_frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_who_outlast_the_drain_are_told_and_no_process_is_left(scripted_model, is_frozen):
    flags = ("-g", 0.2, "--max-batch-size", 1)
    with (
        ThreadPoolExecutor() as pool,
        Http("serve", "--model-id", scripted_model, *flags) as server,
    ):
        children = server.ready().children()
        stream = server.post("/generate_stream", ENDLESS, stream=True)
        queued = pool.submit(server.post, "/generate", ENDLESS)
        wait_until(lambda: server.gauges()["tgi_queue_size"] == 1)
        if is_frozen:
            children["shard"].suspend()
        server.popen.send_signal(signal.SIGTERM if is_frozen else signal.SIGINT)
        assert "shut down" in events(stream)[-1]["error"]
        assert queued.result().status_code == 424
        assert "shut down" in queued.result().json()["error"]
        assert server.wait_for_exit() == 0
        assert have_ended(children)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_ending_serve_during_start_up_leaves_no_process(tiny_model, number, status):
    with Http("serve", "--model-id", tiny_model) as server:
        server.wait_for_log("Starting")
        children = server.children()
        server.popen.send_signal(number)
        assert server.wait_for_exit() == status
        wait_until(lambda: have_ended(children))


def test_a_draining_shard_finishes_its_own_and_takes_no_more(scripted_model):
    with Shard(scripted_model) as shard:
        stream = shard.ready().stub.Generate(pb.Request(text="x", max_new_tokens=1500))
        next(stream)
        shard.popen.terminate()
        shard.wait_for_log("Draining")
        [refused] = shard.stub.Prefill(pb.PrefillRequest(requests=[{"text": "x"}])).admissions
        assert (refused.error.code, refused.error.retryable) == (pb.ERROR_CODE_DRAINING, True)
        assert list(stream)[-1].finish.generated_tokens == 1500
        assert shard.wait_for_exit() == 0


@pytest.mark.slow
def test_a_router_may_start_first_and_outlives_its_shard(scripted_model, tmp_path):
    address = f"unix://{tmp_path}/shard"
    with Http("router", "--shard", address, "--resume-timeout", 0) as router:
        for _ in range(2):
            assert (router.get("/live").status_code, router.get("/health").status_code) == (
                200,
                503,
            )
            assert router.post("/generate", {"inputs": "x"}).json()["error_type"] == "healthcheck"
            with Shard(scripted_model, listen=address):
                wait_until(lambda: router.get("/health").status_code == 200)
                assert router.generate(" red")["generated_text"] == " green blue"
                stream = router.post("/generate_stream", ENDLESS, stream=True)
            assert "no shard has been ready" in events(stream)[-1]["error"]


def test_a_router_refuses_to_mix_models(scripted_shard, tiny_model, tmp_path):
    other = f"unix://{tmp_path}/other"
    with Http("router", "--shard", scripted_shard.address, "--shard", other) as router:
        router.ready()
        with Shard(tiny_model, listen=other):
            router.wait_for_log("not the same model")
            assert router.generate(" red")["generated_text"] == " green blue"


@pytest.mark.slow
def test_a_frozen_shard_fails_its_requests_and_is_rid_of_them_when_it_thaws(scripted_model):
    with (
        Shard(scripted_model, "--max-batch-size", 1, "--batch-lease", 1000) as shard,
        Http("router", "--shard", shard.address, "--resume-timeout", 0) as router,
    ):
        stream = router.ready().post("/generate_stream", ENDLESS, stream=True)
        shard.popen.send_signal(signal.SIGSTOP)
        assert "no shard has been ready" in events(stream)[-1]["error"]
        assert router.get("/health").status_code == 503
        shard.popen.send_signal(signal.SIGCONT)
        wait_until(lambda: router.get("/health").status_code == 200)
        assert router.generate(" red")["generated_text"] == " green blue"


def test_serve_outlives_a_hang_up_under_nohup_and_minds_no_temporary_folder(
    scripted_model, tmp_path
):
    (odd := tmp_path / "a #%20b").mkdir()
    options = {"command": ("nohup", sys.executable, "-m", "shardline"), "env": {"TMPDIR": str(odd)}}
    with Http("serve", "--model-id", scripted_model, **options) as server:
        server.wait_for_log("Starting")
        server.popen.send_signal(signal.SIGHUP)
        assert server.ready().generate(" red")["generated_text"] == " green blue"
        server.popen.terminate()
        assert server.wait_for_exit() == 0
