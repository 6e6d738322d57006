"""Load the compiled kernels, and declare their structures and functions to ctypes."""

import ctypes
from ctypes import Structure, c_float, c_int64, c_void_p
from importlib.util import find_spec

import torch

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class MatrixStruct(Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int64, "dtype depth columns")


class StepStruct(Structure):
    _fields_ = _fields(c_void_p, "spans blocks cos sin scores") + _fields(
        c_int64, "num_spans score_stride threads"
    )


class CacheStruct(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values")
        + _fields(c_int64, "dtype num_blocks heads kv_heads head_dim")
        + _fields(c_float, "scale")
    )


_SIGNATURES = {
    "linear": [c_void_p] * 3 + [c_int64] * 2,
    "add_norm": [c_void_p] * 5 + [c_int64] * 3 + [c_float, c_int64],
    "activate": [c_void_p] * 2 + [c_int64] * 5,
    "attention": [c_void_p] * 4,
}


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
    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, None
    return library
