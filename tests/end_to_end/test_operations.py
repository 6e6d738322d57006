"""Logs, request ids and traces of real processes, as an operator sees them."""

import json
import re
import socket
import sys

import pytest
import requests

from tests.support.models import POISON
from tests.support.processes import Http, wait_until
from tests.support.ranks import faulty_rank
from tests.support.streams import ENDLESS, pending_request
from tests.support.telemetry import Collector, attributes

LAUNCHER = (sys.executable, "-c", "import sys, shardline.launcher as l; sys.exit(l.main())")
PROMPT = "a private matter: red"
PARENT = "b7ad6b7169203331"


class JsonHttp(Http):
    @property
    def url(self):
        return self.wait_for_log(r'Listening on (http://[^"]+)')[1]

    def lines(self, **wanted):
        lines = map(json.loads, self.log.rpartition("\n")[0].splitlines())
        return [line for line in lines if wanted.items() <= line.items()]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(scripted_model, collector):
    """Set up by an environment alone, as a deployment of TGI is."""
    env = {
        "HF_MODEL_ID": str(scripted_model),
        "HF_BATCH_SIZE": "4",
        "HF_SEQUENCE_LENGTH": "131000",
        "HF_AUTO_CAST_TYPE": "fp32",
        "MAX_INPUT_LENGTH": "100",
        "HF_TOKEN": "hf_s3cret",
        "CUDA_GRAPHS": "0",
        "JSON_OUTPUT": "true",
        "PROMETHEUS_PORT": "0",
        "OTLP_ENDPOINT": collector.url,
        "OTLP_SERVICE_NAME": "mine",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    with JsonHttp(env=env, command=LAUNCHER) as server:
        yield server.ready()


def traced(server, trace_id, prompt=PROMPT, flags="01"):
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}
    return server.post("/generate", {"inputs": prompt, "parameters": {}}, headers=headers)


def whole_trace(collector, trace_id):
    wait_until(lambda: {"POST /generate", "shard"} <= collector.trace(trace_id).keys())
    return collector.trace(trace_id)


def test_an_environment_alone_sets_the_server_up_and_is_logged_without_secrets(server):
    info = server.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (100, 131000)
    assert {line["process"] for line in server.lines()} == {"serve", "router", "shard"}
    assert re.search(r"Settings: .*hub_token=\(hidden\).* dtype=float32 .*batch_size=4", server.log)
    assert server.log.count("--cuda-graphs has nothing to do on the cpu device") == 1
    assert "s3cret" not in server.log
    assert not server.lines(level="ERROR")


def test_the_prometheus_port_serves_metrics_and_nothing_else(server):
    url = "http://127.0.0.1:" + server.wait_for_log(r"Metrics are also on port (\d+)")[1]
    assert "\ntgi_queue_size 0\n" in requests.get(url + "/metrics", timeout=60).text
    assert requests.post(url + "/generate", json={"inputs": "x"}, timeout=60).status_code == 404


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_request_ends_with_one_line_that_has_its_id_and_none_of_its_text(server, path):
    reply = server.post(f"{path}?private", {"inputs": PROMPT, "parameters": {}})
    (line,) = wait_until(lambda: server.lines(request_id=reply.headers["x-request-id"]))
    assert (line["message"], line["status"]) == (f"POST {path}", 200)
    assert (line["finish_reason"], line["generated_tokens"] > 1) == ("eos_token", True)
    assert 0 < line["first_token_s"] <= line["total_s"]
    assert server.post("/private", {}).status_code == 404
    assert not re.search("private|green", server.log)


@pytest.mark.parametrize(
    ("sent", "is_kept"),
    [
        ("order-17", True),
        ("Root=1-5759e988", True),
        ('a b"c', False),
        ("é", False),
        ("x" * 129, False),
    ],
)
def test_a_plain_request_id_is_kept_and_any_other_replaced(scripted, sent, is_kept):
    reply = scripted.post("/generate", {}, headers={"x-request-id": sent})
    request_id = reply.headers["x-request-id"]
    assert request_id == sent if is_kept else re.fullmatch("[0-9a-f]{32}", request_id)
    scripted.wait_for_log(
        f"POST /generate request_id={request_id} status=422 .* error=validation\n"
    )


def test_probes_have_an_id_but_stay_out_of_the_log(scripted):
    assert scripted.get("/health").headers["x-request-id"] not in scripted.log


