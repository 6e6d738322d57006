"""Recognise the tensors of a quantised checkpoint, and describe each matrix by one entry."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import (
    FLOAT_BYTES,
    Extras,
    Quantised,
    Shape,
    Stored,
    Tensors,
    Transposed,
)
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.schemes import REMEDY, Scheme, WeightScheme
from shardline_shard.ops.packing import Kind

# What a quantised module keeps beside its codes. Activations and KV are never quantised here.
COMPANIONS = (
    "qweight qzeros scales g_idx weight_packed weight_shape weight_scale weight_scale_inv "
    "weight_zero_point weight_g_idx input_scale input_scale_ub input_zero_point output_scale "
    "activation_scale k_scale v_scale kv_scale blocks weight_scale_2 weight_global_scale "
    "input_global_scale q_scale q_zero_point k_zero_point v_zero_point"
).split()

AFTER_ACTIVATION = ("dense_4h_to_h", "down_proj", "fc_out", "c_proj")

Parts = Mapping[str, Stored]  # one module's tensors, by the rest of their names


def gather(
    stored: Mapping[str, Stored],
    scheme: Scheme | None,
    shapes: Callable[[], Mapping[str, Shape]],
    transposed: bool,
    record: Record,
) -> Tensors:
    """Replace each quantised module's tensors by one entry for its weight.

    `shapes` gives those that the config implies, for a format whose headers do not show them. A
    quantiser stores [outputs, inputs], even where the family's layers are `transposed`.
    """
    if scheme is None:
        return dict(stored)
    modules: dict[str, dict[str, Stored]] = {}
    tensors: Tensors = {}
    for name, tensor in stored.items():
        module, inside, rest = name.partition(".weight.")  # as bitsandbytes names them
        module, _, rest = (module, inside, rest) if inside else name.rpartition(".")
        modules.setdefault(module, {})[rest] = tensor
        if not inside and rest not in COMPANIONS:
            tensors[name] = tensor

    count, method, shapes = 0, scheme.quant_method, cache(shapes)
    for module, parts in modules.items():
        name, is_turned = f"{module}.weight", transposed and module != "lm_head"
        try:
            if method != "bitsandbytes":
                weight = _READERS[method](module, parts, scheme)
            else:
                weight = _bitsandbytes(parts, shapes().get(name, ())[:: -1 if is_turned else 1])
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            lacks = f"lacks its {error}" if isinstance(error, KeyError) else "has odd shapes"
            fault = f"{next(iter(parts.values())).path}: {module} {lacks} for {method}"
            raise Refusal(f"{fault}. Quantise the model again.") from None
        if weight:
            tensors[name] = Transposed(weight) if is_turned and weight.layout != "plain" else weight
            count += 1
    for module, parts in modules.items():
        if "scales" in parts and not parts.keys() & {"qweight", "blocks"}:
            _fold_activation_scales(tensors, module, parts["scales"])
    if count:
        value = f"{count} tensors are stored as {method}; activations are not quantised"
        record.note("quantisation", value, "config.json")
    else:
        record.note("repair", f"no tensor is in fact stored as {method}", "config.json")
    return tensors


def _fold_activation_scales(tensors: Tensors, activation: str, scales: Stored) -> None:
    """AWQ divides some families' activations. The matrix that comes next can do that instead."""
    mlp = activation.rpartition(".")[0]
    for name in (f"{mlp}.{matrix}.weight" for matrix in AFTER_ACTIVATION):
        if isinstance(entry := tensors.get(name), Quantised) and entry.shape[1:] == scales.shape:
            tensors[name] = replace(entry, input_divisors=scales)
            return
    raise Refusal(f"{scales.path}: {scales.name} belongs to no quantised matrix. {REMEDY}")


