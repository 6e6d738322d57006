"""Read config.json once, into a ModelSpec."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.layer_types import Pattern
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.rope_config import describe, read_ropes, scaled_context
from shardline_shard.checkpoint.wrappers import WRAPPERS, Wrapper, unwrap
from shardline_shard.model.config import ACTIVATIONS, FULL, SLIDING, Config, Count, Positive
from shardline_shard.model.families import FAMILIES
from shardline_shard.model.family import Family
from shardline_shard.model.layers.attention import AttentionConfig
from shardline_shard.model.layers.delta_net import DeltaNetConfig
from shardline_shard.model.layers.experts import ExpertsBesideMlp, ExpertsConfig
from shardline_shard.model.layers.latent import LatentConfig
from shardline_shard.model.layers.mamba import MambaConfig
from shardline_shard.model.layers.per_layer import PerLayerConfig
from shardline_shard.model.layers.short_conv import ShortConvConfig
from shardline_shard.model.spec import Layer, ModelSpec

Known = TypeVar("Known", Family, Wrapper)

# What reads each kind of mixer.
MIXERS: dict[str, Any] = {
    "attention": AttentionConfig,
    "latent": LatentConfig,
    "delta_net": DeltaNetConfig,
    "mamba": MambaConfig,
    "short_conv": ShortConvConfig,
}
# What every family reads.
SHARED_FIELDS = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size is_causal "
    "num_key_value_heads head_dim max_position_embeddings rms_norm_eps hidden_act "
    "tie_word_embeddings rope_theta rope_scaling rope_parameters original_max_position_embeddings"
).split()
# Where null means "none", and not "the default".
NULLABLE_FIELDS = re.compile(
    r"num_key_value_heads|sliding_window|\w+_logit_softcapping|q_lora_rank|block_ffn_dim_multiplier"
)
NOT_A_GENERATOR = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]|Reward")


class _Tables(msgspec.Struct):
    """Fields that are looked into before the family is known."""

    auto_map: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


class _ModelConfig(Config):
    vocab_size: Count
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    final_logit_softcapping: Positive | None = None
    output_multiplier: Positive = 1.0
    post_norm_eps: float | None = None
    num_nextn_predict_layers: int = 0  # for drafting, and stored after the others

    def faults(self) -> Iterator[str]:
        if self.hidden_act not in ACTIVATIONS:
            yield f"the activation {self.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}"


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
        known: list[Family | Wrapper] = [*FAMILIES.values(), *WRAPPERS.values()]
        if not (kind := next((k for k in known if k.architecture in architectures), None)):
            raise Refusal(f"{path} has no model_type. Add it, or export the model again.")
        value = f"there is no model_type; {kind.architecture} implies it"
        record.note("repair", value, "config.json")
        raw = {**raw, "model_type": kind.model_type}
    if (wrapper := _find(raw, WRAPPERS)) and find_family(text := unwrap(raw, wrapper, path)):
        record.note("repair", "only the text model is served, without images", "config.json")
        convert(stated(text), _Tables, path)
        return text
    return dict(raw)


def find_family(raw: Mapping[str, Any]) -> Family | None:
    """None for a model that transformers must run, as it must one with code of its own."""
    return _find(raw, FAMILIES)


def _find(raw: Mapping[str, Any], kinds: Mapping[str, Known]) -> Known | None:
    kind = kinds.get(str(raw["model_type"]))
    is_renamed = kind and kind.architecture not in (raw.get("architectures") or [])
    return None if is_renamed and "AutoModelForCausalLM" in (raw.get("auto_map") or {}) else kind


def read_spec(
    raw: Mapping[str, Any], family: Family, path: object, record: Record, rope_source: str
) -> ModelSpec:
    fields = _fields(raw, family)
    pattern = convert(fields, Pattern, path)
    fields["layer_types"] = types = pattern.types(family, path)

    @cache
    def read(kind: type[Config]) -> Any:
        for fault in (config := convert(fields, kind, path)).faults():
            raise Refusal(f"{path}: {fault}. Use the config.json that was saved with the model.")
        return config

    config, experts, per_layer = map(read, (_ModelConfig, ExpertsConfig, PerLayerConfig))
    mixers = {each: read(MIXERS[kind]) for each in types if (kind := family.layer_types[each])}
    context, rope_of = config.max_position_embeddings, {}
    if pattern.position_embedding_type == "rope":
        attention = read(MIXERS[str(family.layer_types[FULL])])
        dims = {t: attention.rope_dim(types.index(t) if t in types else 0) for t in (FULL, SLIDING)}
        rope_of = read_ropes(fields, family, dims, context, path)
        context = scaled_context(rope_of[FULL], context)
    if ropes := tuple(dict.fromkeys(rope_of.values())):
        record.note("rope", "; in sliding layers, ".join(map(describe, ropes)), rope_source)

    def layer_at(index: int, kind: str) -> Layer:
        rope = rope_of.get(kind) if pattern.has_rope(index) else None
        mixer = mixers[kind].mixer(index, rope, ropes) if kind in mixers else None
        feed_forward = None if mixer and family.one_block else experts.feed_forward(index)
        if isinstance(feed_forward, ExpertsBesideMlp):
            return Layer(mixer, None, (feed_forward, *per_layer.blocks(index)))
        return Layer(mixer, feed_forward, (*per_layer.blocks(index),))

    layers = tuple(layer_at(*each) for each in enumerate(types))
    drafting = range(len(layers), len(layers) + config.num_nextn_predict_layers)
    spare = [rf"{index}\." for index in drafting]
    spare += [rf"{i}\.self_attn\.[kv]_" for i in range(len(layers)) if config.borrows_kv(i)]
    if windows := [size for layer in layers if (size := getattr(layer.mixer, "window", None))]:
        value = f"{windows[0]} tokens, in {len(windows)} of {len(layers)} layers"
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
        logit_divisor=config.logits_scaling / config.output_multiplier,
        logit_cap=config.final_logit_softcapping,
        out_norm_eps=config.post_norm_eps,
        per_layer_size=per_layer.hidden_size_per_layer_input or 0,
        spare="|".join(spare),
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
        if value is not None or NULLABLE_FIELDS.fullmatch(key)
    }
    fields = {**family.options, **read, **family.fixed}
    if (activation := str(fields.get("hidden_act"))) in family.synonyms:
        fields["hidden_act"] = family.synonyms[activation]
    return fields
