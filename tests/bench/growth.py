"""A warm start, and how time and memory grow with ten times the prompt or the clients."""

import asyncio
import secrets
import statistics
import sys
import tempfile
import time

from tests.bench.folders import model_id
from tests.bench.limit import WORK
from tests.bench.load import Workload, tokens_per_second
from tests.support.models import SMOLLM2
from tests.support.processes import Http, peak_megabytes

KV_MB_PER_TOKEN = 30 * 2 * 192 * 2 / 1e6
PAIRS = {
    "prompt": (Workload(1, 1, 0, 400, 1), Workload(1, 1, 0, 4000, 1)),
    "clients": (Workload(12, 12, 0, 64, 32), Workload(120, 120, 0, 64, 32)),
}
MOST_START_S, MOST_SLACK = 4, 1.15


def arithmetic(workload):
    length = workload.own_tokens + workload.output_tokens - 1
    return workload.num_requests * sum(
        WORK[SMOLLM2].multiply_adds(0, length, workload.output_tokens)
    )


def seconds(server, workload):
    rates = (tokens_per_second(server.url, SMOLLM2, workload, secrets.token_hex()) for _ in "123")
    return workload.num_requests * workload.output_tokens / sorted(map(asyncio.run, rates))[1]


def warm_start_s(model):
    """The median of three, after a cold one."""
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            began, env = time.monotonic(), {"SHARDLINE_CACHE_DIR": cache}
            with Http("serve", "--model-id", model, env=env, self_check=True) as server:
                times.append(server.ready() and time.monotonic() - began)
    return statistics.median(times[1:])


def main():
    start_s, dense_s = map(warm_start_s, (SMOLLM2, model_id("dense")))
    print(f"Warm start to ready, with the self-check: {start_s:.1f} s; dense: {dense_s:.1f} s\n")
    misses = ["The start is too slow."] * (start_s > MOST_START_S)

    print("| Ten times the | Time | Arithmetic | Peak memory less KV, before and after |")
    print("|---|---|---|---|")
    for name, pair in PAIRS.items():
        # Without the prefix cache, KV takes only what the running requests use.
        with Http("serve", "--model-id", SMOLLM2, "--prefix-caching=false") as server:
            shard, times, others = server.ready().children()["shard"], [], []
            for load in pair:
                times.append(seconds(server, load))
                kv_mb = load.num_clients * (load.own_tokens + load.output_tokens) * KV_MB_PER_TOKEN
                others.append(peak_megabytes(shard) - kv_mb)
        grown, needed = times[1] / times[0], arithmetic(pair[1]) / arithmetic(pair[0])
        print(f"| {name} | {grown:.1f}x | {needed:.1f}x | {others[0]:.0f} MB, {others[1]:.0f} MB |")
        misses += [f"Time grows too fast with the {name}."] * (grown > MOST_SLACK * needed)
        misses += [f"Memory grows with the {name}."] * (others[1] > MOST_SLACK * others[0])
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
