"""Only `make test-floors` collects this file, with the oldest libraries ahead on the path."""

import re
from importlib.metadata import version

import grpc
from google import protobuf
from packaging.version import Version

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
