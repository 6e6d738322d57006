"""Answer a chunk from its logits, for every executor that samples on the host."""

import logging
from collections.abc import Collection, Iterator

import numpy as np

from shardline_shard.engine.plan import Choice, Chunk, ChunkResult
from shardline_shard.errors import ErrorCode, RequestError
from shardline_shard.sampling import sampler

log = logging.getLogger(__name__)


def predicting_positions(chunk: Chunk) -> list[int]:
    """The positions whose logits are needed."""
    choosing = range(chunk.end - 1 - chunk.num_drafted, chunk.end) if chunk.samples else ()
    return [*(p - 1 for p in chunk.scored), *choosing]


def is_simple(chunk: Chunk) -> bool:
    """Whether a greedy choice or a draw at a temperature is all that the chunk needs."""
    request, own = chunk.request, chunk.request.sampling
    is_filtered = own.is_random and (own.top_k or own.top_p < 1 or own.typical_p < 1)
    is_steered = is_filtered or own.is_penalised or request.guide
    needs_logits = chunk.scored or chunk.num_drafted or request.top_n_tokens or request.on_logits
    return chunk.samples and not (is_steered or needs_logits)


class Answerer:
    def __init__(self, vocab_size: int, spelled_ids: Collection[int]) -> None:
        """`spelled_ids` are the ids that have a token. No other is ever chosen or listed."""
        choosable = np.array(sorted(i for i in spelled_ids if i < vocab_size), dtype=np.intp)
        self.choosable = choosable if len(choosable) < vocab_size else None

    def answer(self, chunk: Chunk, logits: Iterator[sampler.Scores]) -> ChunkResult | RequestError:
        """Takes one row of `logits` for each of the chunk's predicting positions, come what may."""
        scored: list[Choice] = []
        chosen: list[Choice] = []
        error: RequestError | None = None
        for position in predicting_positions(chunk):
            row = next(logits)  # a fault here is the device's, and not this request's
            try:
                if position + 1 in chunk.scored:
                    given, count = chunk.token_ids[position + 1], chunk.request.top_n_tokens
                    scored.append(sampler.score(row, given, count, self.choosable))
                elif error is None and (not chosen or chosen[-1].id == chunk.token_ids[position]):
                    if chunk.request.on_logits:
                        chunk.request.on_logits(row)
                    ids = chunk.token_ids
                    so_far = ids[: position + 1] if chunk.num_drafted else ids
                    chosen.append(sampler.choose(row, chunk.request, so_far, self.choosable))
            except RequestError as own:
                error = own
            except Exception as other:
                log.exception("Could not choose a request's token")
                message = f"The shard could not choose a token: {other!r}"
                error = RequestError(ErrorCode.INTERNAL, message)
        return error or ChunkResult(scored, chosen.pop() if chosen else None, chosen)
