import ast
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

HEAVY = {"torch", "transformers", "numpy"}


def imports_in(folder):
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module.split(".")[0])
    return found


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("proto/shardline_proto", {"shardline_proto"}),
        ("router", {"shardline_router", "shardline_proto"}),
        ("shard", {"shardline_shard", "shardline_proto"}),
    ],
)
def test_a_package_imports_only_itself_and_the_protocol(folder, allowed):
    assert {name for name in imports_in(folder) if name.startswith("shardline")} == allowed


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("router/shardline_router/scheduling", {"aiohttp", "grpc", "shardline_proto"}),
        ("shard/shardline_shard/engine", {*HEAVY, "grpc", "shardline_proto"}),
    ],
)
def test_scheduling_knows_no_transport_and_no_tensors(folder, forbidden):
    found = imports_in(folder)
    assert found
    assert not found & forbidden


@pytest.mark.parametrize(
    "module", ["shardline_router.app", "shardline.cli", "shardline_shard.service.server"]
)
def test_listening_needs_no_torch(module):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not HEAVY & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
