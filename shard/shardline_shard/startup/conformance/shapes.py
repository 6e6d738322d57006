"""The shapes of step that a device has a graph for, or that stand for all on one that has none."""

from collections.abc import Iterator, Sequence
from itertools import product
from operator import ge
from typing import NamedTuple

from shardline_shard.base.limits import blocks_for
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Bucket, Ladder, buckets_for
from shardline_shard.model.spec import ModelSpec
from shardline_shard.startup.selfcheck.verdict import Subject

# With no graphs, nothing between or beyond these runs any other code.
BATCHES, PROMPTS, CONTEXTS = (1, 4, 16, 64, 256), (128, 512), (512, 2048)


class Shape(NamedTuple):
    sequences: int
    tokens: int  # of each sequence
    context: int  # of each or, in our own static graphs, of all together

    @classmethod
    def of(cls, bucket: Bucket) -> "Shape":
        own = (bucket.rows, 1) if bucket.tokens == 1 else (1, bucket.rows * bucket.tokens)
        return cls(*own, bucket.blocks * BLOCK_SIZE)

    def __str__(self) -> str:
        own = f"decode {self.sequences}" if self.tokens == 1 else f"prefill {self.tokens}"
        return f"{own} x {self.context}"


def has_buckets(subject: Subject) -> bool:
    return subject.config.kind.static_shapes and not subject.config.kind.fixed_slots


def shapes_of(subject: Subject) -> list[Shape]:
    """Smallest first."""
    config, limits, model = subject.config, subject.engine.limits, subject.checkpoint.model
    if has_buckets(subject):
        return sorted(map(Shape.of, buckets_for(limits)))
    if config.device == "neuron-legacy" and isinstance(model, ModelSpec):
        from shardline_shard.executors.legacy.shapes import Shapes

        lengths, slots = Shapes(limits, 0, 0).buckets, limits.num_blocks
        return sorted({s for n in lengths for s in (Shape(slots, 1, n), Shape(1, n, n))})
    longest = blocks_for(limits.max_total_tokens, BLOCK_SIZE) * BLOCK_SIZE
    contexts = [min(each, longest) for each in CONTEXTS]
    most_tokens = min(limits.max_batch_prefill_tokens, limits.max_total_tokens)
    kinds = [(min(each, limits.max_batch_size), 1) for each in BATCHES]
    kinds += [(1, min(each, most_tokens)) for each in PROMPTS]
    shapes = {Shape(*kind, context) for kind, context in product(kinds, contexts)}
    if config.device == "cuda":
        sizes = (min(size, limits.max_batch_size) for size in config.cuda_graphs if size)
        shapes |= {Shape(size, 1, contexts[0]) for size in sizes}
    return sorted(shapes)


def shapes_run(step: Sequence[range], shapes: Sequence[Shape], subject: Subject) -> Iterator[Shape]:
    """Each run of a step takes the smallest shape that holds it."""
    most = max(shape.tokens for shape in shapes)
    pieces = [each[at : at + most] for each in step for at in range(0, len(each), most)]
    if has_buckets(subject):
        spec = subject.checkpoint.model
        assert isinstance(spec, ModelSpec)
        window = max(each or 2**62 for each in spec.states().windows)
        firsts = (max(0, each.start + 1 - window) // BLOCK_SIZE for each in pieces)
        seen = [blocks_for(each.stop, BLOCK_SIZE) - next(firsts) for each in pieces]
        ladder = Ladder(buckets_for(subject.engine.limits))
        yield from (Shape.of(bucket) for _, bucket in ladder.runs([*map(len, pieces)], seen))
        return
    decodes = [each.stop for each in step if len(each) == 1]
    runs = [Shape(len(decodes), 1, max(decodes))] if decodes else []
    for run in runs + [Shape(1, len(each), each.stop) for each in pieces if len(each) > 1]:
        alike = (shape for shape in shapes if (shape.tokens == 1) == (run.tokens == 1))
        yield from [shape for shape in alike if all(map(ge, shape, run))][:1]
