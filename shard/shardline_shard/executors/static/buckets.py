"""The short list of shapes that a static device compiles. This imports no torch."""

from dataclasses import dataclass

from shardline_shard.base.kinds import KINDS, STATIC_BLOCK_SIZE
from shardline_shard.base.limits import Limits, blocks_for

BLOCK_SIZE = STATIC_BLOCK_SIZE
SPARE_BLOCKS = KINDS["xla"].num_spares
DEFAULT_PREFILL_TOKENS = KINDS["xla"].default_prefill_tokens
GROWTH = 4  # from each size to the next
LEAST_PREFILL_TOKENS = 128
LEAST_CONTEXT_TOKENS = 512


@dataclass(frozen=True, order=True)
class Bucket:
    """A prefill graph takes many tokens of one sequence, and a decode graph one each of many."""

    sequences: int
    tokens: int  # of each sequence
    blocks: int  # that each can attend to
    stage: str = ""  # of the sampler, for a graph that has only that

    def __str__(self) -> str:
        if self.stage:
            return f"{self.stage} {self.sequences}"
        own = f"decode {self.sequences}" if self.tokens == 1 else f"prefill {self.tokens}"
        return f"{own} x {self.blocks * BLOCK_SIZE}"


def buckets_for(limits: Limits) -> list[Bucket]:
    """Smallest first. A longer stretch of prompt takes several runs of the largest prefill."""
    most_tokens = min(
        limits.max_batch_prefill_tokens, limits.max_total_tokens, DEFAULT_PREFILL_TOKENS
    )
    shapes = {(count, 1) for count in _sizes(1, limits.max_batch_size)}
    shapes |= {(1, count) for count in _sizes(LEAST_PREFILL_TOKENS, most_tokens)}
    contexts = _sizes(LEAST_CONTEXT_TOKENS, limits.max_total_tokens)
    widths = {blocks_for(length, BLOCK_SIZE) for length in contexts}
    return sorted(Bucket(*shape, blocks) for shape in shapes for blocks in widths)


def sampler_buckets(limits: Limits) -> list[Bucket]:
    counts, stages = _sizes(1, limits.max_batch_size), ("penalise", "choose", "filter")
    return [Bucket(count, 1, 0, stage) for count in counts for stage in stages]


def _sizes(least: int, most: int) -> list[int]:
    return [least, *_sizes(least * GROWTH, most)] if least < most else [most]
