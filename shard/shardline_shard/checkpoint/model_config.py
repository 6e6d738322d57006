"""Read config.json once, into a ModelSpec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from shardline_shard.errors import Refusal
from shardline_shard.model.families import FAMILIES, Family
from shardline_shard.model.spec import Activation, ModelSpec, Rope

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}
ROPE_KINDS = ("default", "linear", "llama3")


class _Config(msgspec.Struct):
    """The fields that we use, in Llama's words and with Llama's defaults."""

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
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _RopeConfig(msgspec.Struct):
    rope_theta: Positive
    rope_type: str | None = None
    type: str = "default"
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None


def read_spec(raw: Mapping[str, Any], path: Path) -> ModelSpec:
    family = _family(raw, path)
    own_words = {key: raw[own] for key, own in family.config_keys.items() if own in raw}
    config = _convert(
        {**family.config_defaults, **_stated(own_words), **_stated(raw)}, _Config, path
    )

    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise Refusal(f"{path}: {heads} attention heads cannot share {kv_heads} KV heads evenly.")
    if config.hidden_act not in ACTIVATIONS:
        raise Refusal(
            f"{path}: the activation {config.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}."
        )
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return ModelSpec(
        family=family,
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size or 4 * config.hidden_size,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        attention_scales=tuple(
            scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale
            for index in range(config.num_hidden_layers)
        ),
        norm_eps=config.rms_norm_eps,
        activation=ACTIVATIONS[config.hidden_act],
        rope=None if family.names.positions else _rope(config, path),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
    )


def _family(raw: Mapping[str, Any], path: Path) -> Family:
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise Refusal(
            f"{path}: model_type {raw.get('model_type')!r} is not one of {', '.join(FAMILIES)}."
        )
    architectures = raw.get("architectures") or [family.architecture]
    if family.architecture.lower() not in str(architectures).lower():
        raise Refusal(
            f"{path}: the architecture {architectures} does not generate text. "
            f"Give a checkpoint of {family.architecture}."
        )
    if raw.get("quantization_config"):
        raise Refusal(f"{path} has a quantization_config. Give an unquantised checkpoint.")
    return family


def _rope(config: _Config, path: Path) -> Rope:
    stated = _stated(config.rope_scaling or config.rope_parameters or {})
    rope = _convert({"rope_theta": config.rope_theta} | stated, _RopeConfig, path)
    kind = rope.rope_type or rope.type
    if kind not in ROPE_KINDS:
        raise Refusal(f"{path}: the rope type {kind!r} is not one of {', '.join(ROPE_KINDS)}.")

    def required(name: str) -> float:
        value: float | None = getattr(rope, name)
        if value is None:
            raise Refusal(f"{path}: rope of type {kind!r} needs {name!r}.")
        return value

    if kind == "default":
        return Rope(kind, rope.rope_theta)
    if kind == "linear":
        return Rope(kind, rope.rope_theta, required("factor"))
    return Rope(
        kind,
        rope.rope_theta,
        required("factor"),
        required("low_freq_factor"),
        required("high_freq_factor"),
        rope.original_max_position_embeddings or config.max_position_embeddings,
    )


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _convert(fields: Mapping[str, Any], kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(f"{path}: {error}.") from None
