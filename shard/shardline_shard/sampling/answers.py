"""Answer a chunk from its logits, for every executor that samples on the host."""

import logging
from collections.abc import Collection, Iterator

import numpy as np

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice, Chunk, ChunkResult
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
    needs_logits = chunk.scored or chunk.num_drafted or request.top_n_tokens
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
        request, ids, is_over = chunk.request, chunk.token_ids, False
        for position in predicting_positions(chunk):
            row = next(logits)  # a fault here is the device's, and not this request's
            # Every row after a wrong draft token was computed from that token.
            is_over = is_over or bool(error or (chosen and chosen[-1].id != ids[position]))
            if is_over:
                continue
            try:
                if position + 1 in chunk.scored:
                    given, count = ids[position + 1], request.top_n_tokens
                    scored.append(sampler.score(row, given, count, self.choosable))
                else:
                    so_far = ids[: position + 1] if chunk.num_drafted else ids
                    chosen.append(sampler.choose(row, request, so_far, self.choosable))
                    if request.on_logits:
                        request.on_logits(row)
            except RequestError as own:
                error = own
            except Exception as other:
                log.exception("Could not choose a request's token")
                message = f"The shard could not choose a token: {other!r}"
                error = RequestError(ErrorCode.INTERNAL, message)
        # The request may end before a fault among its drafts. If not, its next step meets it again.
        if error and not chosen:
            return error
        return ChunkResult(scored, chosen.pop() if chosen else None, chosen)
