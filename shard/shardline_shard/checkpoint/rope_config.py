"""Read rope in each of the ways that config.json has spelled it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.model.config import FULL, SLIDING, Count, Positive
from shardline_shard.model.family import Family
from shardline_shard.model.spec import Rope

KINDS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
UNSCALED = ("rope_theta", "partial_rotary_factor")  # what stays when the scaling is replaced
GROWTH = ("llama_4_scaling_beta", "original_max_position_embeddings")


class _Parameters(msgspec.Struct):
    rope_theta: Positive
    rope_type: str | None = None
    type: str = "default"
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    beta_fast: float = 0
    beta_slow: float = 0
    truncate: bool = True
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None
    llama_4_scaling_beta: float | None = None


def with_rope_flags(raw: Mapping[str, Any], config: ShardConfig) -> dict[str, Any]:
    """config.json as it would be with --rope-scaling and --rope-factor written into it."""
    if not config.has_rope_flags:
        return dict(raw)
    scaling = {"rope_type": config.rope_scaling or "linear", "factor": config.rope_factor}
    parameters = raw.get("rope_parameters") or {}
    if GROWTH[0] in (older := raw.get("rope_scaling") or parameters):
        scaling |= {key: older.get(key) for key in GROWTH}
    if FULL in parameters:
        theta = {"rope_theta": (parameters[FULL] or {}).get("rope_theta")}
        return {**raw, "rope_parameters": parameters | {FULL: stated(theta) | scaling}}
    kept = {key: parameters.get(key) for key in UNSCALED}
    rest = {key: value for key, value in raw.items() if key != "rope_parameters"}
    return rest | stated(kept) | {"rope_scaling": scaling}


def read_ropes(
    fields: Mapping[str, Any], family: Family, dims: Mapping[str, int], context: int, path: object
) -> dict[str, Rope]:
    """The rope of each type of layer. `fields` is config.json, with the family's defaults."""
    scaling, parameters = fields.get("rope_scaling") or {}, fields.get("rope_parameters") or {}
    shared = {key: fields.get(key) for key in UNSCALED}
    shared["rope_theta"] = shared["rope_theta"] or 10000.0
    if (turned := convert(fields.get("rotary_dim") or 0, int, path)) and not shared[UNSCALED[1]]:
        shared[UNSCALED[1]] = turned / dims[FULL]
    is_nested = FULL in parameters or SLIDING in parameters
    own = {FULL: (parameters.get(FULL) or {}) if is_nested else parameters}
    # The older field was usually added by hand, so it wins; the base stays.
    if scaling:
        own[FULL] = {key: own[FULL].get(key) for key in UNSCALED} | scaling
    own[SLIDING] = own[FULL]
    if "rope_local_base_freq" in fields:
        own[SLIDING] = {"rope_theta": fields["rope_local_base_freq"]}
    if is_nested:
        base = {"rope_theta": own[SLIDING].get("rope_theta")}
        own[SLIDING] = base | stated(parameters.get(SLIDING) or {})

    trained = {"original_max_position_embeddings": fields.get("original_max_position_embeddings")}
    whole = {key: stated(shared) | stated(each) | stated(trained) for key, each in own.items()}
    return {key: _rope(each, family, dims[key], context, path) for key, each in whole.items()}


def scaled_context(rope: Rope, stated_context: int) -> int:
    """The longest sequence that the rope was set up for."""
    if rope.kind in ("linear", "dynamic", "yarn"):
        return max(stated_context, int(rope.trained_length * rope.factor))
    return stated_context


def describe(rope: Rope) -> str:
    scaled = f" x{rope.factor:g} from {rope.trained_length} tokens" if rope.factor != 1 else ""
    return f"{rope.kind}{scaled}, base {rope.theta:g}"


def _rope(fields: object, family: Family, head_dim: int, context: int, path: object) -> Rope:
    p = convert(fields, _Parameters, path)
    kind = p.rope_type or p.type
    kind = family.synonyms.get(kind, kind)
    if kind not in KINDS:
        raise Refusal(f"{path}: the rope type {kind!r} is not one of {', '.join(KINDS)}.")

    def required(name: str) -> Any:
        if (value := getattr(p, name)) is None:
            raise Refusal(f"{path}: rope of type {kind!r} needs {name!r}. Add it.")
        return value

    is_partial = "partial_rotary_factor" in family.options and kind != "proportional"
    dim = int(head_dim * p.partial_rotary_factor) if is_partial else head_dim
    if dim % 2 or not 0 < dim <= head_dim:
        raise Refusal(f"{path}: rope cannot turn {dim} of a head's {head_dim} dimensions in pairs.")
    rope = Rope(kind, p.rope_theta, dim, trained_length=context)
    if family.fixed.get("queries_grow"):
        rope = replace(rope, growth=(required(GROWTH[0]), required(GROWTH[1])))
    if kind == "default":
        return rope
    if kind in ("linear", "dynamic"):
        return replace(rope, factor=required("factor"))
    if kind == "proportional":
        return replace(rope, factor=p.factor or 1.0, turning_share=p.partial_rotary_factor)

    trained = p.original_max_position_embeddings or context
    factor = required("factor") if kind == "llama3" else p.factor or context / trained
    rope, growth = replace(rope, factor=factor, trained_length=trained), math.log(max(factor, 1))
    if kind == "llama3":
        return replace(
            rope, slow_turns=required("low_freq_factor"), fast_turns=required("high_freq_factor")
        )
    if kind == "yarn":
        over, under = (p.mscale, p.mscale_all_dim) if p.mscale and p.mscale_all_dim else (1, 0)
        return replace(
            rope,
            amplitude=p.attention_factor or (10 + over * growth) / (10 + under * growth),
            slow_turns=p.beta_slow or 1,
            fast_turns=p.beta_fast or 32,
            whole_pairs=p.truncate,
            score_scale=(1 + p.mscale_all_dim * growth / 10) ** 2,
        )
    short, long = required("short_factor"), required("long_factor")
    if {len(short), len(long)} != {dim // 2}:
        raise Refusal(f"{path}: short_factor and long_factor must each have {dim // 2} numbers.")
    amplitude = p.attention_factor or math.sqrt(1 + growth / math.log(trained))
    return replace(rope, amplitude=amplitude, short_factors=short, long_factors=long)
