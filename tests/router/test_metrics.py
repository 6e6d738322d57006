"""/metrics: TGI's names, and values that follow from what the clients did."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from shardline_router.telemetry.instruments import Histogram, family, labelled
from tests.support.models import POISON
from tests.support.processes import Http, Shard, wait_until
from tests.support.streams import ENDLESS, events, pending_request
from tests.support.telemetry import growth

TGI_NAMES = {
    "counter": "request_count request_success request_failure batch_inference_count "
    "batch_inference_success batch_inference_failure batch_concat",
    "gauge": "queue_size batch_current_size batch_current_max_tokens",
    "histogram": "request_duration request_validation_duration request_queue_duration "
    "request_inference_duration request_mean_time_per_token_duration batch_inference_duration "
    "batch_forward_duration batch_decode_duration batch_filter_duration batch_concat_duration "
    "request_input_length request_generated_tokens request_max_new_tokens batch_next_size",
    "summary": "request_skipped_tokens",
}


def at_rest(server):
    """The samples, once no earlier test's request is left."""

    def is_idle():
        now = server.gauges()
        ended = sum(n for name, n in now.items() if re.match("tgi_request_(succ|fail)", name))
        return ended == now["tgi_request_count"] and not now["shardline_kv_used_tokens"]

    wait_until(is_idle)
    return growth(server)


def failures(moved):
    found = {
        re.fullmatch(r'tgi_request_failure{err="(\w+)"}', name): n for name, n in moved.items()
    }
    return {match[1]: count for match, count in found.items() if match and count}


def test_the_names_types_and_buckets_are_tgis(scripted):
    text, info = scripted.get("/metrics").text, scripted.get("/info").json()
    assert len(list(text_string_to_metric_families(text))) == text.count("# TYPE")
    assert dict(re.findall(r"# TYPE tgi_(\w+) (\w+)", text)) == {
        name: kind for kind, names in TGI_NAMES.items() for name in names.split()
    }

    def bounds(name):
        return [float(each) for each in re.findall(rf'tgi_{name}_bucket{{le="([\d.]+)"', text)]

    assert bounds("request_duration") == pytest.approx([0.0001 * 1.5**k for k in range(1, 36)])
    assert bounds("batch_next_size") == list(range(1, 1025))
    for name, limit in (
        ("input_length", "max_input_tokens"),
        ("max_new_tokens", "max_total_tokens"),
    ):
        expected = [info[limit] * part / 100 for part in range(1, 101)]
        assert bounds(f"request_{name}") == pytest.approx(expected)


def test_finished_requests_are_counted_once_with_their_tokens_and_steps(scripted, scripted_shard):
    before, steps = at_rest(scripted), scripted_shard.describe().counters.steps
    body = {"prompt": "metrics" + "x" * 100, "max_tokens": 9, "temperature": 0}
    usages = [scripted.post("/v1/completions", body).json()["usage"] for _ in range(2)]
    moved, length = growth(scripted, before), usages[0]["prompt_tokens"]
    steps = scripted_shard.describe().counters.steps - steps
    block_size = scripted_shard.describe().limits.block_size
    expected = {
        "tgi_request_count": 2,
        "tgi_request_success": 2,
        "tgi_request_input_length_sum": 2 * length,
        "tgi_request_generated_tokens_sum": 18,
        "tgi_request_max_new_tokens_sum": 18,
        "tgi_batch_next_size_sum": 2,
        'tgi_batch_inference_count{method="decode"}': 16,
        'tgi_batch_inference_success{method="prefill"}': steps - 16,
        'tgi_batch_forward_duration_count{method="decode"}': 16,
        "shardline_time_to_first_token_seconds_count": 2,
        "shardline_time_between_tokens_seconds_count": 16,
        "shardline_prompt_tokens_total": 2 * length,
        "shardline_generated_tokens_total": 18,
        "shardline_prefix_hits_total": 1,
        "shardline_prefix_cached_tokens_total": (length - 1) // block_size * block_size,
    }
    assert {name: moved[name] for name in expected} == expected

    def seconds(*names):
        assert all(moved[name] > 0 for name in names)
        return pytest.approx(sum(moved[name] for name in names), abs=1e-6)

    total = moved["tgi_request_duration_sum"]
    stages = ("validation", "queue", "inference")
    assert total == seconds(*(f"tgi_request_{stage}_duration_sum" for stage in stages))
    waits = ("to_first_token", "between_tokens")
    assert total == seconds(*(f"shardline_time_{wait}_seconds_sum" for wait in waits))
    step, *parts = (
        f'tgi_batch_{part}_duration_sum{{method="decode"}}'
        for part in ("inference", "forward", "decode")
    )
    assert moved[step] == seconds(*parts)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/generate", {"inputs": 5}, {"validation": 1}),
        ("/generate", {"inputs": "x", "parameters": {"top_n_tokens": 99}}, {"validation": 1}),
        ("/generate", {"inputs": POISON}, {"generation": 1}),
        ("/generate_stream", {"inputs": POISON}, {"generation": 1}),
        ("/tokenize", {"inputs": 5}, {}),
        ("/nowhere", {}, {}),
    ],
)
def test_a_failure_is_counted_once_under_its_kind(scripted, path, body, expected):
    before = at_rest(scripted)
    scripted.post(path, body)
    moved = growth(scripted, before)
    assert failures(moved) == expected
    assert (moved["tgi_request_count"], moved["tgi_request_success"]) == (len(expected), 0)


