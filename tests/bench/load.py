"""The benchmarks' workloads, played by the code of `shardline bench`."""

import asyncio
import secrets
import statistics
import time

from shardline.callers import bench
from shardline.callers.bench import Workload, prompts_for
from shardline.callers.servers import Server

RUN_TIMEOUT_S = 600
WORKLOADS = {
    "single": Workload(1, 6, 0, 64, 128),
    "batch": Workload(16, 32, 0, 128, 64),
    "prefill": Workload(2, 8, 0, 1024, 8),
    "prefix": Workload(8, 48, 768, 32, 32),
}


async def tokens_per_second(url, model, workload, seed, prompts=None, **options):
    """Output tokens a second. The same seed gives the same prompts; any failure raises."""
    prompts, body = prompts or prompts_for(workload, seed), {"model": model} | options
    async with Server.at(url) as server:
        result = await asyncio.wait_for(bench.play(server, workload, prompts, body), RUN_TIMEOUT_S)
    return result["output_tokens_per_s"]


async def complete(url, model, prompt, length, on_event=lambda: None):
    async with Server.at(url) as server:
        await bench.complete(server, {"model": model, "prompt": prompt}, length, on_event)


def alternate(runs, rounds, rest_s=0):
    """Each run's results, taking turns. A run makes a coroutine from the round's seed."""

    def turn(run, seed):
        time.sleep(rest_s)
        return asyncio.run(run(seed))

    seeds = (secrets.token_hex() for _ in range(rounds))
    return [*zip(*([turn(run, seed) for run in runs] for seed in seeds), strict=True)]


def summary(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
