"""Compile the CPU kernels. Everything else about the package is in pyproject.toml."""

import platform
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("shard/shardline_shard/ops/cpu/kernels")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "x86_64": {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw"]},
    "aarch64": {"neon": []},
}
# Without the last, one path of a sum could be rounded differently from another.
FLAGS = ["-O3", "-g0", "-ffp-contract=off"]

libraries = [
    Extension(
        f"shardline_shard.ops.cpu._{name}",
        sources=[str(KERNELS / f"{name}.c")],
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=FLAGS + flags,
        libraries=["m"],
        py_limited_api=True,  # loaded through ctypes, so one build fits every Python
        optional=True,  # without a compiler the shard runs plain torch
    )
    for name, flags in INSTRUCTION_SETS.get(platform.machine(), {}).items()
]


class Build(build_ext):
    def build_extensions(self) -> None:
        said = subprocess.getoutput(shlex.join([*self.compiler.compiler_so, "--version"]))
        if (
            "Free Software Foundation" in said
        ):  # or GCC copies every sum twice in the innermost loop
            self.compiler.compiler_so.append("-fno-tree-loop-im")
        super().build_extensions()


setup(
    ext_modules=libraries,
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"parallel": 2}},
)
