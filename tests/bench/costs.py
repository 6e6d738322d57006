"""What sampling, a grammar and a distant shard cost, and what speculation gains or loses."""

import argparse
import asyncio
import random
import statistics
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

from tests.bench.load import WORKLOADS, alternate, summary, tokens_per_second
from tests.support.models import SMOLLM2
from tests.support.processes import Http, Shard

SINGLE, BATCH = WORKLOADS["single"], WORKLOADS["batch"]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {"type": "array", "minItems": 99, "items": PERSON | {"required": ["name", "age"]}}
SHAPED = {"ignore_eos": False, "response_format": {"type": "json", "value": PEOPLE}}
# Six tokens at random: every trigram has come before, and what followed it predicts nothing.
DICE = {"temperature": 100, "logit_bias": dict.fromkeys(range(1000, 1006), 100), "top_k": 6}
ROUND_TRIP_S = 0.02


def start_delay(address):
    """A proxy that holds all bytes for half of the round trip each way. Returns its address."""

    async def pump(reader, writer):
        while data := await reader.read(2**20):
            loop.call_later(ROUND_TRIP_S / 2, writer.write, data)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(
            pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


def copying(server, seed):
    """A passage of Python's manual, and then its first words again."""
    words, rng = topics["execmodel"].split(), random.Random(seed)
    starts = rng.sample(range(len(words) - 120), SINGLE.num_requests)
    prompts = [
        " ".join(words[at : at + 120]) + "\n\nAgain:\n" + " ".join(words[at : at + 5])
        for at in starts
    ]
    return tokens_per_second(server.url, SMOLLM2, SINGLE, seed, prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--only", default="", help="a part of a row's name")
    args = parser.parse_args()

    with ExitStack() as stack:
        # No prefix cache, since both sides of a round get the same prompts.
        plain, drafting = (
            stack.enter_context(Shard(SMOLLM2, "--prefix-caching=false", "--speculate", count))
            for count in (0, 8)
        )
        near, far, fast = (
            stack.enter_context(Http("router", "--shard", address)).ready()
            for address in (plain.address, start_delay(plain.address), drafting.address)
        )

        def run(server, workload, **options):
            return partial(tokens_per_second, server.url, SMOLLM2, workload, **options)

        few = replace(BATCH, num_requests=BATCH.num_clients)
        rows = {
            "Top-p and penalties, batch": (run(near, few), run(near, few, **SAMPLED), 0.9),
            "A JSON grammar, batch": (run(near, few), run(near, few, **SHAPED), 0.9),
            "20 ms between router and shard, batch": (run(near, BATCH), run(far, BATCH), 0.95),
            "`--speculate 8`, copying": (partial(copying, near), partial(copying, fast), 2),
            "`--speculate 8`, drafts miss, single": (
                run(near, SINGLE, **DICE),
                run(fast, SINGLE, **DICE),
                0.97,
            ),
            "`--speculate 8`, drafts miss, batch": (
                run(near, few, **DICE),
                run(fast, few, **DICE),
                0.97,
            ),
        }
        print("| Output tokens a second | Without | With | Ratio |\n|---|---|---|---|")
        misses = []
        for name, (*runs, target) in rows.items():
            if args.only in name:
                without, with_ = alternate(runs, args.rounds)
                ratio = statistics.median(b / a for a, b in zip(without, with_, strict=True))
                print(
                    f"| {name} | {summary(without)} | {summary(with_)} | {ratio:.2f}x |", flush=True
                )
                misses += [f"{name}: under {target}x."] * (ratio < target)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
