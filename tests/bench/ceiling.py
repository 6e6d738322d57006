"""The most tokens that one router core can stream, from fake shards that answer at once."""

import argparse
import asyncio
import json
import os
import re
import resource
import statistics
import sys
import time
from urllib.parse import urlsplit

import psutil
import uvloop

from tests.bench.cores import move_to, shardline_on, take_cores
from tests.bench.load import RUN_TIMEOUT_S
from tests.support.processes import Http, Process
from tests.support.traffic import wait_for_shards

NUM_SHARDS = 24
TARGET_TOKENS_PER_CORE_S = 20_000
# Each route's body for a prompt and a length, and where an event has its text.
ROUTES = {
    "/generate_stream": (
        lambda text, length: {"inputs": text, "parameters": {"max_new_tokens": length}},
        lambda event: event["token"]["text"],
    ),
    "/v1/chat/completions": (
        lambda text, length: {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": length,
            "stream": True,
        },
        lambda event: event["choices"][0]["delta"]["content"],
    ),
}


async def raw_reply(url, path, body):
    """Parsing waits until the clock has stopped, so that the clients cost little."""
    data = json.dumps(body)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
    reply = await reader.read()
    writer.close()
    return reply


async def run(router, path, num_streams, length):
    """Tokens for each second of the router's CPU time, and for each second on the clock."""
    make_body, text_of = ROUTES[path]
    url, process = urlsplit(router.url), psutil.Process(router.popen.pid)

    def clocks():
        return sum(process.cpu_times()[:2]), time.perf_counter()

    before = clocks()
    calls = (raw_reply(url, path, make_body(f"{n} hello", length)) for n in range(num_streams))
    replies = await asyncio.wait_for(asyncio.gather(*calls), RUN_TIMEOUT_S)
    after = clocks()
    expected = [f" {position}" for position in range(length)]
    for reply in replies:
        texts = [text_of(json.loads(event)) for event in re.findall(rb"data: (\{.*)\n\n", reply)]
        assert texts == expected, reply[-500:]
    return [num_streams * length / (end - start) for start, end in zip(before, after, strict=True)]


def measure(core, num_streams, length, rounds):
    """For each route, the medians of what `run` returns."""
    fakes = (sys.executable, "-m", "tests.bench.fake_shards")
    with Process(NUM_SHARDS, num_streams, command=fakes) as shards:
        addresses = shards.wait_for_log(r"Listening on (.*)\.\n")[1].split()
        flags = [f"--shard={address}" for address in addresses]
        flags += ["--max-concurrent-requests", num_streams]
        with Http("router", *flags, command=shardline_on([core])) as router:
            wait_for_shards(router, NUM_SHARDS)
            medians = {}
            for path in ROUTES:
                uvloop.run(run(router, path, num_streams, 8))
                rates = [uvloop.run(run(router, path, num_streams, length)) for _ in range(rounds)]
                medians[path] = [statistics.median(each) for each in zip(*rates, strict=True)]
            assert "Lost the shard" not in router.log
            return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--streams", type=int, nargs=2, default=[100, 1000], metavar=("FEW", "MANY")
    )
    parser.add_argument("--length", type=int, default=256, help="tokens in each stream")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    routers_core, other_core = take_cores(2)
    move_to([other_core], os.getpid())  # the fake shards inherit this
    few, many = (measure(routers_core, n, args.length, args.rounds) for n in args.streams)

    print("| Route | Streams | Tokens a core-second | µs a token | Tokens a second |")
    print("|---|---|---|---|---|")
    misses = []
    for path in ROUTES:
        for count, (per_core, per_s) in zip(args.streams, (few[path], many[path]), strict=True):
            print(
                f"| `{path}` | {count:,} | {per_core:,.0f} | {1e6 / per_core:.1f} | {per_s:,.0f} |"
            )
        if many[path][0] < TARGET_TOKENS_PER_CORE_S:
            misses.append(f"{path} is under {TARGET_TOKENS_PER_CORE_S:,} tokens a core-second.")
        if many[path][0] < few[path][0]:
            misses.append(f"A token of {path} costs more with more streams.")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
