"""Store a matrix in panels, as kernels/panel.h and kernels/matrix.h lay them out."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.ops import rounding
from shardline_shard.ops.codes import Codes, floats, from_nibbles, placed, to_nibbles
from shardline_shard.ops.cpu.library import (
    CODED,
    DTYPE_CODES,
    INT4,
    PACKED,
    CallStruct,
    Kernel,
    MatrixStruct,
    address,
)
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.interface import Parts
from shardline_shard.ops.packing import INT8, TABLES, Packing

UNIT_ROWS = 4  # as in kernels/matrix.h
# How kernels/coding.h reads a byte: its shift, mask, unit and middle.
AS_FLOAT16 = {"int8": (0, 0x00FF, 2**24, 128), "e4m3": (7, 0xBF80, 2**8, 0)}
# A table's largest as a whole number. The FP4s' are then exact, and a group's sum fits in int32.
TABLE_PEAK = 192 * 41

Size = tuple[int, int, int]  # panels, the columns of each, and inputs
Stretches = Iterator[tuple[slice, Tensor]]  # which panels, and their [panels, columns, inputs]


@dataclass(frozen=True)
class Matrix:
    struct: MatrixStruct
    memory: list[Tensor | None]  # what the struct points into
    outputs: int  # of each entry, if it is a stack
    inputs: int
    rounded_width: int  # the scratch that a row of x needs

    def write(self, first: int, entries: Tensor) -> None:
        """[count, outputs, inputs], into a blank stack."""
        panels, *_, bands = self.memory
        assert panels is not None and bands is not None  # noqa: PT018
        width, each = panels.shape[2], len(panels) // self.struct.entries
        padded = F.pad(entries, (0, 0, 0, each * width - self.outputs))
        rows = padded.reshape(-1, width, self.inputs).mT
        own, is_used = slice(first * each, first * each + len(rows)), rows.any(2).byte()
        panels[own, : self.inputs, :, 0] = rows
        bands[own, 0] = start = is_used.argmax(1)
        bands[own, 1] = (self.inputs - is_used.flip(1).argmax(1) - start) * is_used.amax(1)

    def exchange(self, other: "Matrix") -> None:
        ours, theirs = bytes(self.struct), bytes(other.struct)
        ctypes.memmove(ctypes.byref(self.struct), theirs, len(theirs))
        ctypes.memmove(ctypes.byref(other.struct), ours, len(ours))
        self.memory[:], other.memory[:] = [*other.memory], [*self.memory]


class Store:
    def __init__(self, library: ctypes.CDLL, threads: int, *, rounds_inputs: bool) -> None:
        self._rounds_inputs = rounds_inputs
        self._library = library
        self._threads = threads
        self._arena = Arena()

    def matrix(
        self,
        parts: Parts,
        shape: tuple[int, int],
        bias: Tensor | None,
        form: torch.dtype | Packing,
        entries: int,
    ) -> Matrix:
        (outputs, left), inputs = divmod(shape[0], entries), shape[1]
        if left or 0 in shape:
            raise ValueError(f"A shape of {shape} is not that of {entries} equal matrices.")
        width = self._library.panel_width()
        padding = -outputs % width
        if bias is not None:
            bias = F.pad(bias.float().reshape(entries, outputs), (0, padding)).contiguous()
        struct = MatrixStruct(0, 0, address(bias), 0, 0, 0, 0, inputs, outputs, entries)
        size = entries * (outputs + padding) // width, width, inputs
        panels = _whole_panels(floats(parts), shape, outputs, width)
        if isinstance(form, Packing):
            memory = self._coded(struct, placed(parts, shape, form), size, form)
        elif form == torch.bfloat16:
            memory = self._packed(struct, panels, size)
        else:
            memory = self._unpacked(struct, panels, size, form)
        rounded_width = self._library.rounded_width(ctypes.byref(struct))
        return Matrix(struct, [*memory, bias], outputs, inputs, rounded_width)

    def blank(self, entries: int, shape: tuple[int, int], dtype: torch.dtype) -> Matrix:
        """bfloat16 would be packed, and a packed matrix cannot be changed in part."""
        form = torch.float16 if dtype == torch.bfloat16 else dtype
        parts, whole = [torch.zeros(shape)] * entries, (entries * shape[0], shape[1])
        stack = self.matrix(parts, whole, None, form, entries)
        num_panels = entries * -(-shape[0] // self._library.panel_width())
        stack.memory.append(bands := torch.zeros(num_panels, 2, dtype=torch.int32))
        stack.struct.bands = address(bands)
        return stack

    def _unpacked(
        self, struct: MatrixStruct, stretches: Stretches, size: Size, dtype: torch.dtype
    ) -> tuple[Tensor | None, ...]:
        (count, width, inputs), is_int8 = size, dtype == torch.int8
        together = 1 + is_int8  # inputs of a column that lie side by side
        padding = -inputs % (UNIT_ROWS * together)
        values = self._arena.zeros((count, (inputs + padding) // together, width, together), dtype)
        scales = None
        if is_int8:
            scales = self._arena.zeros((count, INT8.num_groups(inputs), width), torch.float32)
        for own, panels in stretches:
            if scales is not None:
                codes, own_scales, *_ = rounding.rounded(panels.flatten(0, 1))
                scales[own] = own_scales.unflatten(0, (-1, width)).mT
                panels = codes.unflatten(0, (-1, width))
            panels = F.pad(panels, (0, padding)) if padding else panels
            values[own] = panels.unflatten(2, (-1, together)).transpose(1, 2)
        struct.dtype, struct.panels, struct.scales = (
            DTYPE_CODES[dtype],
            *map(address, (values, scales)),
        )
        return values, scales

    def _coded(
        self,
        struct: MatrixStruct,
        parts: Iterator[tuple[slice, Codes]],
        size: Size,
        packing: Packing,
    ) -> tuple[Tensor | None, ...]:
        """As in kernels/coding.h. The codes, scales, zeros and gains each have panels."""
        (count, width, inputs), own, is_int8 = size, struct.coding, packing.kind == "int8"
        is_whole = self._rounds_inputs and packing.bits == 4 and not packing.listed

        def in_units(values: Tensor) -> Tensor:
            if is_whole:
                codes = from_nibbles(F.pad(values, (0, -values.shape[1] % 4)))
                evens_first = codes.unflatten(1, (-1, 4, 2)).mT.flatten(1)
                return to_nibbles(evens_first).contiguous().view(torch.int32)
            if packing.bits == 8:
                return F.pad(values ^ -128 if is_int8 else values, (0, -inputs % UNIT_ROWS))
            return F.pad(values, (0, values.shape[1] % 2)).contiguous().view(torch.int16)

        like = Codes.blank(1, inputs, packing)
        [(_, like)] = placed([like], (1, inputs), packing)
        like = like._replace(values=in_units(like.values))
        held = like.map(lambda each: self._arena.zeros((count, each.shape[1], width), each.dtype))
        groups = torch.zeros(struct.entries, inputs, dtype=torch.int32) if packing.listed else None
        for rows, part in parts:
            entry, first = divmod(rows.start, struct.columns)
            places = first + torch.arange(len(part.values))
            panels, columns = entry * count // struct.entries + places // width, places % width
            paired = columns % (width // 2) * 2 + columns // (width // 2)
            for whole, each in zip(held[:4], (in_units(part.values), *part[1:4]), strict=True):
                if whole is not None and each is not None:
                    is_paired = whole.dtype in (torch.bfloat16, torch.int16)
                    whole[panels, :, paired if is_paired else columns] = each.to(whole.dtype)
            if groups is not None and part.groups is not None:
                if not 0 <= part.groups.min() <= part.groups.max() < packing.listed:
                    raise ValueError(f"An input is in none of the {packing.listed} groups.")
                groups[entry] = part.groups

        memory = *held[:4], groups
        struct.dtype = CODED[packing.bits]
        struct.panels, struct.scales, own.zeros, own.gains, own.groups = map(address, memory)
        own.scale_type, own.num_groups = DTYPE_CODES[held.scales.dtype], held.scales.shape[1]
        own.group_bits, own.table = packing.group.bit_length() - 1, TABLES.get(packing.kind, ())
        own.shift, own.mask, own.unit, own.middle = AS_FLOAT16.get(packing.kind, (0, 0, 1, 0))
        if is_whole:
            struct.dtype, own.middle = INT4, 8 * (packing.kind == "int4")
        if is_whole and packing.kind != "int4":
            own.unit = max(own.table) / TABLE_PEAK
            wholes = [round(value / own.unit) for value in own.table]
            own.wholes = tuple(each >> shift & 255 for shift in (0, 8) for each in wholes)
        return memory

    def _packed(
        self, struct: MatrixStruct, stretches: Stretches, size: Size
    ) -> tuple[Tensor | None, ...]:
        """As in kernels/packing.h."""
        count, width, inputs = size
        column_bytes = (inputs + -inputs % (2 * UNIT_ROWS)) * 3 // 2
        values = self._arena.zeros((count, width, column_bytes), torch.uint8)
        scales = self._arena.zeros((count, width, INT8.num_groups(inputs)), torch.bfloat16)
        struct.dtype, struct.panels, struct.scales = PACKED, address(values), address(scales)
        kept, kept_inputs, counts = [], [], [torch.zeros(1, dtype=torch.long)]
        for own, stretch in stretches:
            panels = stretch.bfloat16().contiguous()
            is_left_out = torch.zeros(len(panels), inputs, dtype=torch.bool)
            addresses = ctypes.addressof(struct), address(panels), 0, 0, address(is_left_out)
            call = CallStruct(Kernel.PACK, len(panels), 0, 0, own.start, *addresses)
            self._library.run(ctypes.byref(call), 1, None, self._threads)
            panel, own_inputs = is_left_out.nonzero(as_tuple=True)
            kept.append(panels[panel, :, own_inputs])
            kept_inputs.append(own_inputs.int())
            counts.append(panel.bincount(minlength=len(panels)))
        # In a row of a bfloat16 panel, the columns of its two halves alternate.
        rows = torch.cat(kept).unflatten(1, (2, width // 2)).transpose(1, 2).contiguous()
        apart = rows, torch.cat(kept_inputs), torch.cat(counts).cumsum(0)
        struct.kept, struct.kept_inputs, struct.kept_starts = map(address, apart)
        return values, scales, *apart


def _whole_panels(
    parts: Iterable[Tensor], shape: tuple[int, int], outputs: int, width: int
) -> Stretches:
    """An entry has `outputs` rows, and zeros fill up its last panel."""
    waiting: list[Tensor] = []  # the first rows of a panel
    num_rows = end = 0
    for part in parts:
        if part.shape[1:] != shape[1:] or num_rows + len(part) > shape[0]:
            raise ValueError(f"{list(part.shape)} does not fit at row {num_rows} of {shape}.")
        while len(part):
            count = min(len(part), outputs - num_rows % outputs)
            missing = width - sum(map(len, waiting))
            count = min(count, missing) if waiting or count < width else count - count % width
            rows, part, num_rows = part[:count], part[count:], num_rows + count
            if waiting or count < width:
                waiting.append(rows.clone())  # a source may use its memory again
                if count < missing and num_rows % outputs:
                    continue
                rows, waiting = F.pad(torch.cat(waiting), (0, 0, 0, missing - count)), []
            yield slice(end, end := end + len(rows) // width), rows.unflatten(0, (-1, width))
    if num_rows < shape[0]:
        raise ValueError(f"Only {num_rows} rows were given for a matrix of {shape}.")
