"""Read config.json once, into a ModelSpec."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import Count, Positive, convert, stated
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.rope_config import (
    FULL,
    SLIDING,
    describe,
    read_ropes,
    scaled_context,
)
from shardline_shard.model.families import FAMILIES, Family
from shardline_shard.model.layers.attention import Attention
from shardline_shard.model.layers.delta_net import DeltaNet
from shardline_shard.model.layers.experts import Experts
from shardline_shard.model.layers.mlp import Mlp
from shardline_shard.model.spec import FeedForward, Layer, Mixer, ModelSpec
from shardline_shard.ops.interface import Activation, Routing

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}
# What every family reads.
SHARED_FIELDS = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size "
    "num_key_value_heads head_dim max_position_embeddings rms_norm_eps hidden_act "
    "tie_word_embeddings rope_theta rope_scaling rope_parameters original_max_position_embeddings"
).split()
# Where null means "none", and not "the default".
NULLABLE_FIELDS = {
    "num_key_value_heads",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
}
NOT_A_GENERATOR = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]|Reward")


class _Tables(msgspec.Struct):
    """Fields that are looked into before the family is known."""

    auto_map: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


class _Config(msgspec.Struct):
    """In Llama's words. The defaults are Llama's, or else leave a feature off."""

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    intermediate_size: Count | None = None
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False

    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    query_pre_attn_scalar: Positive | None = None
    attention_multiplier: float | None = None
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool = False

    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention", "linear_attention"]] | None = (
        None
    )

    attn_output_gate: bool = False
    full_attention_interval: Count = 1
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(gt=1)] = 4
    linear_key_head_dim: Count = 1
    linear_value_head_dim: Count = 1
    linear_num_key_heads: Count = 1
    linear_num_value_heads: Count = 1

    num_local_experts: int = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    final_logit_softcapping: Positive | None = None


def text_config(raw: Mapping[str, Any], path: object, record: Record) -> dict[str, Any]:
    """The config of the part that generates text. Refuses a model that has no such part."""
    architectures = convert(raw.get("architectures") or [], list[str], path)
    convert(stated(raw), _Tables, path)
    if raw.get("is_encoder_decoder") or any(map(NOT_A_GENERATOR.search, architectures)):
        raise Refusal(
            f"{path}: {', '.join(architectures) or raw.get('model_type')} is not a causal language "
            "model, so it cannot continue a text. Give a checkpoint such as LlamaForCausalLM."
        )
    if not raw.get("model_type"):
        family = next((f for f in FAMILIES.values() if f.architecture in architectures), None)
        if family is None:
            raise Refusal(f"{path} has no model_type. Add it, or export the model again.")
        record.note(
            "repair", f"there is no model_type; {family.architecture} implies it", "config.json"
        )
        return {**raw, "model_type": family.model_type}
    if raw["model_type"] == "gemma3":
        record.note("repair", "only the text model is served, without images", "config.json")
        inner = convert(raw.get("text_config") or {}, dict[str, Any], path)
        convert(stated(inner), _Tables, path)
        return (
            stated({"eos_token_id": raw.get("eos_token_id")})
            | inner
            | {"model_type": "gemma3_text"}
        )
    return dict(raw)


def find_family(raw: Mapping[str, Any]) -> Family | None:
    """None for a model that transformers must run, as it must one with code of its own."""
    family = FAMILIES.get(str(raw["model_type"]))
    is_renamed = family and family.architecture not in (raw.get("architectures") or [])
    return None if is_renamed and "AutoModelForCausalLM" in (raw.get("auto_map") or {}) else family


def read_spec(
    raw: Mapping[str, Any], family: Family, path: object, record: Record, rope_source: str
) -> ModelSpec:
    fields = _fields(raw, family)
    config = convert(fields, _Config, path)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = config.head_dim or config.hidden_size // heads
    activation = ACTIVATIONS.get(family.synonyms.get(config.hidden_act, config.hidden_act))
    for is_wrong, fault in (
        (heads % (kv_heads or heads), f"{heads} attention heads cannot share {kv_heads} KV heads"),
        (
            not activation,
            f"the activation {config.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}",
        ),
        (config.use_bidirectional_attention, "use_bidirectional_attention makes this an encoder"),
        (
            0 < config.num_local_experts < config.num_experts_per_tok,
            "num_experts_per_tok is over the number of experts",
        ),
        (
            len(config.layer_types or ()) not in (0, config.num_hidden_layers),
            "layer_types does not have one entry for each layer",
        ),
    ):
        if is_wrong:
            raise Refusal(f"{path}: {fault}. Use the config.json that was saved with the model.")
    assert activation is not None

    context, rope_of = config.max_position_embeddings, {}
    if not family.names.positions:
        rope_of = read_ropes(fields, family, head_dim, context, path)
        context = scaled_context(rope_of[FULL], context)
    ropes = tuple(dict.fromkeys(rope_of.values()))
    if ropes:
        record.note("rope", "; in sliding layers, ".join(map(describe, ropes)), rope_source)
    rope_index = {layer_type: ropes.index(rope) for layer_type, rope in rope_of.items()}
    mlp_size = config.intermediate_size or 4 * config.hidden_size
    mlp = Mlp(mlp_size, activation, family.gated_mlp, config.mlp_bias)
    layers = tuple(
        Layer(_mixer(config, i, head_dim, rope_index, activation), _feed_forward(config, i, mlp))
        for i in range(config.num_hidden_layers)
    )
    if count := sum(bool(getattr(layer.mixer, "window", None)) for layer in layers):
        value = f"{config.sliding_window} tokens, in {count} of {len(layers)} layers"
        record.note("sliding window", value, "config.json")

    return ModelSpec(
        family=family,
        vocab_size=config.vocab_size,
        context_length=context,
        hidden_size=config.hidden_size,
        layers=layers,
        ropes=ropes,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        embedding_scale=config.hidden_size**0.5
        if family.scales_embedding
        else config.embedding_multiplier,
        update_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
        logit_cap=config.final_logit_softcapping,
    )


def _fields(raw: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """What this family reads from the file, in Llama's words, with its defaults."""
    given = dict(raw)
    for key, own in family.config_keys.items():
        if raw.get(own) is not None:
            given[key] = raw[own]
    if "hidden_act" in family.config_keys:  # Llama's word is often there too, but is never read
        given["hidden_act"] = raw.get(family.config_keys["hidden_act"])
    read = {
        key: value
        for key, value in given.items()
        if key in SHARED_FIELDS or key in family.options
        if value is not None or key in NULLABLE_FIELDS
    }
    return {**family.options, **read, **family.fixed}


