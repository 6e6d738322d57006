"""Where each tensor's values come from. These are only descriptions: reader.py follows them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardline_shard.ops.packing import Kind, Packing

Shape = tuple[int, ...]
FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: Shape
    dtype: str  # torch's name for it

    @property
    def origin(self) -> "Stored":
        return self


@dataclass(frozen=True)
class Cut:
    """Some rows and columns of a stored matrix."""

    origin: Stored
    rows: range
    columns: range

    @property
    def shape(self) -> Shape:
        return len(self.rows), len(self.columns)


@dataclass(frozen=True)
class Extras:
    """What else bitsandbytes keeps of a matrix."""

    state: Stored  # JSON
    # If the scales are codes too: what each stands for, and a scale for each block of them.
    table: Stored | None
    scales: Stored | None


@dataclass(frozen=True)
class Quantised:
    """A matrix of codes, with a scale for each block of them. See ops/packing.py."""

    origin: Stored  # the codes
    layout: Literal["plain", "packed", "nibbles", "gptq", "awq", "bitsandbytes"]
    kind: Kind | None  # None for numbers that no device takes
    shape: Shape
    scales: Stored  # if uint8, and not bitsandbytes', each is 127 more than a power of two
    block: tuple[int, int]  # the outputs and inputs that share a scale
    zeros: Stored | None = None
    groups: Stored | None = None  # each input's column of scales
    is_reordered: bool = False  # those are not expected to be in order
    bits: int = 8
    zero_offset: int = 0  # added to each stored zero
    gain: Stored | None = None  # one number for the whole matrix
    gain_power: int = 1
    extras: Extras | None = None
    input_divisors: Stored | None = None  # what the activation before it should be divided by


@dataclass(frozen=True)
class Expert:
    """Rows of one expert's matrix, from tensors that hold all the experts."""

    fused: Stored | Quantised  # if quantised, with the shape and blocks of one expert
    index: int
    transposed: bool  # they are stored [experts, inputs, outputs]
    rows: range
    shape: Shape

    @property
    def origin(self) -> Stored:
        return self.fused.origin


@dataclass(frozen=True)
class _Changed:
    """Another entry with some of its values changed."""

    base: "Entry"

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def origin(self) -> Stored:
        return self.base.origin


@dataclass(frozen=True)
class Merged(_Changed):
    """base + scale x up @ down, and then each output scaled to its `magnitude` if there is one."""

    down: Stored | Cut  # [rank, inputs]
    up: Stored | Cut | None  # [outputs, rank]; without it, `down` is a bias to add
    scale: float
    transposed: bool = False  # the base is stored [inputs, outputs]
    magnitude: Stored | None = None


@dataclass(frozen=True)
class Patched(_Changed):
    """A matrix with some of its rows replaced."""

    row_ids: tuple[int, ...]
    rows: Stored


@dataclass(frozen=True)
class Rounded(_Changed):
    """A matrix as --quantize makes it, so that the self-check's reference has the same weights."""

    packing: Packing
    spared: tuple[range, ...] = ()  # rows that a delicate weight reads


@dataclass(frozen=True)
class Transposed(_Changed):
    @property
    def shape(self) -> Shape:
        return self.base.shape[::-1]


Entry = Stored | Expert | Quantised | Merged | Patched | Rounded | Transposed
Tensors = dict[str, Entry]
