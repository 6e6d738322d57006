"""Give each replica its own part of the host."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from shardline.arguments import UsageError


def divide_cores(
    allowed: Collection[int], replicas: int, topology: Path = Path("/sys/devices/system/cpu")
) -> list[set[int]]:
    """Neighbours stay together, so that replicas share no core, and few caches and sockets."""
    if replicas > len(allowed):
        raise UsageError(
            f"--replicas is {replicas}, but there are {len(allowed)} CPUs and each replica needs "
            "its own. Lower it."
        )

    def place(cpu: int) -> tuple[int, ...]:
        files = (topology / f"cpu{cpu}/topology/{id}" for id in ("physical_package_id", "core_id"))
        return *(int(file.read_text()) for file in files if file.exists()), cpu

    cores: dict[tuple[int, ...], list[int]] = {}
    for *core, cpu in sorted(map(place, allowed)):
        cores.setdefault((*core,) or (cpu,), []).append(cpu)
    units = (
        [*cores.values()] if replicas <= len(cores) else [[c] for u in cores.values() for c in u]
    )
    ends = [len(units) * index // replicas for index in range(replicas + 1)]
    return [{cpu for unit in units[a:b] for cpu in unit} for a, b in pairwise(ends)]
