"""Refuse what transformers-neuronx would compute wrongly. This imports no torch.

Its Llama passes over most of these in silence. Mistral runs on it too, being the same arithmetic
within its window.
"""

from collections.abc import Iterator
from typing import cast

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.model.layers.attention import Attention
from shardline_shard.model.layers.mlp import Mlp
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.interface import Activation

FAMILIES = ("llama", "mistral")
ROPE_KINDS = ("default", "linear", "llama3")
DEGREES = (1, 2, 4, 8, 12, 16, 24, 32)  # the groups of cores that inf2 or trn1 can connect


def require_support(config: ShardConfig, spec: ModelSpec) -> None:
    for fault in _model_faults(spec):
        raise Refusal(f"transformers-neuronx {fault}. Use --device neuron for this model.")
    if config.num_parts not in DEGREES:
        raise Refusal(
            f"transformers-neuronx cannot split a model over {config.num_parts} cores. Set "
            f"--num-shard to one of {', '.join(map(str, DEGREES))}."
        )
    for flag, is_set in (
        ("--lora-adapters; give one adapter as --model-id, to be merged", config.lora_adapters),
        ("a --num-nodes above 1; use a shard on each host", config.num_nodes > 1),
    ):
        if is_set:
            raise Refusal(f"--device neuron-legacy cannot take {flag}.")
    longest = longest_sequence(spec)
    if longest < (config.max_total_tokens or (config.max_input_tokens or 0) + 1):
        raise Refusal(
            f"This model has a sliding window of {longest} tokens, which --device neuron-legacy "
            f"does not apply. Set --max-total-tokens to {longest} or less, with "
            "--max-input-tokens below it, or use --device neuron."
        )


def longest_sequence(spec: ModelSpec) -> int:
    """A sliding window changes nothing until a sequence outgrows it."""
    return min([spec.context_length, *filter(None, spec.states().windows)])


def llama_layer(spec: ModelSpec) -> tuple[Attention, Mlp]:
    """Of a family that the library runs, whose layers are all alike."""
    layer = spec.layers[0]
    return cast(Attention, layer.mixer), cast(Mlp, layer.feed_forward)


def _model_faults(spec: ModelSpec) -> Iterator[str]:
    if (family := spec.family.model_type) not in FAMILIES:
        yield f"has continuous batching for {' and '.join(FAMILIES)} models, and not for {family}"
        return
    (attention, mlp), (rope,) = llama_layer(spec), spec.ropes
    if rope.kind not in ROPE_KINDS:
        yield f"has no rope of type {rope.kind!r}, only {', '.join(ROPE_KINDS)}"
    if rope.kind == "llama3" and rope.fast_turns <= rope.slow_turns:
        yield "needs the rope's high_freq_factor to be above its low_freq_factor"
    if attention.heads * attention.head_dim != spec.hidden_size:
        yield (
            f"ignores head_dim, which is {attention.head_dim}, and would use hidden_size / "
            f"num_attention_heads, which is {spec.hidden_size / attention.heads:g}"
        )
    if attention.qkv_bias or attention.out_bias:
        yield "would drop the biases of attention_bias"
    if mlp.bias:
        yield "would drop the biases of mlp_bias"
    if mlp.activation is not Activation.SILU:
        yield f"ignores hidden_act, and would use silu in place of {mlp.activation.name.lower()}"