def test_running_requests_show_in_the_gauges_and_then_as_dropped(scripted, scripted_shard):
    before, shard = at_rest(scripted), f'{{shard="{scripted_shard.address}"}}'
    with pending_request(scripted, "/generate", ENDLESS):
        wait_until(lambda: scripted.gauges()[f"shardline_shard_requests{shard}"] == 1)
        with pending_request(scripted, "/generate_stream", ENDLESS):
            wait_until(lambda: scripted.gauges()[f"shardline_shard_requests{shard}"] == 2)
            now = scripted.gauges()
    assert now["tgi_batch_current_max_tokens"] == 2 * (100_000 + 2)
    assert now[f"shardline_shard_kv_used_tokens{shard}"] == now["shardline_kv_used_tokens"] > 0
    at_rest(scripted)
    moved = growth(scripted, before)
    assert failures(moved) == {"dropped": 2}
    assert moved['tgi_batch_concat{reason="chunking"}'] == 1
    assert moved['tgi_batch_filter_duration_count{method="decode"}'] >= 1


def states(router):
    pattern = r'shardline_shard_state{shard="(.*)",state="(\w+)"} 1'
    return dict(re.findall(pattern, router.get("/metrics").text))


@pytest.mark.slow
def test_a_shards_life_shows_in_its_state_and_its_loss_as_a_resume(scripted_model, tmp_path):
    address = f"unix://{tmp_path}/shard"
    with Http("router", "--shard", address, "--max-concurrent-requests", 1, "-g", 0) as router:
        wait_until(lambda: states(router) == {address: "unreachable"})
        assert router.post("/generate", {"inputs": "x"}).status_code == 503
        with Shard(scripted_model, listen=address) as shard:
            wait_until(lambda: states(router) == {address: "starting"})
            router.ready()
            stream = router.post("/generate_stream", ENDLESS, stream=True)
            wait_until(lambda: router.gauges()["shardline_time_to_first_token_seconds_count"])
            assert states(router) == {address: "ready"}
            assert router.post("/generate", {"inputs": "x"}).status_code == 429
        wait_until(lambda: states(router) == {address: "unreachable"})
        with Shard(scripted_model, "-g", 2, listen=address) as shard:
            wait_until(lambda: router.gauges()["shardline_kv_used_tokens"], 120)
            shard.popen.terminate()
            wait_until(lambda: states(router) == {address: "draining"})
            shard.wait_for_exit()
        now = router.gauges()
        assert [now[f'shardline_resumes_total{{reason="{r}"}}'] for r in ("lost", "drained")] == [
            1,
            1,
        ]
        assert now['tgi_batch_inference_failure{method="decode"}'] == 1
        assert failures(now) == {"unavailable": 1, "overloaded": 1}
        router.popen.terminate()
        assert "shut down" in events(stream)[-1]["error"]
        router.wait_for_log("status=200 .* resumes=2 error=generation")


@given(st.lists(st.integers(0, 12)), st.text('a\\"\n é{},='))
def test_prometheus_reads_back_any_histogram_under_any_label(values, label):
    histogram = Histogram([1, 2.5, 10.0])
    for value in values:
        histogram.observe(value)
    text = "".join(family("h", "histogram", "Help", labelled("shard", {label: histogram})))
    (read,) = text_string_to_metric_families(text)
    assert {sample.labels["shard"] for sample in read.samples} == {label}
    assert {sample.labels.get("le", sample.name): sample.value for sample in read.samples} == {
        **{le: sum(v <= float(le) for v in values) for le in ("1", "2.5", "10", "+Inf")},
        "h_sum": sum(values),
        "h_count": len(values),
    }