def _mixer(
    config: _Config,
    index: int,
    head_dim: int,
    rope_index: Mapping[str, int],
    activation: Activation,
) -> Mixer:
    types, interval = config.layer_types, config.full_attention_interval
    if types[index] == "linear_attention" if types else (index + 1) % interval:
        return DeltaNet(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel=config.linear_conv_kernel_dim,
            activation=activation,
        )
    if config.layer_types:
        slides = config.layer_types[index] == SLIDING
    else:
        pattern = config.sliding_window_pattern
        slides = index >= config.max_window_layers and not (pattern and (index + 1) % pattern == 0)

    scale = (config.query_pre_attn_scalar or head_dim) ** -0.5 if config.scale_attn_weights else 1.0
    if config.attention_multiplier is not None:
        scale = config.attention_multiplier
    return Attention(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        rope=rope_index.get(SLIDING if slides else FULL),
        window=(config.sliding_window or None) if slides and config.use_sliding_window else None,
        soft_cap=config.attn_logit_softcapping,
        qkv_bias=config.attention_bias or config.qkv_bias,
        out_bias=config.attention_bias,
        gated=config.attn_output_gate,
    )


def _feed_forward(config: _Config, index: int, mlp: Mlp) -> FeedForward:
    is_dense = index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step
    if is_dense or config.num_local_experts <= 0:
        return mlp
    shared_size = config.shared_expert_intermediate_size
    return Experts(
        Routing(config.num_local_experts, config.num_experts_per_tok, config.norm_topk_prob),
        replace(mlp, size=config.moe_intermediate_size or mlp.size),
        replace(mlp, size=shared_size, module="mlp.shared_expert.") if shared_size else None,
    )
