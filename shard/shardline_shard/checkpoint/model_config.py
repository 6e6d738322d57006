"""Read config.json once, into a ModelSpec."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.rope_config import describe, read_ropes, scaled_context
from shardline_shard.checkpoint.wrappers import WRAPPERS, Wrapper, unwrap
from shardline_shard.model.config import ACTIVATIONS, FULL, LINEAR, SLIDING, Config, Count, Positive
from shardline_shard.model.families import FAMILIES, Family
from shardline_shard.model.layers.attention import AttentionConfig
from shardline_shard.model.layers.delta_net import DeltaNetConfig
from shardline_shard.model.layers.experts import ExpertsConfig
from shardline_shard.model.spec import Layer, ModelSpec

C = TypeVar("C", bound=Config)
Known = TypeVar("Known", Family, Wrapper)

# What reads each type of layer.
MIXERS: dict[str, Any] = {FULL: AttentionConfig, SLIDING: AttentionConfig, LINEAR: DeltaNetConfig}
# What every family reads.
SHARED_FIELDS = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size is_causal "
    "num_key_value_heads head_dim max_position_embeddings rms_norm_eps hidden_act "
    "tie_word_embeddings rope_theta rope_scaling rope_parameters original_max_position_embeddings"
).split()
# Where null means "none", and not "the default".
NULLABLE_FIELDS = re.compile(r"num_key_value_heads|sliding_window|\w+_logit_softcapping")
NOT_A_GENERATOR = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]|Reward")


class _Tables(msgspec.Struct):
    """Fields that are looked into before the family is known."""

    auto_map: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


class _ModelConfig(Config):
    vocab_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    final_logit_softcapping: Positive | None = None
    layer_types: list[str] | None = None
    # What says the same in older configs.
    full_attention_interval: Count = 1
    max_window_layers: int = 0
    sliding_window_pattern: Count | None = None

    def faults(self) -> Iterator[str]:
        if self.hidden_act not in ACTIVATIONS:
            yield f"the activation {self.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}"
        if len(self.layer_types or ()) not in (0, self.num_hidden_layers):
            yield "layer_types does not have one entry for each layer"

    def layer_type(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        if (index + 1) % self.full_attention_interval:
            return LINEAR
        is_full = self.sliding_window_pattern and (index + 1) % self.sliding_window_pattern == 0
        return FULL if is_full or index < self.max_window_layers else SLIDING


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

    def read(kind: type[C]) -> C:
        for fault in (config := convert(fields, kind, path)).faults():
            raise Refusal(f"{path}: {fault}. Use the config.json that was saved with the model.")
        return config

    config, experts = read(_ModelConfig), read(ExpertsConfig)
    if others := sorted(set(config.layer_types or ()) - set(family.layer_types)):
        raise Refusal(
            f"{path}: layer_types has {others[0]!r}, but a {family.model_type} model has only "
            f"{' and '.join(family.layer_types)}. Use the config.json that was saved with it."
        )
    context, rope_of = config.max_position_embeddings, {}
    if not family.names.positions:
        rope_of = read_ropes(fields, family, read(AttentionConfig).dim, context, path)
        context = scaled_context(rope_of[FULL], context)
    if ropes := tuple(dict.fromkeys(rope_of.values())):
        record.note("rope", "; in sliding layers, ".join(map(describe, ropes)), rope_source)
    layers = tuple(
        Layer(read(MIXERS[kind]).mixer(index, kind, rope_of), experts.feed_forward(index))
        for index, kind in enumerate(map(config.layer_type, range(config.num_hidden_layers)))
    )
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
        if value is not None or NULLABLE_FIELDS.fullmatch(key)
    }
    fields = {**family.options, **read, **family.fixed}
    if (activation := str(fields.get("hidden_act"))) in family.synonyms:
        fields["hidden_act"] = family.synonyms[activation]
    return fields
