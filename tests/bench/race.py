"""Race Shardline against peers through HTTP, in alternating runs. See docs/performance.md."""

import argparse
import ipaddress
import shlex
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from tests.bench import folders, limit
from tests.bench.load import WORKLOADS, alternate, summary, tokens_per_second
from tests.support.processes import Http, peak_megabytes

REST_S = 1  # a server can go on spinning after its turn, and would slow the next
FEWER = {"single": 2, "batch": 16, "prefill": 2}  # requests, for the large shapes


def peer(text):
    """NAME=URL. Load is never sent to another machine."""
    name, _, url = text.rpartition("=")
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    if parts.scheme != "http" or not ipaddress.ip_address(host).is_loopback:
        raise ValueError(text)
    return name or "Peer", f"http://{parts.netloc.replace('localhost', host)}"


def race(urls, model, workload, rounds):
    """Each server's rates. Every round has new prompts, so no cache carries over."""
    short = replace(workload, num_requests=workload.num_clients, own_tokens=16, output_tokens=4)
    alternate([partial(tokens_per_second, url, model, short) for url in urls], 1)
    return alternate(
        [partial(tokens_per_second, url, model, workload) for url in urls], rounds, REST_S
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", required=True, help=f"or one of {folders.NAMES}")
    parser.add_argument(
        "--peer", type=peer, action="append", default=[], help="NAME=http://127.0.0.1:PORT"
    )
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument(
        "--requests-each",
        type=int,
        choices=range(1, 9),
        help="fewer for each client, if it is slow",
    )
    parser.add_argument("--serve-args", type=shlex.split, default=[], help="flags for Shardline")
    args = parser.parse_args()

    behind, probes = [], []
    has_limit = args.model_id in limit.WORK and not args.serve_args
    model, fewer = folders.model_id(args.model_id), FEWER if args.model_id in folders.NAMES else {}
    with Http("serve", "--model-id", model, *args.serve_args) as server:
        urls = {"Shardline": server.ready().url, **dict(args.peer)}
        heads = ["Workload", *urls, *["Over the best"] * bool(args.peer)]
        heads += ["Of the limit"] * has_limit
        print("Output tokens a second: the median, and the range\n")
        print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
        for name in args.workloads or fewer or WORKLOADS:
            workload = WORKLOADS[name]
            workload = replace(workload, num_requests=fewer.get(name, workload.num_requests))
            if args.requests_each:
                workload = replace(workload, num_requests=args.requests_each * workload.num_clients)
            rates = race(urls.values(), model, workload, args.rounds)
            cells, (ours, *theirs) = [*map(summary, rates)], map(statistics.median, rates)
            if theirs:
                cells.append(f"{ours / max(theirs):.2f}x")
                behind += [name] * (ours < max(theirs))
            if has_limit:
                time.sleep(REST_S)
                probes.append(limit.measure())
                most = limit.most_tokens_per_second(limit.WORK[args.model_id], workload, probes[-1])
                cells.append(f"{ours / most:.0%}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

        if probes:
            medians = limit.Rates(*map(statistics.median, zip(*probes, strict=True)))
            print(f"\nThe limit, in a second: {medians}")
        router = server.children()["router"]
        print(f"\nRouter's peak memory: {peak_megabytes(router):.0f} MB")
        # The largest bodies, with one token for each byte.
        with ThreadPoolExecutor(128) as pool:
            statuses = pool.map(
                lambda _: server.post("/generate", {"inputs": "1" * 1_990_000}).status_code,
                range(128),
            )
            assert set(statuses) - {429} == {422}  # some find no room
        print(f"After 128 bodies of 2 MB at once: {peak_megabytes(router):.0f} MB")
        for text in ("1" * 1_990_000, "😀" * 160_000):
            server.post("/tokenize", {"inputs": text}).raise_for_status()
        print(f"After /tokenize of 2 MB: {peak_megabytes(router):.0f} MB")
    if behind:
        sys.exit(f"Behind a peer on: {', '.join(behind)}")


if __name__ == "__main__":
    main()
