"""Choose the cores that a benchmark's processes run on."""

import os
import sys
from contextlib import suppress

import psutil


def take_cores(count):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < count:
        sys.exit(f"This benchmark needs {count} cores, but has {len(cores)}.")
    return cores[:count]


def shardline_on(cores):
    """A `command` for Process."""
    return ("taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "shardline")


def move_to(cores, pid):
    for thread in psutil.Process(pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
