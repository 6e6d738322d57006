"""The one form in which quantised weights reach a device. This imports no torch.

A weight is (what its code stands for - its group's zero) x its group's scale x its output's gain.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["int4", "nf4", "fp4", "e2m1", "int8", "e4m3"]


def _signed(*sizes: float) -> tuple[float, ...]:
    return *sizes, *(-size for size in sizes)


# What each 4-bit code stands for. An 8-bit one is the number that its kind names.
TABLES: dict[Kind, tuple[float, ...]] = {
    "int4": tuple(range(-8, 8)),
    "nf4": (
        *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302),
        *(-0.0910500363, 0.0, 0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417),
        *(0.4407098293, 0.5626170039, 0.7229568362, 1.0),
    ),
    "fp4": _signed(*(size / 12 for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))),  # bitsandbytes'
    "e2m1": _signed(0, 0.5, 1, 1.5, 2, 3, 4, 6),  # MXFP4's and NVFP4's
}
LEAST_GROUP = 16
WHOLE_ROW = 2**30  # as a group


@dataclass(frozen=True)
class Packing:
    kind: Kind
    group: int  # neighbouring inputs with one scale: for a device a power of two, unless `listed`
    scale_dtype: str
    has_zeros: bool = False  # which are bfloat16
    has_gains: bool = False  # which are float32
    listed: int = 0  # there are so many groups, and each input's is listed as an int32

    @property
    def bits(self) -> int:
        return 4 if self.kind in TABLES else 8

    def num_groups(self, inputs: int) -> int:
        return self.listed or -(-inputs // self.group)

    def num_bytes(self, outputs: int, inputs: int, entries: int = 1) -> int:
        group = (4 if self.scale_dtype == "float32" else 2) + 2 * self.has_zeros
        row = inputs * self.bits // 8 + self.num_groups(inputs) * group + 4 * self.has_gains
        return outputs * row + 4 * entries * inputs * bool(self.listed)


INT8 = Packing("int8", 64, "float32")  # what a device rounds to by itself; as in the CPU kernels
