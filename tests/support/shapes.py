"""The shapes of published models, for what needs no trained weights."""

import torch

from shardline_shard.checkpoint.model_config import find_family, read_spec
from shardline_shard.checkpoint.record import Record

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
# With SmolLM2's vocabulary, so that they can be served with its tokenizer.
_SMALL = {"vocab_size": 49_152, "max_position_embeddings": 16_384, "tie_word_embeddings": True}


def _sized(hidden, inner, layers, heads, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, inner, layers, heads), strict=True)) | more


SHAPES = {
    "Llama-3-8B": _LLAMA_3 | _sized(4096, 14_336, 32, 32),
    "Llama-3-70B": _LLAMA_3 | _sized(8192, 28_672, 80, 64),
    # Three gated delta layers to each of attention, and most of its weights in experts.
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 8192,
    },
    # Llama-3.2-1B's layers
    "dense": _SMALL | _sized(2048, 8192, 16, 32, model_type="llama", num_key_value_heads=8),
    # Granite-3.1-1B-A400M's sizes
    "experts": _SMALL
    | _sized(1024, 512, 24, 16, model_type="qwen3_moe", num_key_value_heads=8, head_dim=64)
    | {"moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8}
    | {"norm_topk_prob": True},
    # Qwen3.5-0.8B's layers
    "hybrid": _SMALL
    | _sized(1024, 3584, 24, 8, model_type="qwen3_5_text", num_key_value_heads=2, head_dim=256)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


def spec_of(name, **changes):
    raw = SHAPES[name] | changes
    return read_spec(raw, find_family(raw), "", Record(), "")


class Unwritten:
    """A checkpoint with no values."""

    def __init__(self, spec):
        self._shapes = dict(s for w in spec.weights().values() for s in w.stored_shapes())

    def stretches(self, name, rows, columns):
        whole = torch.empty(self._shapes[name])
        yield whole[rows, columns] if whole.ndim > 1 else whole[rows]
