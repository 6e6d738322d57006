"""Run a step plan on our own decoder, and sample on the host."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from shardline_shard.engine.plan import Chunk, ChunkResult
from shardline_shard.errors import ErrorCode, RequestError
from shardline_shard.model.decoder import Decoder
from shardline_shard.sampling import sampler

log = logging.getLogger(__name__)

LOGIT_ROWS = 48  # logits are wide, so only this many rows of them exist at a time


class DecoderExecutor:
    def __init__(self, decoder: Decoder[Any, Any, Any]) -> None:
        self._decoder = decoder

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> list[ChunkResult | RequestError]:
        rows, first_row = [], 0
        for chunk in plan:
            rows += [first_row + p - chunk.start for p in _predicting_positions(chunk)]
            first_row += chunk.end - chunk.start
        states = self._decoder.forward(plan, rows)
        stretches = (self._decoder.logits(s).numpy() for s in states.split(LOGIT_ROWS))
        logits = (row for stretch in stretches for row in stretch)

        results = []
        for chunk in plan:
            own = islice(logits, len(chunk.scored) + chunk.samples)
            results.append(_answer(chunk, own))
            for _ in own:  # what a failed request left unread
                pass
        return results


def _predicting_positions(chunk: Chunk) -> list[int]:
    """The positions whose logits are needed."""
    return [p - 1 for p in chunk.scored] + [chunk.end - 1] * chunk.samples


def _answer(chunk: Chunk, logits: Iterator[sampler.Scores]) -> ChunkResult | RequestError:
    try:
        logprobs = [sampler.score(next(logits), chunk.token_ids[p]) for p in chunk.scored]
        if not chunk.samples:
            return ChunkResult(logprobs)
        return ChunkResult(logprobs, sampler.choose(next(logits), chunk.request, chunk.token_ids))
    except RequestError as error:
        return error
    except Exception as error:
        log.exception("Could not choose a request's token")
        return RequestError(ErrorCode.INTERNAL, f"The shard could not choose a token: {error!r}")
