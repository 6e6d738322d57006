"""Race Shardline against a peer through HTTP, in alternating runs. See docs/performance.md."""

import argparse
import asyncio
import ipaddress
import secrets
import shlex
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

from tests.bench.load import WORKLOADS, tokens_per_second
from tests.support.processes import Http, peak_megabytes


def loopback_url(text):
    """Load is never sent to another machine."""
    parts = urlsplit(text)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    if parts.scheme != "http" or not ipaddress.ip_address(host).is_loopback:
        raise ValueError(text)
    return f"http://{parts.netloc.replace('localhost', host)}"


async def race(urls, model, workload, rounds):
    """Each server's rates. Every round has new prompts, so no cache carries over."""
    short = replace(workload, num_requests=workload.num_clients, output_tokens=4)
    for url in urls:
        await tokens_per_second(url, model, short, secrets.token_hex())
    rates = [[] for _ in urls]
    for _ in range(rounds):
        seed = secrets.token_hex()
        for url, own in zip(urls, rates, strict=True):
            own.append(await tokens_per_second(url, model, workload, seed))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", required=True)
    parser.add_argument("--peer", type=loopback_url, help="http://127.0.0.1:PORT of a running peer")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--serve-args", type=shlex.split, default=[], help="flags for Shardline")
    args = parser.parse_args()

    behind = []
    with Http("serve", "--model-id", args.model_id, *args.serve_args) as server:
        urls = [server.ready().url, *filter(None, [args.peer])]
        print("Output tokens a second: the median, and the range\n")
        print("| Workload | Shardline |" + (" Peer | Ratio |" if args.peer else ""))
        print("|---|---|" + ("---|---|" if args.peer else ""))
        for name in args.workloads:
            rates = asyncio.run(race(urls, args.model_id, WORKLOADS[name], args.rounds))
            cells = [f"{statistics.median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates]
            if args.peer:
                ratio = statistics.median(rates[0]) / statistics.median(rates[1])
                cells.append(f"{ratio:.2f}x")
                behind += [name] * (ratio < 1)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

        router = server.children()["router"]
        print(f"\nRouter's peak memory: {peak_megabytes(router):.0f} MB")
        # The largest bodies, with one token for each byte.
        with ThreadPoolExecutor(128) as pool:
            statuses = pool.map(
                lambda _: server.post("/generate", {"inputs": "1" * 1_990_000}).status_code,
                range(128),
            )
            assert set(statuses) == {422}
        print(f"After 128 bodies of 2 MB at once: {peak_megabytes(router):.0f} MB")
        for text in ("1" * 1_990_000, "😀" * 160_000):
            server.post("/tokenize", {"inputs": text}).raise_for_status()
        print(f"After /tokenize of 2 MB: {peak_megabytes(router):.0f} MB")
    if behind:
        sys.exit(f"Behind the peer on: {', '.join(behind)}")


if __name__ == "__main__":
    main()
