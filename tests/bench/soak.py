"""Mixed requests, disconnects, bad bodies and shard kills: nothing may go wrong or be left over.

Then ill-behaved callers, which may at most double a well-behaved client's 99th-percentile delay.
"""

import argparse
import asyncio
import io
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import psutil

from tests.bench.fairness import compare
from tests.bench.mixture import bad_calls, comparable, good_call
from tests.bench.rogues import rogues
from tests.support.far_shard import ONE_THREAD
from tests.support.models import save_tiny
from tests.support.processes import Http, Shard, wait_until
from tests.support.traffic import wait_for_shards

NUM_CLIENTS = 16
NUM_GOOD_CALLS = 400
HUNG_S = 60
MAX_GROWTH_MB = 5
FAULTS = ("Wrong", "Lost", "Hung")


class Clients:
    def __init__(self, url, seed):
        self.counts = Counter(dict.fromkeys(FAULTS, 0))
        self._url, self._rng = url, random.Random(seed)
        self._good = [good_call(self._rng) for _ in range(NUM_GOOD_CALLS)]
        self._bad = bad_calls()
        self._expected = {}

    async def learn_answers(self):
        """One at a time, with nothing else going on."""
        async with aiohttp.ClientSession(self._url) as session:
            for call in self._good + self._bad:
                status, events = self._expected[call] = await self._send(session, call)
                assert status == call.status, (call.path, status, events)
                assert status != 200 or not any("error" in event for event in events), events

    async def run(self, count, midway):
        """Calls `midway` once, when the clients are busy. Returns when every request has ended."""

        async def client(session):
            for number in numbers:
                if number == count // 2:
                    midway()
                self.counts[await self._outcome(session)] += 1

        numbers = iter(range(count))
        async with aiohttp.ClientSession(self._url) as session:
            await asyncio.gather(*(client(session) for _ in range(NUM_CLIENTS)))

    async def _outcome(self, session):
        kind = self._rng.choices(["good", "bad", "leaving"], [8, 1, 1])[0]
        call = self._rng.choice(self._bad if kind == "bad" else self._good)
        patience_s = self._rng.uniform(0, 0.03) if kind == "leaving" else HUNG_S
        try:
            status, events = await asyncio.wait_for(self._send(session, call), patience_s)
        except asyncio.TimeoutError:
            return "Clients that hung up" if kind == "leaving" else "Hung"
        except (aiohttp.ClientError, ValueError) as error:
            print(f"{call.path}: {error!r}", file=sys.stderr)
            return "Lost"
        if (status, events) == self._expected[call]:
            return "Bad bodies refused" if kind == "bad" else "Right replies"
        print(f"{call.path} {call.data[:500]}: {status} {events[-1:]}", file=sys.stderr)
        return "Lost" if not events or "error" in events[-1] else "Wrong"

    async def _send(self, session, call):
        async with session.post(call.path, data=io.BytesIO(call.data)) as reply:
            return reply.status, comparable(await reply.read())


def left_over(router, shards):
    """The gauges and the shards' counts that are not at zero."""
    held = ("tgi_queue_size", "tgi_batch_current_size", "shardline_kv_used_tokens")
    values = {name: value for name, value in router.gauges().items() if name in held}
    for shard in shards:
        status = shard.describe().status
        values[f"{shard.address} requests"] = status.num_requests
        values[f"{shard.address} KV"] = status.kv_tokens_used
    return {name: value for name, value in values.items() if value}


def soak(folder, stack, num_requests, num_kills, seed):
    """Returns the counts, the memory after each kill, and what is left over."""

    def start(name):
        flags = ("--max-batch-total-tokens", 4096)  # small, so that it is full from early on
        shard = Shard(model, *flags, listen=f"unix://{folder}/{name}", env=ONE_THREAD)
        return stack.enter_context(shard)

    def kill():
        clients.counts["Requests on a shard as it was killed"] += (
            doomed.describe().status.num_requests
        )
        doomed.popen.kill()

    model = save_tiny(folder / "model")
    survivor, doomed = start("survivor"), start("doomed")
    addresses = ("--shard", survivor.address, "--shard", doomed.address)
    router = stack.enter_context(Http("router", *addresses))
    wait_for_shards(router, 2)
    clients, megabytes = Clients(router.url, seed), {"Router": [], "Surviving shard": []}
    asyncio.run(clients.learn_answers())
    # Each run has one kill, and ends before the next begins, so no request meets two.
    for index in range(num_kills):
        asyncio.run(clients.run(len(range(index, num_requests, num_kills)), kill))
        doomed.wait_for_exit()
        doomed = start("doomed")
        wait_for_shards(router, index + 3)
        for own, process in zip(megabytes.values(), (router, survivor), strict=True):
            own.append(psutil.Process(process.popen.pid).memory_info().rss / 1e6)
    with suppress(AssertionError):
        wait_until(lambda: not left_over(router, (survivor, doomed)), 10)
    clients.counts["Tracebacks"] = (router.log + survivor.log).count("Traceback")
    return clients.counts, megabytes, left_over(router, (survivor, doomed))


def report_mixture(folder, args):
    with ExitStack() as stack:
        counts, megabytes, left = soak(folder, stack, args.requests, args.kills, args.seed)

    print(f"| {args.requests:,} requests, {args.kills} kills | Result |\n|---|---|")
    for name, count in sorted(counts.items(), key=lambda item: -item[1]):
        print(f"| {name} | {count:,} |")
    misses = [f"{name}: {counts[name]}" for name in (*FAULTS, "Tracebacks") if counts[name]]
    for name, sizes in megabytes.items():
        early, late = sizes[max(0, args.kills // 5 - 1)], sizes[-1]
        print(f"| {name}'s memory, early and at the end | {early:.1f} MB, {late:.1f} MB |")
        misses += [f"{name} grew by over {MAX_GROWTH_MB} MB."] * (late - early > MAX_GROWTH_MB)
    print(f"| Gauges and shard counts not at zero | {len(left)} |\n", flush=True)
    return misses + [f"{name} is {value}" for name, value in left.items()]


def report_fairness(folder, args):
    with (
        Shard(save_tiny(folder / "model"), env=ONE_THREAD) as shard,
        Http("router", "--shard", shard.address) as router,
    ):
        return compare(router.ready(), args.callers, args.seconds)


def main():
    parts, names = {"mixture": report_mixture, "fairness": report_fairness}, list(rogues())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kills", type=int, choices=range(2, 51), default=10, metavar="2..50")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--callers", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=150, help="of the fairness part")
    args = parser.parse_args()

    misses = []
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            misses += parts[name](Path(folder), args)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