def test_a_trace_follows_a_request_from_its_caller_into_the_shard(server, collector):
    reply = traced(server, trace_id := "1" * 32)
    trace = whole_trace(collector, trace_id)
    names = {span.span_id.hex(): name for name, (span, _) in trace.items()} | {PARENT: "caller"}
    assert {
        name: (names[span.parent_span_id.hex()], sender["shardline.role"], sender["service.name"])
        for name, (span, sender) in trace.items()
    } == {
        "POST /generate": ("caller", "router", "mine"),
        **dict.fromkeys(("validate", "queue", "inference"), ("POST /generate", "router", "mine")),
        "shard": ("POST /generate", "shard", "mine"),
        **dict.fromkeys(("prefill", "decode"), ("shard", "shard", "mine")),
    }
    call, shard, decode = (trace[name][0] for name in ("POST /generate", "shard", "decode"))
    assert call.start_time_unix_nano < decode.start_time_unix_nano < call.end_time_unix_nano
    assert attributes(call)["shardline.request_id"] == reply.headers["x-request-id"]
    for span in (call, shard):
        count = attributes(span)["shardline.generated_tokens"]
        assert (count, span.status.code) == (int(reply.headers["x-generated-tokens"]), 0)
    assert server.lines(trace_id=trace_id)
    assert not re.search("private|green", str(trace))


def test_a_failure_is_an_error_in_both_spans_and_an_unsampled_call_has_none(server, collector):
    unsampled, failed = "2" * 32, "3" * 32
    traced(server, unsampled, flags="00")
    assert traced(server, failed, POISON).status_code == 424
    trace = whole_trace(collector, failed)
    errors = [trace[name][0].status.message for name in ("POST /generate", "shard")]
    assert (errors, collector.trace(unsampled)) == (["generation", "non_finite"], {})


def test_a_malformed_traceparent_begins_a_new_trace(server, collector):
    request_id = traced(server, "not hex é").headers["x-request-id"]
    (line,) = wait_until(lambda: server.lines(request_id=request_id))
    assert whole_trace(collector, line["trace_id"])["POST /generate"][0].parent_span_id == b""


def test_a_client_that_leaves_is_logged_and_traced_as_dropped(server, collector):
    with pending_request(server, "/generate", ENDLESS):
        wait_until(lambda: server.gauges()["shardline_kv_used_tokens"])
    (line,) = wait_until(lambda: server.lines(status=499, error="dropped"))
    shard, _ = whole_trace(collector, line["trace_id"])["shard"]
    assert attributes(shard)["shardline.end"] == "dropped"


def test_spans_that_are_waiting_are_sent_before_the_process_ends(scripted_shard, collector):
    flags = ("--shard", scripted_shard.address, "--otlp-endpoint", collector.url)
    with Http("router", *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "600000"}) as router:
        traced(router.ready(), trace_id := "4" * 32)
        router.popen.terminate()
        assert router.wait_for_exit() == 0
    assert "POST /generate" in wait_until(lambda: collector.trace(trace_id))


@pytest.mark.parametrize("timeout_s", [0.05, 600])
def test_a_collector_that_never_answers_harms_nothing(scripted_shard, timeout_s):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": str(timeout_s)}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ("--otlp-endpoint", f"127.0.0.1:{silent.getsockname()[1]}")
        with Http("router", "--shard", scripted_shard.address, *flags, env=env) as router:
            for _ in range(3):
                assert router.ready().generate(" red")["generated_text"] == " green blue"
                if timeout_s < 1:
                    router.wait_for_log("takes no traces")
            router.popen.terminate()
            assert router.wait_for_exit() == 0
            log = re.sub(".*the template writes no calls.*", "", router.log)
            assert log.count("WARNING") + log.count("ERROR") == (timeout_s < 1)


def test_without_a_collector_opentelemetry_is_never_imported(scripted_shard):
    command = (sys.executable, "-X", "importtime", "-m", "shardline")
    with Http("router", "--shard", scripted_shard.address, command=command) as router:
        router.ready().generate(" red")
        assert "shardline_proto.telemetry.tracing" in router.log
        assert "opentelemetry" not in router.log


@pytest.mark.slow
def test_a_ranks_traceback_and_the_last_line_of_a_failure_are_json_too(tiny_model, tmp_path):
    env = faulty_rank(tmp_path, 1, "join", "raise OSError('no card')")
    flags = ("--model-id", tiny_model, "--num-shard", 2, "--json-output", "--log-level", "off")
    with JsonHttp("serve", *flags, env=env) as server:
        assert server.wait_for_exit() == 1
        assert "OSError: no card" in server.lines(process="rank-1")[0]["exception"]
        assert "Rank 1 failed: OSError: no card" in server.lines()[-1]["message"]
        assert not server.lines(level="INFO")
