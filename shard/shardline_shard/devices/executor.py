"""Run a step plan on our own decoder, and sample on the host."""

from collections.abc import Sequence
from typing import Any

import torch

from shardline_shard.engine.plan import Chunk, ChunkResult
from shardline_shard.errors import RequestError
from shardline_shard.model.decoder import Decoder
from shardline_shard.sampling.answers import Answerer, predicting_positions

LOGIT_ROWS = 48  # logits are wide, so only this many rows of them exist at a time


class DecoderExecutor:
    def __init__(self, decoder: Decoder[Any, Any, Any], answerer: Answerer) -> None:
        self._decoder = decoder
        self._answerer = answerer

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> list[ChunkResult | RequestError]:
        rows, first_row = [], 0
        for chunk in plan:
            rows += [first_row + p - chunk.start for p in predicting_positions(chunk)]
            first_row += chunk.end - chunk.start
        states = self._decoder.forward(plan, rows)
        stretches = (self._decoder.logits(s).numpy() for s in states.split(LOGIT_ROWS))
        logits = (row for stretch in stretches for row in stretch)
        return [self._answerer.answer(chunk, logits) for chunk in plan]
