"""How a weight is declared: which stored tensors make it, and what part of them a rank holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.family import Family
from shardline_shard.ops.packing import INT8, Packing


class Form(Enum):
    MATRIX = auto()
    NORM = auto()
    WIDE_NORM = auto()
    VECTOR = auto()  # a few float32 values for each output


@dataclass(frozen=True)
class Weight:
    modules: Mapping[str, int]  # of the checkpoint, and each one's outputs
    rows: tuple[tuple[str, Run], ...]  # the outputs that the rank stacks
    stored_row: tuple[int, ...] = ()  # the shape of one output: a matrix's is (inputs,)
    form: Form = Form.MATRIX
    columns: Run | None = None  # the rank's inputs, if the ranks each compute a part of every sum
    has_bias: bool = False
    transposed: bool = False
    delicate: bool = False  # small, and too sensitive to quantise
    is_split: bool = True  # otherwise every rank holds it whole
    stacked: int = 0  # its rows are those of so many experts in turn
    suffix: str = ".weight"  # after a module's name
    by_head: bool = False  # a stack for `linear_by_head`
    flipped: bool = False  # each of that stack's runs is stored [inputs, outputs]
    packing: Packing | None = None
    lora_rank: int = 0  # of a merged adapter's factors, which are held beside the codes
    # For all but a matrix. One with no module is zeros before them.
    offset: float = 0.0
    gain: float = 1.0  # after the offset
    eps: float | None = None  # of a norm, if it is not the model's
    heads: tuple[tuple[int, float], ...] = ()  # as in `WideNorm`, with the number of groups
    num_groups: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """Of what the rank holds."""
        if self.flipped:
            return self.stacked * self.stored_row[0], self.rows[0][1].size
        inputs = self.columns.size if self.columns else (1, *self.stored_row)[-1]
        return sum(run.size for _, run in self.rows), inputs

    @property
    def entries(self) -> list[tuple[tuple[str, Run], ...]]:
        """The rows of each matrix in the stack, or of the only one."""
        count = len(self.rows) // (self.stacked or 1)
        return [self.rows[at : at + count] for at in range(0, len(self.rows), count)]

    def stored_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs in self.modules.items():
            shape = outputs, *self.stored_row
            yield module + self.suffix, shape[::-1] if self.transposed else shape
            if self.has_bias:
                yield f"{module}.bias", (outputs,)

    def loaded_bytes(self, value_bytes: int, int8: bool) -> int:
        (outputs, inputs), entries = self.shape, self.stacked or 1
        size = outputs * inputs * (value_bytes if self.form is Form.MATRIX else 4)
        if packing := self.packing or (INT8 if int8 and not self.delicate else None):
            size = packing.num_bytes(outputs, inputs, entries)
        factors = self.lora_rank * (outputs + entries * inputs) * value_bytes
        return size + factors + 4 * outputs * self.has_bias


class Part(NamedTuple):
    """Some of a module's outputs."""

    module: str
    outputs: int  # of the whole module
    runs: Sequence[Run]


def by_head(heads: Run, width: int, start_of: Callable[[int], int]) -> list[Run]:
    """The outputs of these heads, where each lies apart from the next."""
    starts = map(start_of, range(heads.start, heads.stop))
    return [*(Run(at, at + width, width) for at in starts), Run(0, 0, heads.padding * width)]


def stack(one: Weight, count: int) -> Weight:
    """So many weights like this one, whose modules have {} in place of their number."""
    modules = {module.format(i): n for i in range(count) for module, n in one.modules.items()}
    rows = tuple((module.format(i), run) for i in range(count) for module, run in one.rows)
    return replace(one, modules=modules, rows=rows, stacked=count)


@dataclass(frozen=True)
class Site:
    """Where a layer declares its weights. Modules are named from `prefix` on."""

    family: Family
    hidden_size: int
    share: Share
    prefix: str

    def within(self, prefix: str) -> "Site":
        return replace(self, prefix=self.prefix + prefix)

    def of_width(self, width: int) -> "Site":
        """For products that read or write something narrower than the residual stream."""
        return replace(self, hidden_size=width)

    def column_parallel(self, parts: Sequence[Part], bias: bool = False) -> Weight:
        """One product from the residual stream, whose outputs the ranks divide."""
        modules = {self.prefix + part.module: part.outputs for part in parts}
        rows = tuple((self.prefix + part.module, run) for part in parts for run in part.runs)
        transposed = self.family.transposed
        return Weight(modules, rows, (self.hidden_size,), has_bias=bias, transposed=transposed)

    def row_parallel(self, module: str, inputs: int, columns: Run, bias: bool = False) -> Weight:
        """A product back to the residual stream, whose inputs the ranks divide."""
        whole = Part(module, self.hidden_size, [Run.whole(self.hidden_size)])
        return replace(self.column_parallel([whole], bias), stored_row=(inputs,), columns=columns)

    def copied(self, module: str, outputs: int, bias: bool = False) -> Weight:
        """A product that every rank computes whole, for its own heads."""
        return self.column_parallel([Part(module, outputs, [Run.whole(outputs)])], bias)

    def replicated(self, module: str, outputs: int, bias: bool = False) -> Weight:
        """A small matrix, whose result is the same on all ranks."""
        weight = self.copied(module, outputs, bias)
        return replace(weight, transposed=False, delicate=True, is_split=False)

    def norm(self, module: str, width: int) -> Weight:
        """It scales by the stored weight, plus the family's offset."""
        weight = self.replicated(module, width, self.family.layer_norm)
        return replace(weight, stored_row=(), form=Form.NORM, offset=self.family.norm_offset)

    def unweighted_norm(self, width: int) -> Weight:
        return replace(self.norm("", width), modules={}, rows=(("", Run(0, 0, width)),), offset=1)

    def wide_norm(
        self, parts: Sequence[Part], heads: Sequence[tuple[int, float]], num_groups: int
    ) -> Weight:
        weight = replace(self.column_parallel(parts), stored_row=(), delicate=True)
        return replace(weight, form=Form.WIDE_NORM, heads=tuple(heads), num_groups=num_groups)

    def whole_vector(self, tensor: str, length: int) -> Weight:
        return replace(self.vector(Part(tensor, length, [Run.whole(length)])), is_split=False)

    def vector(self, tensor: Part, stored_row: tuple[int, ...] = ()) -> Weight:
        """`tensor` has the whole name of one, and not a module's."""
        weight = self.column_parallel([tensor])
        return replace(weight, stored_row=stored_row, form=Form.VECTOR, delicate=True, suffix="")


def fused(modules: Sequence[str], parts: Sequence[tuple[int, Run]]) -> list[Part]:
    """Each part is its stored outputs and the rank's run of them. One module may store them all."""
    if len(modules) > 1:
        return [Part(m, count, [run]) for m, (count, run) in zip(modules, parts, strict=True)]
    runs, end = [], 0
    for count, run in parts:
        runs.append(run.after(end))
        end += count
    return [Part(modules[0], end, runs)]
