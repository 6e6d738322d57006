"""Make kernel calls: one at a time, or a whole recorded forward pass at once.

Streaming the weights evicts the interpreter from the CPU's caches, so each of a decode step's
hundreds of calls costs it several times the usual. Replaying them from C avoids that, and leaves
the GIL free for the gRPC thread throughout.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from shardline_shard.ops.cpu.library import CallStruct, Kernel, address, checked, shape_of
from shardline_shard.ops.cpu.steps import Step

MAX_REPLAYED_ROWS = 64  # beyond this the arithmetic dwarfs the calls

# What torch may be asked during a recording. None of it reads or writes a tensor's values.
HARMLESS = {Tensor.data_ptr, Tensor.is_contiguous, Tensor.__len__, Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "is_cpu", "ndim")
}

T = TypeVar("T")


class Tape(TorchFunctionMode):
    """The calls that are being recorded. It refuses torch's ops, which a replay would leave out."""

    def __init__(self) -> None:
        self.calls: list[CallStruct] = []
        self.operands: list[object] = []  # what the calls point to
        self.is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_paused and func not in HARMLESS:
            raise RuntimeError(
                f"A layer called {resolve_name(func) or func} while its step was recorded, and a "
                "replay would leave that out. Use only the ops of ops/interface.py."
            )
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Recording:
    calls: "ctypes.Array[CallStruct]"
    operands: list[object]
    inputs: list[Tensor]
    output: Tensor


class Caller:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.step = Step()
        self._step_address = ctypes.addressof(self.step)
        self._run = library.run
        self._threads = threads
        self._built: dict[tuple[object, ...], tuple[Any, object]] = {}
        self._recordings: dict[object, Recording] = {}
        self._tape: Tape | None = None
        self._scratch, self._scratch_size = torch.empty(0), 0  # for calls that are not recorded
        # Recordings share their buffers, and each reuses one once its tensor has been dropped.
        self._spare_by_size: defaultdict[int, list[Tensor]] = defaultdict(list)

    def once(self, build: Callable[..., T], *weights: object) -> T:
        """`build(*weights)`, for objects that last as long as the model. They are kept."""
        key = build, *map(id, weights)
        if key not in self._built:
            with self._unrecorded():
                self._built[key] = build(*weights), weights
        built: T = self._built[key][0]
        return built

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for a call, which a recording of that call can go on using."""
        if self._tape is None:
            return torch.empty(rows, width, dtype=dtype)
        size = 1 << (rows * width).bit_length()
        spare = self._spare_by_size[size]
        with self._unrecorded():
            buffer = spare.pop() if spare else torch.empty(size, dtype=torch.float32)
            borrowed = buffer.view(dtype).as_strided((rows, width), (width, 1))
        weakref.finalize(borrowed, spare.append, buffer)
        return borrowed

    def call(
        self,
        kernel: Kernel,
        operand: ctypes.Structure | None,
        shape: tuple[int, int],
        x: Tensor,
        y: Tensor | None = None,
        *,
        scratch: int = 0,
        count: int = 0,
        option: int = 0,
        into: Tensor | None = None,
    ) -> Tensor:
        """Run a kernel on checked tensors, with so many floats of scratch, into a tensor."""
        out, tape = self.empty(*shape) if into is None else into, self._tape
        if tape is None and scratch > self._scratch_size:
            self._scratch, self._scratch_size = self.empty(1, scratch), scratch
        room = self.empty(1, scratch) if tape and scratch else self._scratch
        own = 0 if operand is None else ctypes.addressof(operand)
        tensors = x.data_ptr(), address(y), room.data_ptr(), out.data_ptr()
        call = CallStruct(kernel, *shape, count, option, own, *tensors)
        self._run(ctypes.byref(call), 1, self._step_address, self._threads)
        if tape is not None:
            tape.calls.append(call)
            tape.operands.append(operand)
        return out

    def replay(self, function: Callable[..., Tensor], inputs: list[Tensor], key: object) -> Tensor:
        """`function(*inputs)`. Functions with one key make the same calls for the same shapes."""
        if len(x := inputs[0]) > MAX_REPLAYED_ROWS:
            return function(*inputs)
        key = key, checked(x, shape_of(x)).shape, self.step.form
        if recording := self._recordings.get(key):
            for own, given in zip(recording.inputs, inputs, strict=True):
                own.copy_(given)
            self._run(recording.calls, len(recording.calls), self._step_address, self._threads)
        else:
            recording = self._recordings[key] = self._record(function, inputs)
        return recording.output.clone()

    def forget(self) -> None:
        """Weights have changed, and what was built from them may hold copies."""
        self._built.clear()
        self._recordings.clear()

    def _record(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> Recording:
        tape = self._tape = Tape()
        try:
            own = [self.empty(*shape_of(each), each.dtype).copy_(each) for each in inputs]
            with tape:
                output = function(*own)
        finally:
            self._tape = None
        calls = (CallStruct * len(tape.calls))(*tape.calls)
        # Detached, so that the borrowed tensors die and other recordings can have their buffers.
        return Recording(calls, tape.operands, [each.detach() for each in own], output.detach())

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        tape = self._tape or Tape()
        was_paused, tape.is_paused = tape.is_paused, True
        try:
            yield
        finally:
            tape.is_paused = was_paused