def _gptq(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    if "qweight" not in parts:
        return None
    codes, scales, zeros = parts["qweight"], parts["scales"], parts["qzeros"]
    (words, outputs), bits = codes.shape, 32 * zeros.shape[1] // scales.shape[1]
    shape = (outputs, 32 * words // bits)
    offset = "gptq_v2" not in (scheme.checkpoint_format, scheme.format)  # v1 stores one less
    block = _block(shape, scales.shape[::-1], (1, scheme.group_size))
    entry = Quantised(codes, "gptq", _whole(bits), shape, scales, block, zeros, parts.get("g_idx"))
    is_reordered = scheme.desc_act and "g_idx" in parts and scales.shape[0] > 1
    return replace(entry, is_reordered=is_reordered, bits=bits, zero_offset=offset)


def _awq(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    if "qweight" not in parts:
        return None
    codes, scales = parts["qweight"], parts["scales"]
    shape = (8 * codes.shape[1], codes.shape[0])
    block = _block(shape, scales.shape[::-1], (1, scheme.group_size))
    return Quantised(codes, "awq", "int4", shape, scales, block, parts["qzeros"], bits=4)


def _floats(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    """FP8, MXFP4 or NVFP4, under the names of any of their libraries."""
    codes = parts.get("blocks") or parts.get("weight_packed") or parts.get("weight")
    if codes is None or not codes.dtype.startswith(("float8", "uint8")):
        return None
    scales = parts.get("scales") or parts.get("weight_scale_inv") or parts["weight_scale"]
    if codes.dtype != "uint8":
        block = _block(codes.shape, scales.shape, scheme.weight_block_size or (None, None))
        return Quantised(codes, "plain", _byte(codes), codes.shape, scales, block)
    rows = codes.shape[: len(scales.shape) - 1]
    shape = *rows, 2 * math.prod(codes.shape[len(rows) :])
    entry = Quantised(codes, "nibbles", "e2m1", shape, scales, _block(shape, scales.shape, (1, 0)))
    if scales.dtype == "uint8":
        return entry
    if "weight_packed" in parts:
        return replace(entry, gain=parts["weight_global_scale"], gain_power=-1)
    return replace(entry, gain=parts["weight_scale_2"])


def _compressed(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    codes = parts.get("weight_packed") or parts.get("weight")
    if codes is None or not codes.dtype.startswith(("int", "float8")):
        return _floats(module, parts, scheme)
    weights, scales = _scheme_for(module, codes, scheme), parts["weight_scale"]
    is_packed = "weight_packed" in parts
    shape = (codes.shape[0], 32 * codes.shape[1] // weights.num_bits) if is_packed else codes.shape
    return Quantised(
        origin=codes,
        layout="packed" if is_packed else "plain",
        kind=_whole(weights.num_bits) if is_packed else _byte(codes),
        shape=shape,
        scales=scales,
        block=_block(shape, scales.shape, weights.block_structure or (None, weights.group_size)),
        zeros=None if codes.dtype.startswith("float") else parts.get("weight_zero_point"),
        groups=parts.get("weight_g_idx"),
        is_reordered="weight_g_idx" in parts,
        bits=weights.num_bits,
    )


def _bitsandbytes(parts: Parts, shape: Shape) -> Quantised | None:
    if "absmax" not in parts or not shape:  # then it has no place, which matching will say
        return None
    kind: Kind = "fp4" if "quant_state.bitsandbytes__fp4" in parts else "nf4"
    codes, scales, (outputs, inputs) = parts["weight"], parts["absmax"], shape
    if math.prod(codes.shape) * FLOAT_BYTES.get(codes.dtype, 1) != (outputs * inputs + 1) // 2:
        raise ValueError
    # Its blocks run on from one row into the next. Each is a power of two.
    length = 1 << ((outputs * inputs - 1) // scales.shape[0]).bit_length()
    is_nested = scales.dtype == "uint8"
    nested = (parts[f"nested_{name}"] if is_nested else None for name in ("quant_map", "absmax"))
    extras = Extras(parts[f"quant_state.bitsandbytes__{kind}"], *nested)
    block = 1, math.gcd(length, inputs)
    return Quantised(codes, "bitsandbytes", kind, shape, scales, block, extras=extras)


def _whole(bits: int) -> Kind:
    return "int4" if bits <= 4 else "int8"


def _byte(codes: Stored) -> Kind | None:
    kinds: dict[str, Kind] = {"int8": "int8", "float8_e4m3fn": "e4m3"}
    return kinds.get(codes.dtype)


def _scheme_for(module: str, codes: Stored, scheme: Scheme) -> WeightScheme:
    """A target that names the module, in any spelling, beats one that names its class."""
    spellings = module, codes.name.rpartition(".")[0], module.replace(".", ".language_model.", 1)
    targets = {t: g.weights for g in scheme.config_groups.values() if g.weights for t in g.targets}
    for target, weights in targets.items():
        pattern = target[3:] if target.startswith("re:") else f"{re.escape(target)}$"
        if any(re.match(pattern, spelling) for spelling in spellings):
            return weights
    return targets.get("Linear") or next(iter(targets.values()), WeightScheme())


def _block(
    shape: tuple[int, ...], scales: tuple[int, ...], named: tuple[int | None, int | None]
) -> tuple[int, int]:
    """The size that the config names, where it fits the number of scales; else an even share."""

    def side(length: int, count: int, size: int | None) -> int:
        if size and math.ceil(length / size) == count:
            return size
        if length % count:
            raise ValueError
        return length // count

    if len(shape) == 3:  # fused experts, each with one scale or a matrix of them
        if scales[0] != shape[0] or len(scales) not in (1, 3):
            raise ValueError
        shape, scales = shape[1:], scales[1:]
    rows, columns = map(side, shape, (*scales, 1, 1), named)
    return rows, columns


_READERS: dict[str, Callable[[str, Parts, Scheme], Quantised | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    **dict.fromkeys(("fp8", "fbgemm-fp8", "mxfp4", "modelopt"), _floats),
    "compressed-tensors": _compressed,
}
