"""Where each tensor's values come from. These are only descriptions: reader.py follows them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
class Quantised:
    """A matrix whose values are (code - zero) x scale, with a scale for each block of them."""

    origin: Stored  # the codes
    layout: Literal["plain", "packed", "gptq", "awq"]
    shape: Shape
    scales: Stored
    zeros: Stored | None = None
    groups: Stored | None = None  # each input's column of scales, if they are not in order
    bits: int = 8
    block: tuple[int, int] = (1, 1)  # the outputs and inputs that share a scale
    zero_offset: int = 0  # added to each stored zero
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


Entry = Stored | Expert | Quantised | Merged | Patched
Tensors = dict[str, Entry]
