"""Compare one-core replicas with a single one, at 16 clients each, in alternating runs."""

import argparse
import asyncio
import os
import secrets
import statistics
import sys
from dataclasses import replace

from tests.bench.cores import move_to, shardline_on, take_cores
from tests.bench.load import WORKLOADS, tokens_per_second
from tests.support.far_shard import ONE_THREAD
from tests.support.models import SMOLLM2
from tests.support.processes import Http
from tests.support.traffic import wait_for_shards

TARGET_FOR_EACH_REPLICA = 0.85  # so 1.7x for two


def rate(server, model, workload, num_replicas):
    """Every run has new prompts, so no cache carries over."""
    scaled = replace(
        workload,
        num_clients=workload.num_clients * num_replicas,
        num_requests=workload.num_requests * num_replicas,
    )
    return asyncio.run(tokens_per_second(server.url, model, scaled, secrets.token_hex()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=SMOLLM2)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=5)
    args = parser.parse_args()

    cores, workload = take_cores(args.replicas), WORKLOADS["batch"]
    short = replace(workload, num_requests=workload.num_clients, own_tokens=16, output_tokens=4)
    move_to(cores, os.getpid())
    serve = ("serve", "--model-id", args.model_id, "--max-concurrent-requests", 32 * len(cores))
    with (
        Http(*serve, command=shardline_on(cores[:1]), env=ONE_THREAD) as one,
        Http(*serve, "--replicas", len(cores), command=shardline_on(cores), env=ONE_THREAD) as many,
    ):
        cases = [(one.ready(), 1, []), (many.ready(), len(cores), [])]
        # The single shard has its core to itself, whereas the replicas share theirs with the
        # router and the clients. That can only lower the ratio.
        move_to(cores[1:] or cores, one.children()["router"].pid)
        for server, count, _ in cases:
            wait_for_shards(server, count)
            rate(server, args.model_id, short, count)
        for _ in range(args.rounds):
            for server, count, rates in cases:
                move_to(cores[count:] or cores, os.getpid())
                rates.append(rate(server, args.model_id, workload, count))

    print("| Replicas | Clients | Output tokens a second: the median, and the range | Ratio |")
    print("|---|---|---|---|")
    for _, count, rates in cases:
        ratio = statistics.median(rates) / statistics.median(cases[0][2])
        cell = f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"
        print(f"| {count} | {workload.num_clients * count} | {cell} | {ratio:.2f}x |")
    if ratio < (target := TARGET_FOR_EACH_REPLICA * args.replicas):
        sys.exit(f"The ratio is under {target:.2f}x.")


if __name__ == "__main__":
    main()
