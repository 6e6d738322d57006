"""Run a step plan on our own decoder, on a CPU or a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Chunk, ChunkResult, Step
from shardline_shard.executors.holdings import Holdings
from shardline_shard.model.decoder import Decoder
from shardline_shard.sampling.answers import Answerer
from shardline_shard.sampling.rows import predicting_positions

LOGIT_ROWS = 48  # logits are wide, so only this many rows of them exist at a time


@dataclass(frozen=True)
class DecoderExecutor:
    decoder: Decoder
    holdings: Holdings
    answerer: Answerer
    logit_rows: int = LOGIT_ROWS
    explaining_faults: Callable[[], AbstractContextManager[None]] = nullcontext

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> Iterator[ChunkResult | RequestError]:
        """Tokens are chosen as the results are read, so until then nothing waits for a GPU."""
        step, first_row = Step([chunk.span for chunk in plan], []), 0
        for chunk in plan:
            step.rows += [first_row + p - chunk.start for p in predicting_positions(chunk)]
            first_row += chunk.end - chunk.start
        self.decoder.group.announce(step)
        with self.explaining_faults():
            self.holdings.bring(step.spans)
            return self._answers(plan, _logits(self.decoder, step, self.logit_rows))

    @torch.inference_mode()
    def _answers(
        self, plan: Sequence[Chunk], logits: Iterator[Tensor]
    ) -> Iterator[ChunkResult | RequestError]:
        with self.explaining_faults():
            yield from self.answerer.answer(plan, logits)


@torch.inference_mode()
def follow(decoder: Decoder, holdings: Holdings, step: Step, logit_rows: int = LOGIT_ROWS) -> None:
    """Play the part of a rank other than 0."""
    holdings.bring(step.spans)
    for _ in _logits(decoder, step, logit_rows):
        pass


def _logits(decoder: Decoder, step: Step, logit_rows: int) -> Iterator[Tensor]:
    """Every rank must take all the stretches."""
    states = decoder.forward(step.spans, step.rows)
    slots = decoder.slots_of(step.spans)
    stretches = (slice(start, start + logit_rows) for start in range(0, len(states), logit_rows))
    return (
        decoder.logits(states[rows], None if slots is None else slots[step.rows[rows]])
        for rows in stretches
    )
