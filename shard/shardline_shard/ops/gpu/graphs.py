"""Capture a decode step as a CUDA graph for each of a few batch sizes, and replay it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.ops.gpu.steps import Step

Layers = Callable[..., Tensor]  # of the embedded tokens, the step, and any other inputs


@dataclass(frozen=True)
class _Graph:
    """A graph knows only the addresses of its tensors, so they are kept alive here."""

    captured: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    step: Step
    out: Tensor


class Graphs:
    def __init__(self, sizes: Sequence[int], idle: Span, blocks_each: int) -> None:
        """`idle` pads a step. `blocks_each` is the most that one sequence can have in a table."""
        self.sizes = sorted(sizes)
        self._idle = idle
        self._blocks_each = blocks_each
        self._pool = torch.cuda.graph_pool_handle()  # only one runs at a time, so they share it
        # The end of any graph frees the cuBLAS workspace of all that were captured on its stream.
        self._stream = torch.cuda.Stream()
        self._graphs: dict[tuple[Layers, int], _Graph] = {}

    def run(self, layers: Layers, step: Step, inputs: list[Tensor]) -> Tensor:
        """A decode step is padded to the next size. The first one of each size is captured."""
        count = len(inputs[0])
        size = next((size for size in self.sizes if size >= count), 0)
        if not (size and step.is_decoding):
            return layers(inputs[0], step, *inputs[1:])
        inputs = [F.pad(each, (0, 0, 0, size - count)) for each in inputs]
        if (graph := self._graphs.get((layers, size))) is None:
            graph = self._graphs[layers, size] = self._capture(layers, inputs, step.rotations)
        graph.step.refill([*step.plan, *[self._idle] * (size - count)], step.rotations)
        for own, given in zip(graph.inputs, inputs, strict=True):
            own.copy_(given)
        graph.captured.replay()
        return graph.out[:count].clone()

    def _capture(self, layers: Layers, inputs: list[Tensor], rotations: Tensor | None) -> _Graph:
        """On idle tokens, since a recurrent state must not take a request's token twice."""
        (x, *more), own = inputs, [each.clone() for each in inputs]
        size = len(x)
        rotations = None if rotations is None else rotations[:, [0] * size]
        step = Step([self._idle] * size, rotations, x.device, size * (1 + self._blocks_each))
        # Triton, cuBLAS and NCCL cannot set themselves up in a capture.
        layers(x.clone(), step, *more)
        captured = torch.cuda.CUDAGraph()
        # By default, a call from any other thread, such as NCCL's watchdog, spoils the capture.
        with torch.cuda.graph(
            captured, self._pool, self._stream, capture_error_mode="thread_local"
        ):
            out = layers(own[0], step, *own[1:])
        return _Graph(captured, own, step, out)
