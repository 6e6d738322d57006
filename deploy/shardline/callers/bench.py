"""`shardline bench`: closed-loop load on a streaming /v1/completions route."""

import asyncio
import json
import math
import random
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from shardline.callers.servers import Json, RequestFailed, Server

GREEDY = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
PERCENTILES = (50, 90, 99)

# After a space each is one token in common vocabularies, so a prompt's words count its tokens.
WORDS = (
    "apple bank bed bell boat box brother camera chair child church cloud coast corn cup desk dog "
    "dream earth engine farm floor flower friend fruit glass gold grass hall hill hotel ice iron "
    "key king lake land leaf map meat metal milk moon nation oil park plane queen radio rice ring "
    "rock salt sand sea ship shop sky song star street sugar sun tea town train tree wall wind wood"
).split()


@dataclass(frozen=True)
class Workload:
    num_clients: int
    num_requests: int
    shared_tokens: int
    own_tokens: int
    output_tokens: int


def prompts_for(workload: Workload, seed: str) -> list[str]:
    rng = random.Random(seed)
    shared = rng.choices(WORDS, k=workload.shared_tokens)
    own = (rng.choices(WORDS, k=workload.own_tokens) for _ in range(workload.num_requests))
    return [" ".join(shared + words) for words in own]


async def complete(
    server: Server, body: Json, length: int, on_event: Callable[[], None] = lambda: None
) -> list[float]:
    """When it was sent, and when each part came. Raises unless `length` tokens were generated."""
    usage, times = Json(), [time.perf_counter()]
    async for event in server.events("/v1/completions", {"max_tokens": length} | GREEDY | body):
        usage = event.get("usage") or usage
        times += [time.perf_counter()] * bool(event.get("choices"))
        on_event()
    if (count := usage.get("completion_tokens")) != length:
        raise RequestFailed(f"The server gave {count} tokens, not {length}.")
    return times


async def play(server: Server, workload: Workload, prompts: Sequence[str], body: Json) -> Json:
    waiting, all_times = iter(prompts), []

    async def client() -> None:
        for prompt in waiting:
            all_times.append(
                await complete(server, {"prompt": prompt} | body, workload.output_tokens)
            )

    began = time.perf_counter()
    clients = [asyncio.create_task(client()) for _ in prompts[: workload.num_clients]]
    try:
        await asyncio.gather(*clients)
    finally:
        for each in clients:
            each.cancel()
    rate = len(prompts) / (time.perf_counter() - began)
    return {
        "requests_per_s": rate,
        "output_tokens_per_s": rate * workload.output_tokens,
        "first_token_ms": percentiles([t[1] - t[0] for t in all_times]),
        "between_tokens_ms": percentiles([b - a for t in all_times for a, b in pairwise(t[1:])]),
        "request_ms": percentiles([t[-1] - t[0] for t in all_times]),
    }


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """In milliseconds, by nearest rank."""
    ranked = sorted(seconds)
    return {
        f"p{p}": 1000 * ranked[math.ceil(len(ranked) * p / 100) - 1] for p in PERCENTILES if ranked
    }


async def run_bench(given: Mapping[str, Any]) -> None:
    names = "clients", "requests", "shared_tokens", "prompt_tokens", "output_tokens"
    workload = Workload(*(given[name] for name in names))
    async with Server.at(given["url"]) as server:
        body = {"model": given["model"] or await server.first_model()}
        for own in replace(workload, num_requests=1), workload:  # the first only warms it
            result = await play(server, own, prompts_for(own, secrets.token_hex()), body)
    if given["json"]:
        print(json.dumps(result))
        return
    tokens, requests = result["output_tokens_per_s"], result["requests_per_s"]
    print(f"{tokens:.1f} output tokens and {requests:.2f} requests a second\n")
    print("Milliseconds".ljust(16), *(f"p{p}".rjust(9) for p in PERCENTILES))
    for name in (name for name in result if name.endswith("_ms")):
        label = name.removesuffix("_ms").replace("_", " ")
        print(label.ljust(16), *(f"{value:9.1f}" for value in result[name].values()))
