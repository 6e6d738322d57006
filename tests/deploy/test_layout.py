import os
import random

import psutil
import pytest

from shardline.layout import divide_cores
from tests.support.processes import Shard


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Takes each CPU's node, socket and core."""
    monkeypatch.setenv("SHARDLINE_HOST_ROOT", str(tmp_path))

    def write(places):
        for cpu, (node, socket, core) in places.items():
            (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
            (folder.parent / f"node{node}").mkdir()
            (folder / "physical_package_id").write_text(f"{socket}\n")
            (folder / "core_id").write_text(f"{core}\n")

    return write


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        (1, [set(range(8))]),
        (2, [{0, 2, 4, 6}, {1, 3, 5, 7}]),
        (3, [{0, 4}, {2, 6}, {1, 3, 5, 7}]),
        (8, [{cpu} for cpu in (0, 4, 2, 6, 1, 5, 3, 7)]),
    ],
)
def test_a_cores_threads_and_a_sockets_cores_stay_together(describe, replicas, expected):
    # Two sockets in turn, and then each core's second thread.
    describe({cpu: (0, cpu % 2, cpu % 4 // 2) for cpu in range(8)})
    assert divide_cores(range(8), replicas) == expected


def test_without_a_topology_each_cpu_is_a_core(describe):
    assert divide_cores({3, 4, 8, 9}, 2) == [{3, 4}, {8, 9}]


@pytest.mark.parametrize("num_nodes", [2, 4, 8])
def test_replicas_take_whole_nodes_or_lie_within_one(describe, num_nodes):
    """Two sockets of 32 cores with two threads, whose nodes' cores are not numbered in a row."""
    node_of = {
        cpu: cpu % 64 // 32 * (num_nodes // 2) + cpu % (num_nodes // 2) for cpu in range(128)
    }
    describe({cpu: (node, cpu % 64 // 32, cpu % 32) for cpu, node in node_of.items()})
    for replicas in (*range(1, 18), 64):
        parts = divide_cores(range(128), replicas)
        assert len(parts) == replicas
        assert sorted(cpu for part in parts for cpu in part) == [*range(128)]
        assert min(map(len, parts)) >= 128 / replicas / 2
        for part in parts:
            nodes = {node_of[cpu] for cpu in part}
            assert len(nodes) == 1 or len(part) == len(nodes) * 128 // num_nodes
            assert part == {cpu ^ 64 for cpu in part}

    chance = random.Random(num_nodes)  # and a container may be given any CPUs
    for _ in range(30):
        allowed = chance.sample(range(128), chance.randint(1, 20))
        parts = divide_cores(allowed, replicas := chance.randint(1, len(allowed)))
        assert [*map(bool, parts)] == [True] * replicas
        assert sorted(cpu for part in parts for cpu in part) == sorted(allowed)


def test_a_stray_cpu_on_another_node_is_no_replicas_whole_share(describe):
    describe({cpu: (cpu // 15, cpu // 15, cpu) for cpu in range(16)})
    assert divide_cores(range(16), 2) == [set(range(8)), set(range(8, 16))]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_each_rank_computes_on_its_own_node(describe, tiny_model):
    cpus = sorted(os.sched_getaffinity(0))
    halves = set(cpus[: len(cpus) // 2]), set(cpus[len(cpus) // 2 :])
    describe({cpu: (node, node, cpu) for node, half in enumerate(halves) for cpu in half})
    described = {"SHARDLINE_HOST_ROOT": os.environ["SHARDLINE_HOST_ROOT"]}
    with Shard(tiny_model, "--num-shard", 2, env=described) as shard:
        first = psutil.Process(shard.ready().popen.pid)
        for process, half in zip([first, *first.children()], halves, strict=True):
            kept_to = [os.sched_getaffinity(thread.id) for thread in process.threads()]
            assert [*{frozenset(own) for own in kept_to} - {frozenset(cpus)}] == [half]
