"""Only `make test-floors` collects this file, with the oldest libraries ahead on the path."""

import re
import socket
from importlib.metadata import version

import grpc
from google import protobuf
from packaging.version import Version

from tests.support.processes import Http, wait_until
from tests.support.telemetry import Collector
from tests.support.tools import ROOT

FLOORS = dict(
    re.findall(
        r'"((?:grpcio|opentelemetry|protobuf).*)>=(.*)"', (ROOT / "pyproject.toml").read_text()
    )
)


def test_the_libraries_are_the_oldest_that_the_package_allows():
    assert {name: Version(version(name)) for name in FLOORS} == {
        name: Version(floor) for name, floor in FLOORS.items()
    }
    assert (grpc.__version__, protobuf.__version__) == (FLOORS["grpcio"], FLOORS["protobuf"])


def test_a_router_serves_from_a_shard(scripted):
    assert scripted.generate(" red")["generated_text"] == " green blue"


def test_a_routers_spans_reach_a_collector_and_not_a_proxy(scripted_shard):
    with Collector() as collector, socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"https_proxy": f"http://127.0.0.1:{silent.getsockname()[1]}", "no_proxy": ""}
        flags = ("--shard", scripted_shard.address, "--otlp-endpoint", collector.url)
        with Http("router", *flags, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "1"}) as router:
            headers = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
            router.ready().post("/generate", {"inputs": " red"}, headers=headers)
            wait_until(lambda: "POST /generate" in collector.trace("1" * 32))
