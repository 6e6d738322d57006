"""Closed-loop load against a streaming /v1/completions route."""

import asyncio
import json
import random
import secrets
import statistics
import time
from dataclasses import dataclass

import aiohttp

RUN_TIMEOUT_S = 600
GREEDY = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}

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


WORKLOADS = {
    "single": Workload(1, 6, 0, 64, 128),
    "batch": Workload(16, 32, 0, 128, 64),
    "prefill": Workload(2, 8, 0, 1024, 8),
    "prefix": Workload(8, 48, 768, 32, 32),
}


def prompts_for(workload, seed):
    rng = random.Random(seed)
    shared = rng.choices(WORDS, k=workload.shared_tokens)
    own = (rng.choices(WORDS, k=workload.own_tokens) for _ in range(workload.num_requests))
    return [" ".join(shared + words) for words in own]


async def tokens_per_second(url, model, workload, seed, prompts=None, **options):
    """Output tokens a second. The same seed gives the same prompts; any failure raises."""
    waiting = list(prompts or prompts_for(workload, seed))

    async def client():
        while waiting:
            await complete(url, model, waiting.pop(), workload.output_tokens, **options)

    start = time.perf_counter()
    clients = asyncio.gather(*(client() for _ in range(workload.num_clients)))
    await asyncio.wait_for(clients, RUN_TIMEOUT_S)
    return workload.num_requests * workload.output_tokens / (time.perf_counter() - start)


async def complete(url, model, prompt, length, on_event=lambda: None, **options):
    """Raises unless the server says that it generated `length` tokens."""
    usage, body = {}, {"model": model, "prompt": prompt, "max_tokens": length} | GREEDY | options
    call = aiohttp.request("POST", f"{url}/v1/completions", json=body, allow_redirects=False)
    async with call as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                usage = json.loads(line.removeprefix(b"data: ")).get("usage") or usage
                on_event()
    if usage.get("completion_tokens") != length:
        raise RuntimeError(f"{url} gave {usage.get('completion_tokens')} tokens, not {length}")


def alternate(runs, rounds, rest_s=0):
    """Each run's results, taking turns. A run makes a coroutine from the round's seed."""

    def turn(run, seed):
        time.sleep(rest_s)
        return asyncio.run(run(seed))

    seeds = (secrets.token_hex() for _ in range(rounds))
    return [*zip(*([turn(run, seed) for run in runs] for seed in seeds), strict=True)]


def summary(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"
