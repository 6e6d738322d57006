"""Whole engines from checkpoints on disk, with CUDA graphs, against transformers."""

from functools import partial
from unittest.mock import patch

from shardline_shard.checkpoint import digest
from tests.support import gpus

# Heads as a real model has them, and so the tiles that it would run.
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "spread": 0.04,
    "limits": {},
}


def checks(gpu, is_small):
    def self_check(folder, **settings):
        with patch.object(digest, "MIN_KEPT_BYTES", 0):  # so that a small run goes the same way
            print(gpus.run_self_check(gpu, folder, **settings, **({} if is_small else WIDE)))

    half = "bfloat16" if gpu.has_bfloat16 else "float16"
    yield "llama gives transformers' tokens", partial(gpus.compare_engine, gpu, family="llama")
    yield f"the self-check, in {half}", partial(self_check, dtype=half)
    yield (
        "the GPU samples as the host does",
        lambda _: gpus.compare_samplers(gpu, range(0, 20, 2), count=30),
    )
    yield "a model that transformers runs", partial(gpus.compare_foreign_engine, gpu)
    if is_small:
        return
    yield "the self-check, int8 in float16", partial(self_check, dtype="float16", quantize="int8")
    yield (
        "the self-check, with 8-bit KV",
        partial(self_check, dtype=half, kv_cache_dtype="fp8_e4m3fn"),
    )
    yield (
        "a real vocabulary's samples",
        lambda _: gpus.compare_samplers(gpu, range(128_000), 128_256),
    )
    hybrid = partial(self_check, dtype=half, model_type="qwen3_5_moe_text")
    yield f"the self-check of a hybrid with experts, in {half}", hybrid
    for family in ("qwen3_5_moe_text", "gemma3_text"):
        name = f"{family} gives transformers' tokens with drafts and the prefix cache"
        yield name, partial(gpus.compare_conversation, gpu, family=family)
    for family in ("qwen3_5_text", "gemma2", "gemma3_text", "mixtral"):
        name = f"{family} gives transformers' tokens"
        yield name, partial(gpus.compare_engine, gpu, family=family)
