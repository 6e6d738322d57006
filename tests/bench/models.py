"""Measure loading, --quantize and the self-check. See docs/models.md."""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from shardline_shard.base.errors import Refusal
from shardline_shard.base.kinds import KINDS
from shardline_shard.checkpoint.packings import BY_FLAG
from shardline_shard.executors.static import xla
from shardline_shard.executors.static.graph import StackedGroup
from shardline_shard.ops.cpu import select
from shardline_shard.ops.plain import PlainOps
from shardline_shard.ops.rounding import rounded
from shardline_shard.ops.static import ops as static_ops
from shardline_shard.startup.selfcheck import verdict
from tests.support import faults
from tests.support.engines import load, perplexity
from tests.support.models import GPT2, GRANITE_MOE, SMOLLM2, save_tiny
from tests.support.processes import Process, Shard, peak_megabytes
from tests.support.static import Uncompiled

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
PRECISIONS = {name: {"dtype": name} for name in ("float32", "float16", "bfloat16")}
PRECISIONS["int8"] = {"dtype": "bfloat16", "quantize": "int8"}
PRECISIONS["int4"] = {"dtype": "bfloat16", "quantize": "int4"}
CODE_FAULTS = [faults.swapped_nibbles, faults.shifted_groups]
FAULTS = [
    faults.crossed_kv_slots,
    faults.transposed_weight,
    faults.corrupt_scales,
    faults.adjacent_blocks,
    faults.lost_end_of_chunk,
    faults.wrong_cached_block,
]
SEEDS = 3


def memory(scratch):
    """A shard's memory on a 2.5 GB checkpoint, beyond that of one with a tiny model."""

    def measure(folder, *flags, self_check):
        with Shard(folder, *flags, self_check=self_check) as shard:
            process = psutil.Process(shard.ready().popen.pid)
            return process.memory_info().rss / 1e6, peak_megabytes(process)

    big = save_tiny(scratch / "big", dtype=torch.bfloat16, spread=0.02, **LLAMA_1B)
    tensors = load_file(big / "model.safetensors")
    sizes = [tensor.nbytes / 1e6 for tensor in tensors.values()]
    print(f"{sum(sizes):.0f} MB of weights; the largest tensor has {max(sizes):.0f} MB")
    tiny = save_tiny(scratch / "tiny")
    idle = {check: measure(tiny, self_check=check)[0] for check in (False, True)}
    print(
        f"A shard with a tiny model: {idle[False]:.0f} MB; {idle[True]:.0f} MB after a self-check"
    )

    def report(label, *flags, self_check=False):
        held, peak = (mb - idle[self_check] for mb in measure(big, *flags, self_check=self_check))
        print(f"{label}: holds {held:.0f} MB; the peak is {peak - held:.0f} MB more", flush=True)

    report("safetensors")
    report("safetensors, int8", "--quantize", "int8")
    report("safetensors, int4", "--quantize", "int4")
    report("safetensors, with the self-check", self_check=True)
    torch.save(tensors, big / "pytorch_model.bin")
    (big / "model.safetensors").unlink()
    report(".bin")
    report(".bin, with the self-check", self_check=True)


