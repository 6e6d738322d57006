"""A shard whose step does not end: what waits in it is seen to wait, and then goes elsewhere."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline_proto import shard_pb2 as pb
from tests.support.altered import held_while_there_is
from tests.support.processes import Http, Shard, wait_until
from tests.support.streams import events

COUNT = " two three four five six seven"
STALL_S = 2
States = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    return tmp_path_factory.mktemp("device") / "hold"


@pytest.fixture(scope="module")
def shard(scripted_model, hold):
    with Shard(scripted_model, command=held_while_there_is(hold, STALL_S)) as shard:
        for _ in range(3):  # so that it knows its usual time
            list(shard.ready().stub.Generate(pb.Request(text=" one")))
        yield shard
        assert "Traceback" not in shard.log


@contextmanager
def holding(hold):
    hold.touch()
    try:
        yield
    finally:
        hold.unlink()


def counts(router):
    gauges = router.gauges()
    return gauges["tgi_queue_size"], gauges["tgi_batch_current_size"]


def test_a_lone_shard_is_not_ready_while_stalled_and_its_requests_wait_visibly(shard, hold):
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    deaf_channel = grpc.insecure_channel(shard.address, narrow)
    unread = health_pb2_grpc.HealthStub(deaf_channel).Watch(health_pb2.HealthCheckRequest())
    watch = health_pb2_grpc.HealthStub(shard.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == States.SERVING
    with (
        Http("router", "--shard", shard.address, "--resume-timeout", 0.1) as router,
        ThreadPoolExecutor(2) as pool,
    ):
        router.ready()
        with holding(hold):
            running = pool.submit(router.post, "/generate", {"inputs": " one"})
            wait_until(lambda: shard.describe().status.kv_tokens_used)
            waiting = pool.submit(router.post, "/generate", {"inputs": " one"})
            wait_until(lambda: shard.describe().status.num_requests == 2)
            since = time.monotonic()
            wait_until(lambda: counts(router) == (1, 1))
            assert next(watch).status == States.NOT_SERVING
            wait_until(lambda: router.get("/health").status_code == 503)
            assert router.gauges()[
                f'shardline_shard_state{{shard="{shard.address}",state="stalled"}}'
            ]
            refusal = shard.stub.Prefill(pb.PrefillRequest(requests=[{"text": "x"}]))
            assert refusal.admissions[0].error.code == pb.ERROR_CODE_BUSY
            assert refusal.status.phase == pb.PHASE_CHECKING  # which older routers know
            held_s = time.monotonic() - since

        assert next(watch).status == States.SERVING
        assert [r.result().json()["generated_text"] for r in (running, waiting)] == [COUNT] * 2
        wait_until(lambda: router.get("/health").status_code == 200)
        assert int(waiting.result().headers["x-queue-time"]) >= int(held_s * 1000)
        assert int(running.result().headers["x-inference-time"]) >= int(held_s * 1000)
        wait_until(lambda: router.log.count("queue_s=") == 2)
        assert router.gauges()["tgi_request_queue_duration_sum"] >= held_s
    watch.cancel()
    unread.cancel()


def test_a_stalled_shards_streams_go_on_elsewhere(shard, hold, scripted_shard):
    body = {"inputs": "x", "parameters": {"max_new_tokens": 400}}
    with Http("router", "--shard", shard.address, "--shard", scripted_shard.address) as router:
        wait_until(lambda: router.log.count("Ready: serving") == 2)
        with holding(hold):
            streams = [router.post("/generate_stream", body, stream=True) for _ in range(4)]
            assert [events(each)[-1]["generated_text"] for each in streams] == ["x" * 400] * 4
            assert router.gauges()['shardline_resumes_total{reason="stalled"}'] > 0
            wait_until(lambda: shard.describe().status.num_requests == 0)
        wait_until(lambda: shard.describe().status.phase == pb.PHASE_READY)


@pytest.mark.slow
def test_a_host_that_is_paused_in_a_step_fails_nothing(scripted_model, tmp_path):
    command = held_while_there_is(hold := tmp_path / "hold", 4)
    with Shard(scripted_model, "--step-timeout", 5, command=command) as shard:
        list(shard.ready().stub.Generate(pb.Request(text=" one")))
        with holding(hold):
            stream = shard.stub.Generate(pb.Request(text=" one"))
            wait_until(lambda: shard.describe().status.kv_tokens_used)
            shard.popen.send_signal(signal.SIGSTOP)
            time.sleep(6)
            shard.popen.send_signal(signal.SIGCONT)
            time.sleep(0.6)
        assert "".join(token.text for output in stream for token in output.tokens) == COUNT
        assert "far past" not in shard.log
