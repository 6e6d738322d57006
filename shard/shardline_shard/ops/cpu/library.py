"""Load the compiled kernels, and declare their structures and functions to ctypes."""

import ctypes
import platform
from ctypes import Structure, c_float, c_int64, c_uint8, c_void_p
from enum import IntEnum
from importlib.util import find_spec

import torch

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 5}
CODED = {4: 3, 8: 4}  # by the bits of a code
PACKED = 6  # how bfloat16 weights are held
INT4 = 7  # nibbles that are multiplied as whole numbers


class Kernel(IntEnum):
    LINEAR, GROUPED_LINEAR, LINEAR_BY_HEAD, ADD_GROUPED = range(4)
    ATTENTION, CONVOLVE, DELTA_RULE, PACK, ROUTE, MEAN_SQUARES = range(4, 10)
    EMBED, ADD, ADD_NORM, ACTIVATE, GATE, WEIGHTED_SUM = range(10, 16)
    AFFINE, COLUMNS, JOIN, WIDE_NORM = range(16, 20)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def checked(
    x: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """`x`, or a contiguous copy of it. The kernels see only its address."""
    if x.dtype is not dtype or x.shape != shape or not x.is_cpu:
        raise ValueError(
            f"A CPU kernel takes {dtype} {list(shape)} here, "
            f"and was given {x.dtype} {list(x.shape)} on {x.device}."
        )
    return x if x.is_contiguous() else x.contiguous()


def shape_of(x: torch.Tensor, multiple: int = 1) -> tuple[int, int]:
    """Its rows, and their width, which must be some `multiple`."""
    shape = x.shape
    if len(shape) != 2 or not (multiple and shape[1]) or shape[1] % multiple:
        raise ValueError(f"A CPU kernel takes [rows, n x {multiple}] here, not {list(shape)}.")
    return shape[0], shape[1]


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CodingStruct(Structure):
    _fields_ = (
        fields(c_void_p, "zeros gains groups")
        + fields(c_int64, "scale_type num_groups group_bits shift mask")
        + fields(c_float, "unit middle")
        + fields(c_float * 16, "table")
        + fields(c_uint8 * 32, "wholes")
    )


class MatrixStruct(Structure):
    _fields_ = (
        fields(c_void_p, "panels scales bias kept kept_inputs kept_starts")
        + fields(c_int64, "dtype depth columns entries")
        + fields(CodingStruct, "coding")
        + fields(c_void_p, "bands")
    )


class NormStruct(Structure):
    _fields_ = (
        fields(c_void_p, "weight bias")
        + fields(c_int64, "width centred")
        + fields(c_float, "eps update_scale")
    )


class WideNormStruct(Structure):
    _fields_ = (
        fields(c_void_p, "weight of") + fields(c_int64, "heads dim groups") + fields(c_float, "eps")
    )


class AffineStruct(Structure):
    _fields_ = fields(c_void_p, "scale shifts")


class RoutingStruct(Structure):
    _fields_ = (
        fields(c_void_p, "bias gains")
        + fields(c_int64, "experts renormalise sigmoid groups chosen_groups")
        + fields(c_float, "scale")
    )


class CacheStruct(Structure):
    _fields_ = (
        fields(c_void_p, "keys values sinks")
        + fields(NormStruct, "query_norm key_norm value_norm")
        + fields(c_int64, "dtype num_blocks heads kv_heads head_dim latent all_heads")
        + fields(c_int64, "table rope pairs adjacent window growth_period")
        + fields(c_float, "scale soft_cap growth")
    )


class CallStruct(Structure):
    _fields_ = fields(c_int64, "kernel rows width count option") + fields(
        c_void_p, "operand x y scratch out"
    )


def supported_sets() -> list[str]:
    """The instruction sets that this CPU runs, best first. ATEN_CPU_CAPABILITY can lower them."""
    if platform.machine() == "aarch64":
        return ["neon"]
    sets = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    return sets.get(torch.backends.cpu.get_cpu_capability(), [])


def library_path(instruction_set: str) -> str | None:
    """None if the package was installed without a compiler."""
    spec = find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


def load_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    # Two pools of threads on the same cores would slow both. Each OpenMP runtime has this call.
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    c_void_p.in_dll(library, "parallel").value = ctypes.cast(parallel, c_void_p).value
    library.run.argtypes, library.run.restype = [c_void_p, c_int64, c_void_p, c_int64], None
    library.rounded_width.argtypes = library.attention_scratch.argtypes = [c_void_p]
    library.grouped_scratch.argtypes = [c_void_p, c_int64, c_int64, c_int64]
    library.rounded_width.restype = library.grouped_scratch.restype = c_int64
    library.attention_scratch.restype = c_int64
    return library
