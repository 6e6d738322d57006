"""Capture a decode step as a CUDA graph for each of a few batch sizes, and replay it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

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
    def __init__(self, sizes: Sequence[int], idle: Span) -> None:
        """`idle` pads a step."""
        self.sizes = sorted(sizes)
        self._idle = idle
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
        if (graph := self._graphs.get((layers, size))) is None:
            graph = self._graphs[layers, size] = self._capture(layers, size, step, inputs)
        graph.step.refill(step.spans.padded(self._idle, size), step.rotations)
        for own, given in zip(graph.inputs, inputs, strict=True):
            own[:count].copy_(
                given
            )  # the rest is what other steps left, which no row of these reads
        graph.captured.replay()
        return graph.out[:count].clone()

    def _capture(self, layers: Layers, size: int, like: Step, inputs: list[Tensor]) -> _Graph:
        """On idle tokens, since a recurrent state must not take a request's token twice."""
        own = [each.new_zeros(size, *each.shape[1:]) for each in inputs]
        rotations = None if like.rotations is None else like.rotations[:, [0] * size]
        step = Step([self._idle] * size, rotations, like.tables, is_graphs=True)
        # Triton, cuBLAS and NCCL cannot set themselves up in a capture.
        # On copies, or an order that is kept for a tensor would be left out of the graph.
        x, *more = (each.clone() for each in own)
        layers(x, step, *more)
        captured = torch.cuda.CUDAGraph()
        # By default, a call from any other thread, such as NCCL's watchdog, spoils the capture.
        with torch.cuda.graph(
            captured, self._pool, self._stream, capture_error_mode="thread_local"
        ):
            out = layers(own[0], step, *own[1:])
        return _Graph(captured, own, step, out)
