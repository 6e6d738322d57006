"""Divide a host's CPUs between processes. Linux puts memory on the node that first writes to it, so
a process that keeps to a node from before it loads has its weights and KV there."""

import os
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

ROOT_VARIABLE = "SHARDLINE_HOST_ROOT"  # where to look for dev/ and sys/

Node = list[list[int]]  # the CPUs of each of its cores


def numa_nodes(allowed: Collection[int]) -> list[Node]:
    """Neighbours are side by side."""
    topology = Path(os.environ.get(ROOT_VARIABLE) or "/", "sys/devices/system/cpu")

    def place(cpu: int) -> tuple[int, tuple[int, ...], int]:
        folder = topology / f"cpu{cpu}"
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        files = (folder / "topology" / id for id in ("physical_package_id", "core_id"))
        return node, tuple(int(file.read_text()) for file in files if file.exists()), cpu

    nodes: dict[int, dict[tuple[int, ...], list[int]]] = {}
    for node, core, cpu in sorted(map(place, allowed)):
        nodes.setdefault(node, {}).setdefault(core or (cpu,), []).append(cpu)
    return [[*cores.values()] for cores in nodes.values()]


def divide(nodes: list[Node], count: int) -> list[set[int]]:
    """Each part is whole nodes or lies within one, unless that would starve it, and parts share no
    core if there are enough. There must be a CPU for each."""
    cores = [core for node in nodes for core in node]

    def least_share(cut: int, before: int) -> float:
        size = sum(map(len, nodes[:cut]))
        return min(size / before, (len(cores) - size) / (count - before))

    cuts = [(least_share(c, b), c, b) for c in range(1, len(nodes)) for b in range(1, count)]
    share, cut, before = max(cuts, default=(0, 0, 0))
    if share >= max(1, len(cores) / count / 2):
        return divide(nodes[:cut], before) + divide(nodes[cut:], count - before)
    units = cores if count <= len(cores) else [[cpu] for core in cores for cpu in core]
    ends = [len(units) * index // count for index in range(count + 1)]
    return [{cpu for unit in units[a:b] for cpu in unit} for a, b in pairwise(ends)]
