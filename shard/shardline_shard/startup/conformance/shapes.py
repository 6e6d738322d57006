"""The shapes of step that a device has a graph for, or that stand for all on one that has none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import ge
from typing import NamedTuple

from shardline_shard.executors.static.buckets import BLOCK_SIZE, buckets_for
from shardline_shard.model.spec import ModelSpec
from shardline_shard.startup.selfcheck.verdict import Subject

LONGEST_DYNAMIC = 2048  # with no graphs, a longer context runs no other code


class Shape(NamedTuple):
    sequences: int
    tokens: int  # of each sequence
    context: int

    def __str__(self) -> str:
        own = f"decode {self.sequences}" if self.tokens == 1 else f"prefill {self.tokens}"
        return f"{own} x {self.context}"


def shapes_of(subject: Subject) -> list[Shape]:
    """Smallest first."""
    config, limits, model = subject.config, subject.engine.limits, subject.checkpoint.model
    if config.device == "neuron-legacy" and isinstance(model, ModelSpec):
        from shardline_shard.executors.legacy.shapes import Shapes

        lengths, slots = Shapes(limits, 0, 0).buckets, limits.num_blocks
        return sorted({s for n in lengths for s in (Shape(slots, 1, n), Shape(1, n, n))})
    if not config.kind.static_shapes:
        limits = replace(limits, max_total_tokens=min(limits.max_total_tokens, LONGEST_DYNAMIC))
    shapes = {Shape(b.sequences, b.tokens, b.blocks * BLOCK_SIZE) for b in buckets_for(limits)}
    if config.device == "cuda":
        sizes = (min(size, limits.max_batch_size) for size in config.cuda_graphs if size)
        shapes |= {Shape(size, 1, min(shapes).context) for size in sizes}
    return sorted(shapes)


def shapes_run(step: Sequence[range], shapes: Sequence[Shape]) -> Iterator[Shape]:
    """Each run of a step takes the smallest shape that holds it."""
    most = max(shape.tokens for shape in shapes)
    decodes = [each.stop for each in step if len(each) == 1]
    runs = [Shape(len(decodes), 1, max(decodes))] if decodes else []
    for each in (each for each in step if len(each) > 1):
        pieces = (each[at : at + most] for at in range(0, len(each), most))
        runs += [Shape(1, len(piece), piece.stop) for piece in pieces]
    for run in runs:
        alike = (shape for shape in shapes if (shape.tokens == 1) == (run.tokens == 1))
        yield from [shape for shape in alike if all(map(ge, shape, run))][:1]
