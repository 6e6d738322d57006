"""How much memory and how many cores this process really has, container limits included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# `serve` tells its replicas how many bytes were free before it started any of them.
SHARED_MEMORY_VARIABLE = "_SHARDLINE_SHARED_MEMORY_BYTES"

# For cgroup v2 and v1: the limit, the use, and the entries of memory.stat that are file cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory_bytes(root: Path = Path("/")) -> int:
    """What could be allocated now. File cache counts as free: the system gives it up on demand."""
    free: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, cache_entries in _MEMORY_FILES:
            limit = _words(group / limit_file)
            if limit and limit != ["max"]:
                stat = _words(group / "memory.stat")
                entries = dict(zip(stat[::2], stat[1::2], strict=True))
                cache = sum(int(entries.get(entry, 0)) for entry in cache_entries)
                free = min(free, int(limit[0]) - int(_words(group / usage_file)[0]) + cache)
    return max(0, free)


def shared_memory_bytes(num_processes: int) -> int | None:
    """What all replicas have for weights and KV, if they are so many processes like this one.

    Call it before this one has loaded any. None if it is not one of several replicas.
    """
    if not (text := os.environ.get(SHARED_MEMORY_VARIABLE)):
        return None
    own = psutil.Process().memory_info()
    return max(0, int(text) - num_processes * int(own.rss - own.shared))


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, some hundreds of megabytes, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def usable_cores(visible: int, root: Path = Path("/")) -> int:
    """Threads beyond a CPU quota only spend it waiting for one another."""
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if quota and quota[0].isdigit():
            visible = min(visible, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, visible)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and all above it, since any of them may hold the tightest limit."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
