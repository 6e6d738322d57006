"""How long a well-behaved client waits for its replies, beside ill-behaved callers and alone."""

import asyncio
import json
import multiprocessing
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from urllib.parse import urlsplit

import psutil
import requests

from tests.bench.rogues import misbehave
from tests.support.processes import peak_megabytes
from tests.support.tokenizers import TEXT

NUM_ROUNDS = 2
MAX_RATIO = 2
PATIENCE_S = 40
SETTLE_S = 2  # for the router to notice that the ill-behaved have left

_SHORT = {"inputs": TEXT, "parameters": {"max_new_tokens": 16, "ignore_eos": True}}
_CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 16, "ignore_eos": True}
_SCHEMA = {"type": "json", "value": {"const": "a cached schema"}}
CALLS = [
    *[("/generate_stream", _SHORT), ("/v1/chat/completions", _CHAT)] * 2,
    ("/generate", _SHORT | {"padding": "x" * 100_000}),  # as large as a long prompt
    ("/generate", {"inputs": TEXT, "parameters": {"max_new_tokens": 16, "grammar": _SCHEMA}}),
]


def delays_s(url, duration_s, failures):
    """From sending each request to the end of its reply, one request after another."""
    calls = [(url + path, json.dumps(body).encode()) for path, body in CALLS]
    found, deadline = [], time.monotonic() + duration_s
    with requests.Session() as session:
        while (began := time.monotonic()) < deadline or len(found) < len(calls):
            try:
                reply = session.post(*calls[len(found) % len(calls)], timeout=PATIENCE_S)
                if not reply.ok or b'"error"' in reply.content:
                    failures.append(reply.text[-200:])
            except requests.RequestException as error:
                failures.append(repr(error))
            found.append(time.monotonic() - began)
    return found


def _misbehave(*arguments):
    return asyncio.run(misbehave(*arguments))


def compare(router, names, duration_s):
    """Prints both tables, and returns what missed its target.

    Each round gives a third of its time to the client alone. The ill-behaved callers have a process
    of their own, so that they can delay the client only by way of the server and the cores.
    """
    url, round_s = urlsplit(router.url), duration_s / NUM_ROUNDS
    address = url.hostname, url.port
    alone, beside, failures, outcomes = [], [], [], defaultdict(Counter)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_misbehave, address, ["silent"], 0).result()  # so that it is ready to start
        delays_s(router.url, 1, failures)
        for _ in range(NUM_ROUNDS):
            alone += delays_s(router.url, round_s / 3, failures)
            others = pool.submit(_misbehave, address, names, round_s * 2 / 3)
            beside += delays_s(router.url, round_s * 2 / 3, failures)
            for name, counts in others.result().items():
                outcomes[name] += counts
            time.sleep(SETTLE_S)

    print("| Ill-behaved caller | What it got |\n|---|---|")
    for name, counts in outcomes.items():
        print(f"| {name} | {', '.join(f'{k}: {n:,}' for k, n in sorted(counts.items()))} |")
    print("\n| A well-behaved client | Requests | Median | 99th percentile | Longest |")
    print("|---|---|---|---|---|")
    tails = []
    for name, found in (("Alone", alone), ("Beside them", beside)):
        cuts = statistics.quantiles(found, n=100, method="inclusive")
        cells = " | ".join(f"{1000 * each:,.1f} ms" for each in (cuts[49], cuts[98], max(found)))
        print(f"| {name} | {len(found):,} | {cells} |")
        tails.append(cuts[98])
    ratio, peak = tails[1] / tails[0], peak_megabytes(psutil.Process(router.popen.pid))
    print(f"\nThe 99th percentile is {ratio:.2f}x. The router's peak memory is {peak:.0f} MB.")
    misses = [f"The 99th percentile is over {MAX_RATIO}x."] * (ratio > MAX_RATIO)
    misses += [f"A well-behaved request failed {n}x: {why}" for why, n in Counter(failures).items()]
    return misses + ["The router logged a traceback."] * ("Traceback" in router.log)
