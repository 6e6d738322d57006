"""Recognise the tensors of a quantised checkpoint, which are widened as they load."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Quantised, Stored, Tensors
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.record import Record
from shardline_shard.model.config import Count

REMEDY = "Give the unquantised model, with --quantize int8 if memory is short."
COMPRESSED_FORMATS = {
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "dense",
    "mixed-precision",
}
# Marlin is a kernel for GPTQ's and AWQ's weights. Those saved in its own packing are refused.
METHODS_BY_FLAG = {
    "awq": ("awq",),
    "gptq": ("gptq",),
    "marlin": ("gptq", "awq"),
    "fp8": ("fp8", "fbgemm-fp8"),
    "compressed-tensors": ("compressed-tensors",),
}
# What a quantised module keeps beside its codes. Activations and KV are never quantised here.
COMPANIONS = (
    "qweight qzeros scales g_idx weight_packed weight_shape weight_scale weight_scale_inv "
    "weight_zero_point weight_g_idx input_scale input_scale_ub input_zero_point output_scale "
    "activation_scale k_scale v_scale kv_scale"
).split()

AFTER_ACTIVATION = ("dense_4h_to_h", "down_proj", "fc_out", "c_proj")

Parts = Mapping[str, Stored]  # one module's tensors, by the last word of their names


class _WeightScheme(msgspec.Struct):
    num_bits: Count = 8
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _WeightScheme | None = None
    format: str | None = None


class Scheme(msgspec.Struct):
    """A `quantization_config`."""

    quant_method: str = "an unnamed method"
    version: Any = "gemm"
    format: str | None = None
    checkpoint_format: str | None = None
    is_marlin_format: bool = False
    group_size: int | None = None
    weight_block_size: tuple[Count, Count] | None = None
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def read_scheme(folder: Folder, config: Mapping[str, Any]) -> Scheme | None:
    """Refuses a format that we cannot widen, before any weights are fetched."""
    file, raw = "config.json", config.get("quantization_config") or config.get("compression_config")
    for old_file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not raw and old_file in folder.names:
            file, raw = old_file, {"quant_method": method} | folder.read_json(old_file)
    if not raw:
        return None
    scheme = convert(stated(convert(raw, dict[str, Any], file)), Scheme, folder.path / file)
    method = scheme.quant_method = scheme.quant_method.lower().replace("_", "-")
    variant = None
    if method == "awq" and str(scheme.version).lower() != "gemm":
        variant = scheme.version
    elif method == "gptq":
        layout = "marlin" if scheme.is_marlin_format else scheme.checkpoint_format or scheme.format
        variant = layout if layout not in (None, "gptq", "gptq_v2") else None
    elif method == "compressed-tensors":
        formats = {scheme.format, *(group.format for group in scheme.config_groups.values())}
        formats.add(scheme.sparsity_config.get("format"))
        others = formats - {None, *COMPRESSED_FORMATS}
        variant = "with transforms" if scheme.transform_config else next(iter(others), None)
    if variant or method not in _READERS:
        name = f"{method} ({variant})" if variant else method
        raise Refusal(
            f"{folder.path / file}: weights quantised as {name} cannot be read, only AWQ, GPTQ, "
            f"FP8 and compressed-tensors. {REMEDY}"
        )
    return scheme


def check_flag(asked: str | None, scheme: Scheme | None, folder: Folder, record: Record) -> None:
    """A --quantize that names a format asks for a checkpoint that is stored so."""
    if asked not in METHODS_BY_FLAG:
        return
    method = scheme.quant_method if scheme else "unquantised"
    is_compressed_fp8 = scheme is not None and scheme.format == "float-quantized"
    if method not in METHODS_BY_FLAG[asked] and not (asked == "fp8" and is_compressed_fp8):
        raise Refusal(
            f"--quantize {asked} needs a checkpoint that is stored so, but the weights of {folder} "
            f"are {method}. Leave the flag out, or use --quantize int8 if memory is short."
        )
    value = f"{asked} only names the stored format; int8 is what saves memory"
    record.note("quantisation", value, "--quantize")


def gather(stored: Mapping[str, Stored], scheme: Scheme | None, record: Record) -> Tensors:
    """Replace each quantised module's tensors by one entry for its weight."""
    if scheme is None:
        return dict(stored)
    modules: dict[str, dict[str, Stored]] = {}
    for name, tensor in stored.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, {})[last] = tensor

    tensors: Tensors = {n: t for n, t in stored.items() if n.rpartition(".")[2] not in COMPANIONS}
    count, method = 0, scheme.quant_method
    for module, parts in modules.items():
        try:
            weight = _READERS[method](module, parts, scheme)
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            lacks = f"lacks its {error}" if isinstance(error, KeyError) else "has odd shapes"
            fault = f"{next(iter(parts.values())).path}: {module} {lacks} for {method}"
            raise Refusal(f"{fault}. Quantise the model again.") from None
        if weight:
            tensors[f"{module}.weight"] = weight
            count += 1
    for module, parts in modules.items():
        if "scales" in parts and "qweight" not in parts:
            _fold_activation_scales(tensors, module, parts["scales"])
    if count:
        value = f"{count} matrices stored as {method} are widened as they load"
        record.note("quantisation", f"{value}; activations are not quantised", "config.json")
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
    return Quantised(codes, "gptq", shape, scales, zeros, parts.get("g_idx"), bits, block, offset)


def _awq(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    if "qweight" not in parts:
        return None
    codes, scales = parts["qweight"], parts["scales"]
    shape = (8 * codes.shape[1], codes.shape[0])
    block = _block(shape, scales.shape[::-1], (1, scheme.group_size))
    return Quantised(codes, "awq", shape, scales, parts["qzeros"], bits=4, block=block)


def _fp8(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    if "weight" not in parts or not parts["weight"].dtype.startswith("float8"):
        return None
    codes, scales = parts["weight"], parts.get("weight_scale_inv") or parts["weight_scale"]
    block = _block(codes.shape, scales.shape, scheme.weight_block_size or (None, None))
    return Quantised(codes, "plain", codes.shape, scales, block=block)


def _compressed(module: str, parts: Parts, scheme: Scheme) -> Quantised | None:
    codes = parts.get("weight_packed") or parts.get("weight")
    if codes is None or not codes.dtype.startswith(("int", "float8")):
        return None
    weights, scales = _scheme_for(module, codes, scheme), parts["weight_scale"]
    is_packed = "weight_packed" in parts
    shape = (codes.shape[0], 32 * codes.shape[1] // weights.num_bits) if is_packed else codes.shape
    return Quantised(
        origin=codes,
        layout="packed" if is_packed else "plain",
        shape=shape,
        scales=scales,
        zeros=parts.get("weight_zero_point"),
        groups=parts.get("weight_g_idx"),
        bits=weights.num_bits,
        block=_block(shape, scales.shape, weights.block_structure or (None, weights.group_size)),
    )


def _scheme_for(module: str, codes: Stored, scheme: Scheme) -> _WeightScheme:
    """A target that names the module, in any spelling, beats one that names its class."""
    spellings = module, codes.name.rpartition(".")[0], module.replace(".", ".language_model.", 1)
    targets = {t: g.weights for g in scheme.config_groups.values() if g.weights for t in g.targets}
    for target, weights in targets.items():
        pattern = target[3:] if target.startswith("re:") else f"{re.escape(target)}$"
        if any(re.match(pattern, spelling) for spelling in spellings):
            return weights
    return targets.get("Linear") or next(iter(targets.values()), _WeightScheme())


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
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "compressed-tensors": _compressed,
}
