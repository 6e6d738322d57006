"""Compile the CPU kernels. Everything else about the package is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("shard/shardline_shard/ops/cpu/kernels")
INSTRUCTION_SETS = {"avx2": [], "avx512": ["-mavx512f", "-mavx512bw"]}
FLAGS = [
    *("-O3", "-g0", "-fopenmp", "-mavx2", "-mfma", "-mf16c"),
    "-ffp-contract=off",  # or one path of a sum could be rounded differently from another
    "-fno-tree-loop-im",  # with this pass, GCC copies every sum twice in the innermost loop
]

libraries = [
    Extension(
        f"shardline_shard.ops.cpu._{name}",
        sources=[str(KERNELS / f"{name}.c")],
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        py_limited_api=True,  # loaded through ctypes, so one build fits every Python
        optional=True,  # without a compiler the shard runs plain torch
    )
    for name, flags in INSTRUCTION_SETS.items()
]

setup(
    ext_modules=libraries if platform.machine() == "x86_64" else [],
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"parallel": 2}},
)
