"""Translate the engine's values into TGI's messages."""

import math
from collections.abc import Sequence

from shardline_proto import tgi_pb2 as tgi
from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.base.request import Candidate
from shardline_shard.service.tgi.lockstep import Lockstep, Turn

MAX_UINT32 = 2**32 - 1


def generation_message(turn: Turn) -> tgi.Generation:
    token, ending = turn.token, None
    if finish := turn.finish:
        ending = tgi.GeneratedText(
            text=turn.text,
            generated_tokens=finish.generated_tokens,
            finish_reason=tgi.FinishReason.Value(f"FINISH_REASON_{finish.reason.name}"),
            seed=finish.seed,
        )
    # Clients join the texts of the tokens that are not special, so one that releases waiting text
    # must not be marked as special.
    special = token.special and not token.text
    return tgi.Generation(
        request_id=turn.request_id,
        prefill_tokens=_candidates(turn.prompt_tokens) if turn.prompt_tokens else None,
        tokens=tgi.Tokens(
            ids=[token.id],
            logprobs=[token.logprob],
            texts=[token.piece if special else token.text],
            is_special=[special],
        ),
        top_tokens=[_candidates(token.top)] if token.top else None,
        generated_text=ending,
    )


def batch_message(batch: Lockstep, limits: Limits, num_slots: int) -> tgi.CachedBatch | None:
    if not (batch.name and batch.streams):
        return None
    # TGI's router budgets in tokens. With a floor on each request, a full batch spends them all.
    floor, size = -(-limits.max_batch_total_tokens // num_slots), limits.block_size
    held = (blocks_for(stream.most_tokens, size) * size for stream in batch.streams.values())
    return tgi.CachedBatch(
        id=batch.name[1],
        request_ids=list(batch.streams),
        size=len(batch.streams),
        max_tokens=min(sum(max(floor, each) for each in held), MAX_UINT32),
        current_tokens=len(batch.streams),
    )


def _candidates(tokens: Sequence[Candidate]) -> tgi.Tokens:
    return tgi.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[math.nan if token.logprob is None else token.logprob for token in tokens],
        texts=[token.piece for token in tokens],
        is_special=[token.special for token in tokens],
    )
