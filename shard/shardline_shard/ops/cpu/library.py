"""Load the compiled kernels, and declare their structures and functions to ctypes."""

import ctypes
from ctypes import Structure, c_float, c_int64, c_void_p
from enum import IntEnum
from importlib.util import find_spec

import torch

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
PACKED = 4  # how bfloat16 weights are held


class Kernel(IntEnum):
    LINEAR = 0
    ADD_NORM = 1
    ACTIVATE = 2
    ATTENTION = 3
    EMBED = 4


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class MatrixStruct(Structure):
    _fields_ = _fields(c_void_p, "panels scales bias kept kept_inputs kept_starts") + _fields(
        c_int64, "dtype depth columns"
    )


class StepStruct(Structure):
    _fields_ = _fields(c_void_p, "spans blocks rotations scores") + _fields(
        c_int64, "num_spans tokens rotated_pairs score_stride"
    )


class NormStruct(Structure):
    _fields_ = (
        _fields(c_void_p, "weight bias")
        + _fields(c_int64, "width centred")
        + _fields(c_float, "eps update_scale")
    )


class CacheStruct(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values")
        + _fields(NormStruct, "query_norm key_norm")
        + _fields(c_int64, "dtype num_blocks heads kv_heads head_dim rope window")
        + _fields(c_float, "scale soft_cap")
    )


class ActivationStruct(Structure):
    _fields_ = _fields(c_int64, "kind width gated")


class CallStruct(Structure):
    _fields_ = _fields(c_int64, "kernel rows") + _fields(c_void_p, "operand extra x out")


def supported_sets() -> list[str]:
    """The instruction sets that this CPU runs, best first. ATEN_CPU_CAPABILITY can lower them."""
    sets = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    return sets.get(torch.backends.cpu.get_cpu_capability(), [])


def library_path(instruction_set: str) -> str | None:
    """None if the package was installed without a compiler."""
    spec = find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


def load_library(path: str) -> ctypes.CDLL:
    # torch is imported by now, so the library binds to torch's OpenMP runtime and shares its
    # threads. Two pools spinning on the same cores would slow both.
    library = ctypes.CDLL(path)
    library.run.argtypes, library.run.restype = [c_void_p, c_int64, c_int64], None
    library.pack_panels.argtypes, library.pack_panels.restype = [c_void_p] * 3 + [c_int64] * 3, None
    return library
