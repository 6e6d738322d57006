"""SmolLM2's speed when its cores are shared, in alternating runs. See docs/performance.md."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from tests.bench.load import WORKLOADS, alternate, summary, tokens_per_second
from tests.support.models import SMOLLM2
from tests.support.processes import Http

LEAST_SHARE, IDLE_S = 0.5, 5


@contextmanager
def quota(group, server, cores):
    """Set once the shard has chosen its threads, which is the hard case."""
    (own := group / f"shardline-bench-{os.getpid()}").mkdir()
    ids = [server.popen.pid, *(child.pid for child in server.children().values())]
    try:
        name = "cpu.max" if (own / "cpu.max").exists() else "cpu.cfs_quota_us"
        (own / name).write_text(str(round(cores * 100_000)))
        for id in ids:
            (own / "cgroup.procs").write_text(str(id))
        yield
    finally:
        for id in ids:
            (group / "cgroup.procs").write_text(str(id))
        own.rmdir()


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cgroup", type=Path, help="one with the CPU controller, to make another in"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    args, misses = parser.parse_args(), []

    async def rate(server, workload, seed):
        return await tokens_per_second(server.url, SMOLLM2, workload, seed)

    async def amid(trouble, workload, seed):
        with trouble():
            return await rate(first, workload, f"{seed}{trouble}")

    async def together(workload, seed):
        return sum(await asyncio.gather(*(rate(s, workload, f"{seed}+") for s in (first, second))))

    serve = ("serve", "--model-id", SMOLLM2)
    with Http(*serve) as first, Http(*serve) as second:
        cases = {
            "Alone": partial(rate, first.ready()),
            "A busy process": partial(amid, busy_process),
        }
        cases["Two servers, in all"] = second.ready() and together
        if args.cgroup:
            share = 0.75 * len(os.sched_getaffinity(0))
            cases[f"A quota of {share} cores"] = partial(
                amid, partial(quota, args.cgroup, first, share)
            )
        for name, count in (("single", 2), ("batch", 16)):
            workload = replace(WORKLOADS[name], num_requests=count)
            rates = alternate([partial(case, workload) for case in cases.values()], args.rounds)
            for case, own in zip(cases, rates, strict=True):
                kept = statistics.median(own) / statistics.median(rates[0])
                print(f"| {name} | {case} | {summary(own)} | {kept:.2f}x |", flush=True)
                misses += [f"{name} keeps too little: {case}"] * (kept < LEAST_SHARE)

        shard = psutil.Process(first.children()["shard"].pid)
        shard.cpu_percent()
        time.sleep(IDLE_S)
        print(f"\nAn idle shard uses {shard.cpu_percent():.1f}% of a core.")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
