"""Translate the engine's values into TGI's messages."""

import math
from collections.abc import Sequence

from shardline_proto import tgi_pb2 as tgi
from shardline_shard.base.request import Candidate, Finish, Token
from shardline_shard.service.messages import filled


def generation_message(
    request_id: int, prompt_tokens: Sequence[Candidate], token: Token, end: tgi.GeneratedText | None
) -> tgi.Generation:
    # Clients join the texts of the tokens that are not special, so one that releases waiting text
    # must not be marked as special.
    special = token.special and not token.text
    return tgi.Generation(
        request_id=request_id,
        prefill_tokens=_candidates(prompt_tokens) if prompt_tokens else None,
        tokens=tgi.Tokens(
            ids=[token.id],
            logprobs=[token.logprob],
            texts=[token.piece if special else token.text],
            is_special=[special],
        ),
        top_tokens=[_candidates(token.top)] if token.top else None,
        generated_text=end,
    )


def end_message(finish: Finish, text: str) -> tgi.GeneratedText:
    reason = f"FINISH_REASON_{finish.reason.name}"
    return filled(tgi.GeneratedText, finish, text=text, finish_reason=reason)


def _candidates(tokens: Sequence[Candidate]) -> tgi.Tokens:
    return tgi.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[math.nan if token.logprob is None else token.logprob for token in tokens],
        texts=[token.piece for token in tokens],
        is_special=[token.special for token in tokens],
    )
