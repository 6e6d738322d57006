"""Read how a checkpoint says that it is quantised, and refuse by name what cannot be read."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.record import Record
from shardline_shard.model.config import Count

REMEDY = "Give the unquantised model, with --quantize int8 or int4 if memory is short."
# Each method that is read, and those of its variants that are.
VARIANTS = {
    "awq": "gemm",
    "gptq": "gptq gptq_v2",
    "fp8": "",
    "fbgemm-fp8": "",
    "compressed-tensors": "pack-quantized int-quantized float-quantized naive-quantized dense "
    "mixed-precision nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized",
    "mxfp4": "",
    "modelopt": "fp8 fp8_per_channel_per_token nvfp4 w4a16_nvfp4 mixed_precision",
    "bitsandbytes": "",
}
OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# Marlin is a kernel for GPTQ's and AWQ's weights. Those saved in its own packing are refused.
METHODS_BY_FLAG = {
    "awq": ("awq",),
    "gptq": ("gptq",),
    "marlin": ("gptq", "awq"),
    "fp8": ("fp8", "fbgemm-fp8"),
    "compressed-tensors": ("compressed-tensors",),
}


class WeightScheme(msgspec.Struct):
    num_bits: Count = 8
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: WeightScheme | None = None
    format: str | None = None


class _Algorithm(msgspec.Struct):
    """ModelOpt's."""

    quant_algo: str | None = None
    quantized_layers: "dict[str, _Algorithm]" = {}


class Scheme(_Algorithm):
    """A `quantization_config`."""

    quant_method: str = "an unnamed method"
    version: Any = "gemm"
    format: str | None = None
    checkpoint_format: str | None = None
    is_marlin_format: bool = False
    group_size: int | None = None
    desc_act: bool = True
    weight_block_size: tuple[Count, Count] | None = None
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}
    quantization: _Algorithm | None = None
    load_in_8bit: bool = False

    @property
    def variants(self) -> list[object]:
        match self.quant_method:
            case "awq":
                return [self.version]
            case "gptq":
                return [
                    "marlin" if self.is_marlin_format else self.checkpoint_format or self.format
                ]
            case "compressed-tensors":
                formats = (group.format for group in self.config_groups.values())
                transforms = "with transforms" if self.transform_config else None
                return [transforms, self.format, *formats, self.sparsity_config.get("format")]
            case "modelopt":
                own = self.quantization or self
                return [each.quant_algo for each in (own, *own.quantized_layers.values())]
        return ["8 bits"] * self.load_in_8bit


def read_scheme(folder: Folder, config: Mapping[str, Any]) -> Scheme | None:
    """Refuses a format that is not read, before any weights are fetched."""
    file, raw = "config.json", config.get("quantization_config") or config.get("compression_config")
    for own_file, method in OWN_FILES.items():
        if not raw and own_file in folder.names:
            file, raw = own_file, {"quant_method": method} | folder.read_json(own_file)
    if not raw:
        return None
    scheme = convert(stated(convert(raw, dict[str, Any], file)), Scheme, folder.path / file)
    method = scheme.quant_method = scheme.quant_method.lower().replace("_", "-")
    known = VARIANTS.get(method, "").split()
    variant = next((v for v in scheme.variants if v and str(v).lower() not in known), None)
    if variant or method not in VARIANTS:
        name = f"{method} ({variant})" if variant else method
        raise Refusal(
            f"{folder.path / file}: weights quantised as {name} cannot be read, only AWQ, GPTQ, "
            f"FP8, compressed-tensors, MXFP4, NVFP4 and 4-bit bitsandbytes. {REMEDY}"
        )
    return scheme


def check_flag(asked: str | None, scheme: Scheme | None, folder: Folder, record: Record) -> None:
    """A --quantize that names a format asks for a checkpoint that is stored so."""
    if asked not in METHODS_BY_FLAG:
        return
    method = scheme.quant_method if scheme else "unquantised"
    is_other_fp8 = scheme and {"float-quantized", "FP8"} & {*map(str, scheme.variants)}
    if method not in METHODS_BY_FLAG[asked] and not (asked == "fp8" and is_other_fp8):
        raise Refusal(
            f"--quantize {asked} needs a checkpoint that is stored so, but the weights of {folder} "
            f"are {method}. Leave the flag out, or use --quantize int8 if memory is short."
        )
    record.note("quantisation", f"{asked} only names the stored format", "--quantize")
