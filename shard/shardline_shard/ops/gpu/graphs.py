"""Capture a decode step as a CUDA graph for each of a few batch sizes, and replay it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.ops.gpu.steps import Addresses, Step

Layers = Callable[[Tensor, Step], Tensor]


def idle_span(spare_block: int, num_tokens: int = 1) -> Span:
    """Tokens of no request. Their KV goes to a block that the engine does not know."""
    return Span([0] * num_tokens, 0, [spare_block], num_tokens, num_tokens)


class _FixedStep(Step):
    """A decode step whose addresses are always in the same memory."""

    def __init__(self, like: Step, buffers: Addresses) -> None:
        super().__init__(like.plan, None, buffers.slots.device)
        self._buffers = buffers

    def addresses(self, tile_tokens: int = 1) -> Addresses:
        return self._buffers


@dataclass(frozen=True)
class _Graph:
    """A graph knows only the addresses of its tensors, so they are kept alive here."""

    captured: "torch.cuda.CUDAGraph"
    x: Tensor
    addresses: Addresses
    out: Tensor


class Graphs:
    def __init__(self, sizes: Sequence[int], spare_block: int, blocks_each: int) -> None:
        """`blocks_each` is the most that one sequence can have."""
        self._sizes = sizes
        self._idle = idle_span(spare_block)
        self._blocks_each = blocks_each
        self._pool = torch.cuda.graph_pool_handle()  # only one runs at a time, so they share it
        # The end of any graph frees the cuBLAS workspace of all that were captured on its stream.
        self._stream = torch.cuda.Stream()
        self._graphs: dict[int, _Graph] = {}

    @property
    def sizes(self) -> list[int]:
        """Those that have been captured."""
        return sorted(self._graphs)

    def run(self, layers: Layers, x: Tensor, step: Step) -> Tensor:
        """The first step of exactly a listed size is captured. Others are padded to the next."""
        count = len(x)
        if step.is_decoding and count in self._sizes and count not in self._graphs:
            self._graphs[count] = self._capture(layers, x, step)
        size = min((size for size in self._graphs if size >= count), default=0)
        if not (size and step.is_decoding):
            return layers(x, step)

        graph, padding = self._graphs[size], size - count
        new, old = Addresses.of([*step.plan, *[self._idle] * padding], None, 1), graph.addresses
        old.tiles.copy_(new.tiles)
        old.blocks[: len(new.blocks)].copy_(new.blocks)
        old.slots.copy_(new.slots)
        if old.rotations is not None and step.rotations is not None:
            old.rotations.copy_(F.pad(step.rotations, (0, 0, 0, 0, 0, padding)))
        graph.x.copy_(F.pad(x, (0, 0, 0, padding)))
        graph.captured.replay()
        return graph.out[:count].clone()

    def _capture(self, layers: Layers, x: Tensor, step: Step) -> _Graph:
        own = step.addresses()
        room = len(x) * self._blocks_each - len(own.blocks)
        buffers = replace(own, blocks=F.pad(own.blocks, (0, room)))
        fixed, own_x = _FixedStep(step, buffers), x.clone()
        layers(x.clone(), fixed)  # Triton, cuBLAS and NCCL cannot set themselves up in a capture
        captured = torch.cuda.CUDAGraph()
        # By default, a call from any other thread, such as NCCL's watchdog, spoils the capture.
        with torch.cuda.graph(
            captured, self._pool, self._stream, capture_error_mode="thread_local"
        ):
            out = layers(own_x, fixed)
        return _Graph(captured, own_x, buffers, out)
