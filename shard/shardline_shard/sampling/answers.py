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
    return [p - 1 for p in chunk.scored] + [chunk.end - 1] * chunk.samples


class Answerer:
    def __init__(self, vocab_size: int, spelled_ids: Collection[int]) -> None:
        """`spelled_ids` are the ids that have a token. No other is ever chosen or listed."""
        choosable = np.array(sorted(i for i in spelled_ids if i < vocab_size), dtype=np.intp)
        self.choosable = choosable if len(choosable) < vocab_size else None

    def answer(self, chunk: Chunk, logits: Iterator[sampler.Scores]) -> ChunkResult | RequestError:
        """Takes one row of `logits` for each of the chunk's predicting positions, come what may."""
        scored: list[Choice] = []
        choice: Choice | None = None
        error: RequestError | None = None
        for position in predicting_positions(chunk):
            row = next(logits)  # a fault here is the device's, and not this request's
            try:
                if position + 1 in chunk.scored:
                    given, count = chunk.token_ids[position + 1], chunk.request.top_n_tokens
                    scored.append(sampler.score(row, given, count, self.choosable))
                elif error is None:
                    if chunk.request.on_logits:
                        chunk.request.on_logits(row)
                    choice = sampler.choose(row, chunk.request, chunk.token_ids, self.choosable)
            except RequestError as own:
                error = own
            except Exception as other:
                log.exception("Could not choose a request's token")
                message = f"The shard could not choose a token: {other!r}"
                error = RequestError(ErrorCode.INTERNAL, message)
        return error or ChunkResult(scored, choice)
