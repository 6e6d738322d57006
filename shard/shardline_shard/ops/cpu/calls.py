"""Make kernel calls: one at a time, or a whole recorded forward pass at once.

Streaming the weights evicts the interpreter from the CPU's caches, so each of a decode step's
hundreds of calls costs it several times the usual. Replaying them from C avoids that, and leaves
the GIL free for the gRPC thread throughout.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.ops.cpu.library import CallStruct, Kernel

MAX_REPLAYED_ROWS = 64  # beyond this the arithmetic dwarfs the calls


@dataclass(frozen=True)
class Recording:
    calls: "ctypes.Array[CallStruct]"
    operands: list[ctypes.Structure]  # what the calls point to
    input: Tensor
    output: Tensor


class Caller:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._run = library.run
        self._threads = threads
        self._recordings: dict[tuple[object, int], Recording] = {}
        self._tape: list[tuple[CallStruct, ctypes.Structure]] | None = None
        # Recordings share their buffers, and each reuses one once its tensor has been dropped.
        self._spare_by_width: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        """Memory for a call, which a recording of that call can go on using."""
        return torch.empty(rows, width) if self._tape is None else self._borrow(rows, width)

    def call(
        self, kernel: Kernel, operand: ctypes.Structure, x: Tensor, width: int, extra: int = 0
    ) -> Tensor:
        """Run a kernel on `x`, into a new tensor of this width. `extra` is an address."""
        rows = x.shape[0]
        out = self.empty(rows, width)
        call = CallStruct(
            kernel, rows, ctypes.addressof(operand), extra, x.data_ptr(), out.data_ptr()
        )
        self._run(ctypes.byref(call), 1, self._threads)
        if self._tape is not None:
            self._tape.append((call, operand))
        return out

    def replay(self, function: Callable[[Tensor], Tensor], x: Tensor, key: object) -> Tensor:
        """`function(x)`. Functions with one key must make the same calls for the same rows."""
        rows = x.shape[0]
        if rows > MAX_REPLAYED_ROWS:
            return function(x)
        if recording := self._recordings.get((key, rows)):
            recording.input.copy_(x)
            self._run(recording.calls, len(recording.calls), self._threads)
        else:
            recording = self._recordings[key, rows] = self._record(function, x)
        return recording.output.clone()

    def _record(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Recording:
        tape: list[tuple[CallStruct, ctypes.Structure]] = []
        self._tape = tape
        try:
            own_x = self._borrow(*x.shape).copy_(x)
            output = function(own_x)
        finally:
            self._tape = None
        calls = (CallStruct * len(tape))(*(call for call, _ in tape))
        # Detached, so that the borrowed tensors die and other recordings can have their buffers.
        return Recording(calls, [operand for _, operand in tape], own_x.detach(), output.detach())

    def _borrow(self, rows: int, width: int) -> Tensor:
        spare = self._spare_by_width[width]
        buffer = spare.pop() if spare else torch.empty(MAX_REPLAYED_ROWS, width)
        borrowed = buffer[:rows]
        weakref.finalize(borrowed, spare.append, buffer)
        return borrowed
