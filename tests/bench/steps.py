"""Where a CPU step's time goes, and how well its tasks would fill a larger host's threads."""

import argparse
import ctypes
import heapq
import statistics
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch

from shardline_shard.base.plan import Span
from shardline_shard.ops.cpu import select
from shardline_shard.ops.cpu.library import CallStruct, Kernel
from shardline_shard.ops.cpu.ops import CpuOps
from tests.bench.folders import model_id
from tests.support.engines import load
from tests.support.models import SMOLLM2

# Sequences, the tokens that each computes, and those before them.
STEPS = {
    "1 token": (1, 1, 128),
    "1 token after 8,000": (1, 1, 8000),
    "4 tokens": (4, 1, 160),
    "16 tokens": (16, 1, 160),
    "256 of a prompt, after 384": (1, 256, 384),
}
PARTS = {
    "Products": (Kernel.LINEAR, Kernel.GROUPED_LINEAR, Kernel.LINEAR_BY_HEAD),
    "Attention": (Kernel.ATTENTION,),
    "Recurrence": (Kernel.CONVOLVE, Kernel.DELTA_RULE),
}
MOST_TIMES, REPEATS = 2**22, 5


class Bare:
    """A model's decoder, without its engine."""

    def __init__(self, model, **settings):
        executor = load(model, **settings).engine._executor
        self.decoder, self.weights = executor.decoder, executor.holdings.weights

    @torch.inference_mode()
    def logits(self, sequences, rows):
        """Each sequence is its ids and their first position."""
        spans, size = [], self.decoder.ops.block_size
        for i, (ids, start) in enumerate(sequences):
            blocks = (end := start + len(ids)) // size + 1
            table = [*range(i * blocks, (i + 1) * blocks)]
            spans.append(Span(ids, start, [table], end, end, slots=(i % 16,) * 2))
        return self.decoder.logits(self.decoder.forward(spans, [*rows])[0], None)

    def step(self, count, tokens, before):
        ids = np.random.default_rng(0).integers(3, 40_000, (count, tokens)).tolist()
        self.logits([(own, before) for own in ids], range(tokens - 1, count * tokens, tokens))

    def touch_kv(self):
        """Pages that were never written are all one page, which would stay in the cache."""
        self.logits([([3], 0)] * 512, [0])


def seconds_by_part(bare, step):
    """The calls are made one by one, so each also pays for starting its threads."""
    caller, spent = bare.decoder.ops._caller, Counter()
    run = caller._run

    def timed(calls, count, *rest):
        for call in (CallStruct * count).from_address(ctypes.cast(calls, ctypes.c_void_p).value):
            began = time.perf_counter()
            run(ctypes.byref(call), 1, *rest)
            part = next(
                (name for name, own in PARTS.items() if call.kernel in own), "Other kernels"
            )
            spent[part] += time.perf_counter() - began

    with patch.object(caller, "_run", timed):
        bare.step(*step)
    return spent


def busy_share(bare, step, threads):
    """One thread times each task. In each phase, tasks then go in turn to the first thread free."""
    cursor, runs = ctypes.c_void_p.in_dll(bare.decoder.ops._library, "task_times"), []
    for _ in range(REPEATS):
        times = np.ones(MOST_TIMES, np.int64)  # written, so that no task meets a page fault
        cursor.value = times.ctypes.data
        bare.step(*step)
        runs.append(times[: (cursor.value - times.ctypes.data) // 8])
        cursor.value = None
    lengths, ends = np.median(np.diff(runs), 0), np.flatnonzero(runs[0] < 0)
    work = span = 0
    for first, end in zip([0, *ends + 1], ends, strict=False):
        free_at = [0] * threads
        for length in lengths[first : end - 1]:
            heapq.heapreplace(free_at, free_at[0] + length)
        work, span = work + sum(free_at), span + max(free_at)
    return work / span / threads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", type=model_id, default=SMOLLM2)
    parser.add_argument("--threads", type=int, help="cut the work for so many, and time its tasks")
    args = parser.parse_args()

    def cut_finely(library, name, dtype, _, **options):
        return CpuOps(library, name, dtype, args.threads, **options)

    with patch.object(select, "CpuOps", cut_finely if args.threads else CpuOps):
        bare = Bare(args.model_id)
    bare.touch_kv()
    for name, step in STEPS.items():
        if args.threads:
            print(f"{name}: {busy_share(bare, step, args.threads):.0%} busy", flush=True)
            continue
        wholes, parts = [], []
        for _ in range(REPEATS):
            began = time.perf_counter()
            bare.step(*step)
            wholes.append(time.perf_counter() - began)
            parts.append(seconds_by_part(bare, step))
        cells = (
            f"{k} {statistics.median(p[k] for p in parts) * 1e3:.1f}" for k in sorted(parts[0])
        )
        print(f"{name}: {statistics.median(wholes) * 1e3:.1f} ms;", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
