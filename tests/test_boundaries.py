import ast
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

HEAVY = {"torch", "transformers", "numpy"}

SHARD = ROOT / "shard/shardline_shard"


def names_in(folder):
    """All that is imported, also inside functions and for type checking."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_in(folder):
    return {name.split(".")[0] for name in names_in(ROOT / folder)}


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
    names = {*names_in(ROOT / folder)} - {
        "shardline_proto.stops.StopMatcher"
    }  # which is plain text
    found = {name.split(".")[0] for name in names}
    assert found
    assert not found & forbidden


@pytest.mark.parametrize(
    "module", ["shardline_router.app", "shardline.cli", "shardline_shard.service.server"]
)
def test_listening_needs_no_torch(module):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not HEAVY & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


# From the ground up. Packages on one floor do not know one another.
FLOORS = [
    {"base"},
    {"ops"},
    {"model", "ranks", "sampling"},
    {"checkpoint", "engine"},
    {"executors"},
    {"startup"},
    {"service"},
]


def test_every_part_of_the_shard_has_a_floor():
    parts = {path.relative_to(SHARD).parts[0] for path in SHARD.rglob("*.py")}
    assert parts - {"__init__.py"} == set().union(*FLOORS)


@pytest.mark.parametrize(
    ("package", "height"), [(p, n) for n, floor in enumerate(FLOORS) for p in sorted(floor)]
)
def test_a_floor_imports_only_from_those_below(package, height):
    ours = (name.split(".") for name in names_in(SHARD / package))
    used = {parts[1] for parts in ours if parts[0] == "shardline_shard"}
    assert used <= {package}.union(*FLOORS[:height])
