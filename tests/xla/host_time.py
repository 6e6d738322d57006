"""The host's time for one decode step, beside what tracing that step would take."""

import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from shardline_shard.base.request import Request
from shardline_shard.executors.static import load as loading
from shardline_shard.executors.static.buckets import buckets_for
from shardline_shard.executors.static.graph import Graph
from tests.support.engines import generate, load, random_prompts
from tests.support.models import save_tiny

BATCH = 256


def timing(function, seconds):
    """By the thread's own clock, which leaves out the device's threads and any wait for them."""

    def timed(*args):
        began = time.thread_time()
        result = function(*args)
        seconds.append(time.thread_time() - began)
        return result

    return timed


def largest(limits):
    """Of each kind, since the others would take minutes to compile."""
    return sorted({bucket.tokens: bucket for bucket in buckets_for(limits)}.values())


def measure(folder, num_layers):
    traces, steps, shape = [], [], {"max_batch_size": BATCH, "max_total_tokens": 256}
    save_tiny(folder, num_hidden_layers=num_layers)
    with (
        patch.object(Graph, "run", timing(Graph.run, traces)),
        patch.object(loading, "buckets_for", largest),
    ):
        engine = load(folder, device="xla", cache_dir=folder, **shape).engine
    engine.step = timing(engine.step, steps)
    generate(engine, [Request(p, 80, ignore_eos=True) for p in random_prompts([8] * BATCH)])
    medians = map(statistics.median, (steps[34:78], traces))
    print(f"| {num_layers} |", " | ".join(f"{s * 1000:.1f} ms" for s in medians), "|", flush=True)


if __name__ == "__main__":
    print("| Layers | A step | Tracing one step |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (2, 32):
            measure(Path(scratch) / str(count), count)
