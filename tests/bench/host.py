"""The host's time for a decode step of 256 requests, on devices that answer at once.

The engine and the executors are the real ones, at Llama-3-8B's heads. Their tensors are in the
host's memory, and whatever a GPU's graph, a kernel or a static graph would compute is left out.
"""

import gc
import random
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from shardline_shard.base.group import Group
from shardline_shard.base.kinds import KINDS
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Span
from shardline_shard.base.request import Request, Sampling
from shardline_shard.base.tensor_parallel import WHOLE
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.eager import DecoderExecutor
from shardline_shard.executors.static.buckets import buckets_for, sampler_buckets
from shardline_shard.executors.static.executor import StaticExecutor
from shardline_shard.executors.static.graph import Graph
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.weights import Loader
from shardline_shard.ops.gpu.graphs import Graphs
from shardline_shard.ops.gpu.launches import Kernels
from shardline_shard.ops.gpu.ops import GpuOps
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.ops.gpu.steps import Tables
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.store import Store
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.detokenizer import Vocabulary
from tests.support.models import SMOLLM2
from tests.support.shapes import Unwritten, spec_of

REQUESTS, STEPS, TARGET_MS, VOCABULARY_SIZE = 256, 320, 1, 49_152
NARROW = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 128, "num_hidden_layers": 1}
SPEC = spec_of("Llama-3-8B", vocab_size=VOCABULARY_SIZE, **NARROW)
NO_ADAPTERS = SimpleNamespace(bring=lambda spans, group: None)
DRAWN = Sampling(temperature=0.8, top_p=0.9)
LOADS = {
    "Greedy": {},
    "Top-p and a stop string": {"sampling": DRAWN, "stop": ("\nUser:",)},
    "With two penalties too": {
        "sampling": replace(DRAWN, repetition_penalty=1.1, presence_penalty=0.5),
        "stop": ("\nUser:",),
    },
}
TARGETED = [*LOADS][:2]


def made_up_choices():
    choices = torch.zeros(STEPS, REQUESTS, 3)
    choices[..., 0] = torch.randint(300, 3000, choices.shape[:2])
    return cycle(choices.unbind())


def on_a_gpu(limits):
    device, dtype, choices = torch.device("cpu"), torch.bfloat16, made_up_choices()
    ops = GpuOps(device, dtype, Kernels(dtype, Gpu(device, "", 132, True, True)))
    weights = Loader(SPEC, ops, Unwritten(SPEC), [WHOLE]).load_all()
    decoder = Decoder(SPEC, ops, weights, None, Group(), limits.num_blocks + 1, 1)
    ops.tables = Tables((1, REQUESTS + 1, limits.max_total_tokens // 16), device)
    ops.graphs = Graphs([REQUESTS], Span([0], 0, [[limits.num_blocks]], 1, 1, key=-1))
    ops.linear = lambda x, matrix: x.new_empty(1, len(matrix.weight)).expand(len(x), -1)
    chooser = Chooser(VOCABULARY_SIZE, range(VOCABULARY_SIZE))
    chooser.kernel = lambda logits, *_: (next(choices)[: len(logits)], logits)
    return DecoderExecutor(decoder, NO_ADAPTERS, chooser, REQUESTS)


def on_a_static_device(limits):
    store, choices = Store(lambda values, axis: values), made_up_choices()
    ops, chooser = StaticOps(store, torch.bfloat16, 1, False, 0), Chooser(VOCABULARY_SIZE, [0])
    with torch.device("meta"):
        weights = Loader(SPEC, ops, Unwritten(SPEC), [WHOLE]).load_all()
        graph = Graph(SPEC, store, ops, weights, [WHOLE], Group(), limits, torch.ones(1))
    compiled = {
        bucket: lambda _, count=2 - (bucket.stage == "penalise"): [next(choices)] * count
        for bucket in buckets_for(limits) + sampler_buckets(limits)
    }
    return StaticExecutor(graph, NO_ADAPTERS, compiled, Group(), chooser, lambda values: values)


def engine_at_work(kind, make, vocabulary, options):
    """Returns what runs one step, once every request is decoding, and says how long that took."""
    can, rng = KINDS[kind], random.Random(0)
    num_blocks = REQUESTS * 2048 // can.block_size
    limits = Limits(8191, 8192, 8192, REQUESTS, num_blocks, can.block_size)
    executor, launch_s = make(limits), 0

    def run(plan):
        nonlocal launch_s
        began = time.perf_counter()
        results = executor.run(plan)
        launch_s = time.perf_counter() - began
        return results

    engine = Engine(SimpleNamespace(run=run), can, limits, vocabulary)
    for _ in range(REQUESTS):
        prompt = tuple(rng.choices(range(300, 3000), k=rng.randrange(100, 1000)))
        engine.submit(Request(prompt, 2 * STEPS, **options))

    def step():
        began = time.perf_counter()
        outputs = engine.step()
        seconds = time.perf_counter() - began
        for sequence, output in outputs:
            assert output.end is None, output.end
            engine.confirm(sequence)
        return launch_s, seconds, len(outputs)

    while step()[2] < REQUESTS:
        pass
    return step


def main():
    torch.set_num_threads(1)
    vocabulary = Vocabulary(Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")), [0])
    no_graphs = {
        "graph_pool_handle": list,
        "Stream": list,
        "CUDAGraph": partial(SimpleNamespace, replay=list),
        "graph": lambda *_, **__: nullcontext(),
    }
    paths, missed = {"cuda": on_a_gpu, "tpu": on_a_static_device}, []
    print(
        "| Requests | GPU: launching | In all | Static: launching | In all |\n" + "|---" * 5 + "|"
    )
    with (
        patch.multiple(torch.cuda, **no_graphs),
        patch.object(triton.JITFunction, "run", lambda *_, **__: None),
        patch("shardline_shard.sampling.sampler.penalise", lambda scores, *_: scores),
        patch.object(torch.Tensor, "float", lambda self: self),
    ):
        for name, options in LOADS.items():
            cells = []
            for kind, make in paths.items():
                step = engine_at_work(kind, make, vocabulary, options)
                gc.collect()
                gc.freeze()  # as a shard does
                *times_s, counts = zip(*(step() for _ in range(STEPS)), strict=True)
                assert set(counts) == {REQUESTS}
                cells += [1000 * statistics.median(each) for each in times_s]
            print(f"| {name} | {' | '.join(f'{ms:.2f} ms' for ms in cells)} |", flush=True)
            missed += [name] * (name in TARGETED and max(cells) >= TARGET_MS)
    if missed:
        sys.exit(f"A step takes over {TARGET_MS} ms: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
