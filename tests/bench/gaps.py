"""The gaps between the tokens of running streams, while 4,096-token prompts arrive."""

import argparse
import asyncio
import statistics
import sys
import time
from functools import partial
from itertools import pairwise

from tests.bench.load import Workload, alternate, complete, summary, tokens_per_second
from tests.bench.race import peer
from tests.support.models import SMOLLM2
from tests.support.processes import Http

STREAMS = 3
LONG = Workload(num_clients=1, num_requests=2, shared_tokens=0, own_tokens=4096, output_tokens=1)


async def p99_gap_ms(url, seed):
    """Of the gaps that overlap the time in which a long prompt was on the server."""
    arrivals = [[] for _ in range(STREAMS)]
    streams = [
        asyncio.create_task(
            complete(
                url, SMOLLM2, f"{n} {seed}", 4000, lambda own=own: own.append(time.monotonic())
            )
        )
        for n, own in enumerate(arrivals)
    ]

    async def until_all_have_moved(after):
        while not all(len(own) > 4 and own[-1] > after for own in arrivals):
            for ended in (await asyncio.wait(streams, timeout=0.05))[0]:
                raise ended.exception() or RuntimeError("a stream ended too soon")

    await until_all_have_moved(0)
    began = time.monotonic()
    await tokens_per_second(url, SMOLLM2, LONG, seed)
    await until_all_have_moved(ended := time.monotonic())
    for stream in streams:
        stream.cancel()
    gaps = [b - a for own in arrivals for a, b in pairwise(own) if b > began and a < ended]
    return 1000 * statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=peer, required=True, help="NAME=http://127.0.0.1:PORT")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    with Http("serve", "--model-id", SMOLLM2) as server:
        urls = server.ready().url, args.peer[1]
        ours, theirs = alternate([partial(p99_gap_ms, url) for url in urls], args.rounds)
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"p99 gap: {summary(ours)} ms; {args.peer[0]} {summary(theirs)} ms; {ratio:.3f}x")
    sys.exit("That is over a third." if ratio > 1 / 3 else None)


if __name__ == "__main__":
    main()