def times(scratch):
    """Medians of three."""

    def check(folder):
        start = time.perf_counter()
        with Process("check", folder) as process:
            assert process.wait_for_exit() == 0, process.log
        return time.perf_counter() - start

    def ready(*flags, self_check):
        start = time.perf_counter()
        with Shard(smol, *flags, self_check=self_check) as shard:
            shard.wait_for_log("Ready")
            return time.perf_counter() - start

    smol = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    old = save_tiny(scratch / "bin")
    torch.save(load_file(old / "model.safetensors"), old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    kept = ("--cache-dir", scratch / "cache")
    ready(*kept, self_check=True)
    bloom = save_tiny(scratch / "bloom", "bloom")
    measures = {
        "check, SmolLM2": lambda: check(smol),
        "check, .bin": lambda: check(old),
        "check, no family record": lambda: check(bloom),
        "ready, self-check skipped": lambda: ready(self_check=False),
        "ready, self-check cold": lambda: ready(self_check=True),
        "ready, self-check cached": lambda: ready(*kept, self_check=True),
    }
    rounds = [[measure() for measure in measures.values()] for _ in range(3)]
    for label, seconds in zip(measures, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {statistics.median(seconds):.1f} s")


def rounding(scratch):
    for model in (SMOLLM2, GRANITE_MOE):
        before = perplexity(load(model).engine, 4096)
        print(f"Perplexity of {model}: {before:.3f}")
        for flag in ("int8", *BY_FLAG):
            after = perplexity(load(model, quantize=flag).engine, 4096)
            print(f"  {flag}: {after:.3f}, {after / before - 1:+.1%}", flush=True)


def accelerators(scratch):
    """What only accelerators round, on this CPU."""

    def in_a_ring(group, x, is_exact=False):
        first, *others = x if is_exact else x.to(group._dtype)
        return sum(others, first).float()

    def as_static(ops, parts, shape, bias, **options):
        if options["in_layer"] and not options["delicate"]:
            parts = (rounded(each, static_ops.INT8) for each in parts)
            options["packing"] = static_ops.INT8
        return matrix(ops, parts, shape, bias, **options)

    def in_plain_torch(label, kv_cache_dtype=None, is_int8=False):
        """Which rounds alike, and is many times quicker here."""
        kv_dtype = kv_cache_dtype and getattr(torch, kv_cache_dtype.replace("fp", "float"))
        with (
            patch.dict(KINDS, cpu=replace(KINDS["cpu"], has_float8=True)),
            patch.object(select, "PlainOps", partial(PlainOps, kv_dtype=kv_dtype)),
            patch.object(PlainOps, "matrix", as_static if is_int8 else matrix),
        ):
            own = {"quantize": "int8" if is_int8 else None, "kv_cache_dtype": kv_cache_dtype}
            model = load(SMOLLM2, disable_custom_kernels=True, **checked, **own)
        found = model.decisions[-1].value
        print(f"{label}: perplexity {perplexity(model.engine, 4096):.3f}; {found}", flush=True)

    matrix = PlainOps.matrix
    checked = {"skip_self_check": False, "cache_dir": scratch}
    in_plain_torch("bfloat16")
    in_plain_torch("int8 with a scale for each output", is_int8=True)
    for name in ("fp8_e4m3fn", "fp8_e5m2"):
        in_plain_torch(f"KV in {name}", name)
    with (
        patch.object(xla, "XlaRuntime", Uncompiled),
        patch.multiple(Uncompiled, memory_bytes=2**31, least_pool_bytes=0),
        patch.object(StackedGroup, "all_reduce", in_a_ring),
    ):
        for count in (1, 8):
            small = {"max_batch_size": 4, "max_total_tokens": 256, "num_shard": count}
            found = load(SMOLLM2, device="xla", **checked, **small).decisions[-1].value
            print(f"Static graphs on {count}: {found}", flush=True)


def margins(scratch):
    """Each divergence as a share of its limit: the largest when healthy, the least with a fault."""

    def share(model, fault=nullcontext, **settings):
        # Rope's own comparison is left out, to see what the probes show without it.
        with fault(), patch.object(verdict, "_rope_faults", lambda *_: ()):
            try:
                loaded = load(model, skip_self_check=False, cache_dir=str(scratch), **settings)
                message = loaded.decisions[-1].value
            except Refusal as refusal:
                message = str(refusal)
        found = re.search(r"divergence of (\S+), where the limit is (\d+\.\d+)", message)
        return float(found[1]) / float(found[2])

    def tiny(families):
        return [save_tiny(scratch / f"{f}{n}", f, seed=n) for f in families for n in range(SEEDS)]

    groups = {
        "SmolLM2": [SMOLLM2],
        "GPT-2": [GPT2],
        "Granite, experts": [GRANITE_MOE],
        "tiny, dense": tiny(["llama", "gemma4_text", "qwen3_5_text"]),
        "tiny, experts": tiny(["mixtral", "gpt_oss", "deepseek_v3"]),
    }
    names = (fault.__name__ for fault in FAULTS + CODE_FAULTS)
    print("| Models |", " | ".join([*PRECISIONS, *names]), "|")
    for label, models in groups.items():
        cells = [max(share(m, **settings) for m in models) for settings in PRECISIONS.values()]
        for fault in FAULTS + CODE_FAULTS:  # with --quantize, whose limit is the loosest
            settings = PRECISIONS["int4" if fault in CODE_FAULTS else "int8"]
            cells.append(min(share(m, fault, **settings) for m in models))
        print(f"| {label} |", " | ".join(f"{cell:.2g}" for cell in cells), "|", flush=True)
    print(f"A wrong rope base, SmolLM2 in bfloat16: {share(SMOLLM2, faults.wrong_rope_base):.2g}")


def main():
    parts = {part.__name__: part for part in (memory, times, rounding, accelerators, margins)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().only:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
