"""Run a step plan on our own decoder, and sample on the host."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Chunk, ChunkResult, Step
from shardline_shard.model.decoder import Decoder
from shardline_shard.sampling.answers import Answerer, predicting_positions

LOGIT_ROWS = 48  # logits are wide, so only this many rows of them exist at a time


class DecoderExecutor:
    def __init__(self, decoder: Decoder, answerer: Answerer) -> None:
        self._decoder = decoder
        self._answerer = answerer

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> Iterable[ChunkResult | RequestError]:
        logits = (row for stretch in self.logits(plan, LOGIT_ROWS) for row in stretch.numpy())
        return [self._answerer.answer(chunk, logits) for chunk in plan]

    def logits(self, plan: Sequence[Chunk], logit_rows: int) -> Iterator[Tensor]:
        """Compute the step on all ranks. The stretches of its logits must all be taken."""
        step, first_row = Step([chunk.span for chunk in plan], []), 0
        for chunk in plan:
            step.rows += [first_row + p - chunk.start for p in predicting_positions(chunk)]
            first_row += chunk.end - chunk.start
        self._decoder.group.announce(step)
        return _logits(self._decoder, step, logit_rows)


@torch.inference_mode()
def follow(decoder: Decoder, step: Step, logit_rows: int = LOGIT_ROWS) -> None:
    """Play the part of a rank other than 0."""
    for _ in _logits(decoder, step, logit_rows):
        pass


def _logits(decoder: Decoder, step: Step, logit_rows: int) -> Iterator[Tensor]:
    states = decoder.forward(step.spans, step.rows)
    adapters = decoder.adapters_of(step.spans, step.rows)
    stretches = (slice(start, start + logit_rows) for start in range(0, len(states), logit_rows))
    return (decoder.logits(states[rows], adapters[rows]) for rows in stretches)
