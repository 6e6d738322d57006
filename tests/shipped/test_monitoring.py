"""The dashboard, the alerts and the autoscaler, against a Prometheus that scrapes a real router."""

import json
import re
import subprocess

import pytest
import requests

from tests.support.pods import build
from tests.support.processes import Process, wait_until
from tests.support.tools import ROOT, deploy_tool

pytestmark = pytest.mark.deploy

FOLDER = ROOT / "deploy/monitoring"
# For each alert, series under which it fires, as promtool writes them: start+step x minutes.
FAULTS = {
    "Absent": {"up": "0x40"},
    "NoShardReady": {"shardline_kv_capacity_tokens": "0x40"},
    "ShardUnusable": {'shardline_shard_state{state="failed"}': "1x40"},
    "ShardsLost": {"tgi_batch_inference_failure": "0+1x40"},
    "RequestsFailing": {
        'tgi_request_failure{err="generation"}': "0+2x40",
        "tgi_request_count": "0+100x40",
    },
    "Overloaded": {'tgi_request_failure{err="overloaded"}': "0+1x40"},
    "SlowFirstToken": {
        'shardline_time_to_first_token_seconds_bucket{le="20"}': "0x40",
        'shardline_time_to_first_token_seconds_bucket{le="+Inf"}': "0+1x40",
    },
    "KvCacheFull": {
        "shardline_shard_kv_used_tokens": "99x40",
        "shardline_shard_kv_capacity_tokens": "100x40",
    },
}


def read_yaml(name):
    import yaml

    return yaml.safe_load((FOLDER / name).read_text())


def router_pod(index):
    (name,) = (n for kind, n in build("fleet/routers") if kind == "Deployment")
    return f"{name}-5d9c7-{index}"


def adapters_query(name, matchers):
    (rule,) = read_yaml("adapter.yaml")["rules"]["external"]
    return rule["metricsQuery"].replace("<<.Series>>", name).replace("<<.LabelMatchers>>", matchers)


def promtool_test(folder, rule_files, tests):
    (file := folder / "tests.yaml").write_text(
        json.dumps({"rule_files": rule_files, "tests": tests})
    )
    subprocess.run([deploy_tool("promtool"), "test", "rules", file], check=True)


@pytest.fixture(scope="module")
def query(scripted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    target = {"targets": [scripted.url[len("http://") :]], "labels": {"pod": router_pod(0)}}
    job = {"job_name": "ours", "static_configs": [target]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    flags.append("--web.listen-address=127.0.0.1:0")
    with Process(*flags, command=[deploy_tool("prometheus")], cwd=folder) as server:
        address = server.wait_for_log(r'"Listening on" address=(\S+)')[1]
        server.wait_for_log("Server is ready")

        def query(text):
            reply = requests.get(f"http://{address}/api/v1/query", {"query": text}, timeout=30)
            assert reply.status_code == 200, reply.text
            return reply.json()["data"]["result"]

        wait_until(lambda: query("count_over_time(tgi_request_count[1m]) > 1"))
        yield query


def test_every_panel_has_data(query):
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            text = target["expr"].replace("$job", "ours").replace("$__rate_interval", "1m")
            assert query(text), panel["title"]


def test_every_selector_of_an_alert_matches_a_real_series(query):
    for rule in read_yaml("alerts.yaml")["groups"][0]["rules"]:
        selectors = re.findall(r"(?:tgi|shardline)_\w+(?:\{.*?\})?", rule["expr"])
        assert selectors
        assert all(map(query, selectors)), rule["alert"]
        assert not query(rule["expr"]), "it would fire for a healthy server"


def test_the_adapter_offers_each_metric_of_the_autoscaler(query):
    (rule,) = read_yaml("adapter.yaml")["rules"]["external"]
    metrics = build("fleet")["HorizontalPodAutoscaler", "shardline-shard"]["spec"]["metrics"]
    names = {metric["external"]["metric"]["name"] for metric in metrics}
    assert {series["metric"]["__name__"] for series in query(rule["seriesQuery"])} == names
    for name in names:
        wait_until(lambda name=name: query(adapters_query(name, 'job="ours"')))


@pytest.mark.parametrize(
    "others",
    [
        {router_pod(1): "6x20", "shardline-7f6b8-0": "50x20", "tgi-0": "50x20"},
        {router_pod(1): "6x16 stale", router_pod(2): "_x17 6x3"},
    ],
    ids=["other servers in the namespace", "a router that was replaced"],
)
def test_the_autoscaler_counts_each_of_the_fleets_requests_once(tmp_path, others):
    series = [
        {"series": f'tgi_queue_size{{namespace="n",pod="{pod}"}}', "values": values}
        for pod, values in {router_pod(0): "4x20", **others}.items()
    ]
    asked = {"expr": adapters_query("tgi_queue_size", 'namespace="n"'), "eval_time": "200s"}
    asked["exp_samples"] = [{"labels": "{}", "value": 10}]
    test = {"interval": "10s", "input_series": series, "promql_expr_test": [asked]}
    promtool_test(tmp_path, [], [test])


def test_promtool_accepts_the_rules_and_each_fires_on_its_fault(tmp_path):
    rules = read_yaml("alerts.yaml")["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == [f"Shardline{name}" for name in FAULTS]
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="Shardline{name}",alertstate="firing"}})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for name, series in FAULTS.items()
    ]
    alerts = str(FOLDER / "alerts.yaml")
    subprocess.run([deploy_tool("promtool"), "check", "rules", alerts], check=True)
    promtool_test(tmp_path, [alerts], tests)
