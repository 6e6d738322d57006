"""Read tensors' values, a bounded stretch at a time, as their entries describe."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import (
    Cut,
    Entry,
    Expert,
    Merged,
    Patched,
    Quantised,
    Rounded,
    Stored,
    Transposed,
)
from shardline_shard.checkpoint.headers import unpickle
from shardline_shard.checkpoint.unmapped import MAY_MAP, open_unmapped
from shardline_shard.checkpoint.unpacking import Load, groups_of, unpack
from shardline_shard.ops import rounding
from shardline_shard.ops.codes import Codes

ALL = slice(None)
STRETCH_VALUES = 2**21
# Files are mapped, and their pages count as our memory until they are closed.
VALUES_BETWEEN_CLOSES = 2**25


class Reader:
    def __init__(self, tensors: Mapping[str, Entry], dtype: torch.dtype) -> None:
        """`dtype` is what the values must fit in."""
        self.tensors = tensors
        self.dtype = dtype
        self._open_files: dict[Path, Callable[[str], Tensor]] = {}
        self._num_values_read = 0

    def stretches(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Iterator[Tensor]:
        """The named tensor or a part of it, a few rows at a time. Refuses non-finite values."""
        entry = self.tensors[name]
        for values in self.raw(name, rows):
            if not entry.shape:
                yield values
            elif (values := values[..., columns]).numel():
                self._check(values, f"{entry.origin.path}: {name}")
                yield values

    def raw(self, name: str, rows: slice = ALL) -> Iterator[Tensor]:
        """The same stretches, whatever they hold."""
        entry = self.tensors[name]
        if not entry.shape:
            yield self._load(entry.origin)
            return
        for start, end in self._steps(entry.shape, rows):
            yield self._rows(entry, start, end)

    def codes(self, name: str, outputs: slice) -> Iterator[Codes]:
        """Of a matrix that packings.py found packed, without any merged LoRA's factors."""
        entry = self.tensors[name]
        gain = self.factors(name)[2] if isinstance(entry, Merged) and entry.magnitude else None
        for start, end in self._steps((inner := _coded(entry)).shape, outputs):
            codes = self._codes(inner, start, end)
            if gain is not None:
                own = gain[start:end, None]
                codes = codes._replace(gains=own if codes.gains is None else own * codes.gains)
            largest = codes.scales.abs().amax(1, True) * (1 if codes.gains is None else codes.gains)
            if inner.origin.dtype == "float8_e4m3fn" and not isinstance(inner, Rounded):
                largest[(codes.values & 127 == 127).any(1)] = math.nan
            self._check(largest, f"{entry.origin.path}: {name}")
            yield codes

    def groups(self, name: str) -> tuple[int, ...]:
        """Those of its `codes`, or none if they are in order."""
        entry = _coded(self.tensors[name])
        groups = groups_of(entry, self._load) if isinstance(entry, Quantised) else None
        return () if groups is None else tuple(groups.flatten().tolist())

    def is_merged(self, name: str) -> bool:
        return isinstance(self.tensors[name], Merged)

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """Rounded to the reader's dtype, and then held in this one."""
        entry = self.tensors[name]
        if not entry.shape or not self._rows(entry, 0, 1).is_floating_point():
            return self._load(entry.origin).clone()
        out, end = torch.empty(entry.shape, dtype=dtype), 0
        for rows in self.stretches(name):
            out[end : (end := end + len(rows))] = rows.to(self.dtype)
        return out

    def row(self, name: str, index: int) -> Tensor:
        return self._rows(self.tensors[name], index, index + 1)[0]

    def factors(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """Down, up and any gain, such that a merged matrix is (its base + up @ down) x gain."""
        entry = self.tensors[name]
        assert isinstance(entry, Merged) and entry.up  # noqa: PT018

        def checked(stored: Stored | Cut, scale: float = 1) -> Tensor:
            values = self._load(stored).float() * scale
            self._check(values, f"{stored.origin.path}: {stored.origin.name}")
            return values

        down, up = checked(entry.down), checked(entry.up, entry.scale)
        if entry.magnitude is None:
            return down, up, None
        summed = Reader({name: replace(entry, magnitude=None)}, torch.float32).stretches(name)
        squares = [rows.square().sum(dim=0 if entry.transposed else 1) for rows in summed]
        lengths = (torch.stack(squares).sum(0) if entry.transposed else torch.cat(squares)).sqrt()
        return down, up, checked(entry.magnitude).flatten() / lengths

    def are_equal(self, name: str, other: str, rows: slice) -> bool:
        pairs = zip(self.stretches(name, rows), self.stretches(other, rows), strict=True)
        return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pairs)

    def close(self) -> None:
        self._open_files, self._num_values_read = {}, 0

    def _check(self, rows: Tensor, where: str) -> None:
        largest = torch.stack(torch.aminmax(rows)).abs().max().item()
        if not math.isfinite(largest):
            raise Refusal(
                f"{where} holds NaN or infinity: training diverged, or a conversion overflowed. "
                "Use an earlier checkpoint, or export it again in bfloat16."
            )
        if largest > torch.finfo(self.dtype).max:
            raise Refusal(
                f"{where} holds {largest:.3g}, which overflows float16. Use --dtype bfloat16 or "
                "float32."
            )

    def _steps(self, shape: tuple[int, ...], rows: slice) -> Iterator[tuple[int, int]]:
        (first, end, _), width = rows.indices(shape[0]), math.prod(shape[1:])
        step = max(1, STRETCH_VALUES // max(1, width))
        for start in range(first, end, step):
            yield start, (stop := min(start + step, end))
            self._num_values_read += (stop - start) * width
            if self._num_values_read > VALUES_BETWEEN_CLOSES and MAY_MAP.get():
                self.close()

    def _loader(self, expert: Expert | None) -> Load:
        def load(tensor: Stored) -> Tensor:
            values = self._load(tensor)[expert.index] if expert else self._load(tensor)
            return values.t() if expert and expert.transposed else values

        return load

    def _codes(self, entry: Entry, start: int, end: int, expert: Expert | None = None) -> Codes:
        if isinstance(entry, Rounded):
            return rounding.rounded(self._rows(entry.base, start, end), entry.packing)
        if isinstance(entry, Expert):
            own = entry.rows[start:end]
            return self._codes(entry.fused, own[0], own[-1] + 1, entry).map(
                lambda t: t[:: own.step]
            )
        assert isinstance(entry, Quantised)
        with _fitting(entry):
            return unpack(entry, start, end, self._loader(expert))

    def _rows(self, entry: Entry, start: int, end: int, expert: Expert | None = None) -> Tensor:
        match entry:
            case Stored():
                return self._loader(expert)(entry)[start:end]
            case Expert():
                own = entry.rows[start:end]
                return self._rows(entry.fused, own[0], own[-1] + 1, entry)[:: own.step]
            case Transposed():
                return self._rows(entry.base, 0, entry.shape[1]).T[start:end]
            case Rounded():
                rows = self._codes(entry, start, end).widen(entry.packing.kind, entry.packing.group)
                for own in entry.spared:
                    if (first := max(start, own.start)) < (last := min(end, own.stop)):
                        rows[first - start : last - start] = self._rows(entry.base, first, last)
                return rows
            case Quantised(shape=(_, outputs, inputs)):  # experts that transformers will run
                one = replace(entry, shape=(outputs, inputs))
                each = (Expert(one, i, False, range(outputs), one.shape) for i in range(start, end))
                return torch.stack([self._rows(own, 0, outputs) for own in each])
            case Quantised():
                with _fitting(entry):
                    codes = self._codes(entry, start, end, expert)
                    rows = codes.widen(entry.kind or "int8", entry.block[1])
                    return rows / self._load(by) if (by := entry.input_divisors) else rows
            case Merged():
                return self._merged_rows(entry, start, end)
            case Patched():
                rows = self._rows(entry.base, start, end).to(torch.float32, copy=True)
                for row_id, row in zip(entry.row_ids, self._load(entry.rows), strict=True):
                    if start <= row_id < end:
                        rows[row_id - start] = row
                return rows

    def _merged_rows(self, entry: Merged, start: int, end: int) -> Tensor:
        down = self._load(entry.down).float()
        if entry.up is None:
            return self._rows(entry.base, start, end) + entry.scale * down[start:end]
        up = self._load(entry.up).float()
        left, right = (down.T, up.T) if entry.transposed else (up, down)

        def summed(start: int, end: int) -> Tensor:
            return self._rows(entry.base, start, end).float() + entry.scale * (
                left[start:end] @ right
            )

        rows = summed(start, end)
        if entry.magnitude is None:
            return rows
        magnitude = self._load(entry.magnitude).float().flatten()
        if entry.transposed:  # outputs are columns, whose lengths need every row
            return rows * magnitude / summed(0, entry.shape[0]).square().sum(dim=0).sqrt()
        return rows * (magnitude[start:end] / rows.square().sum(dim=1).sqrt())[:, None]

    def _load(self, tensor: Stored | Cut) -> Tensor:
        """A view of the file: only the parts that are then used are read."""
        if isinstance(tensor, Cut):
            rows, columns = (slice(r.start, r.stop, r.step) for r in (tensor.rows, tensor.columns))
            return self._load(tensor.origin)[rows, columns]
        path = tensor.path
        try:
            if path not in self._open_files:
                if not MAY_MAP.get() and len(self._open_files) > 2:  # each keeps some tensors
                    del self._open_files[next(iter(self._open_files))]
                self._open_files[path] = (_open_mapped if MAY_MAP.get() else open_unmapped)(path)
            return self._open_files[path](tensor.name).detach()
        except (SafetensorError, OSError) as error:
            raise Refusal(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _open_mapped(path: Path) -> Callable[[str], Tensor]:
    if path.suffix != ".safetensors":
        return unpickle(path, path, map_location="cpu").__getitem__
    read: Callable[[str], Tensor] = safe_open(path, framework="pt").get_tensor
    return read


def _coded(entry: Entry) -> Entry:
    return _coded(entry.base) if isinstance(entry, Merged | Transposed) else entry


@contextmanager
def _fitting(entry: Quantised) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, ValueError) as error:
        raise Refusal(
            f"{entry.origin.path}: the scales, zeros or groups of {entry.origin.name} do not fit "
            f"it ({error}). Quantise the model again."
        ) from None
