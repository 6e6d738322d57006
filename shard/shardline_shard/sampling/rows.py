"""What a step's rows of logits ask of the sampler, as the few numbers that go to their device."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Bans
from shardline_shard.sampling.sampler import HUGE, LOWEST, Settings, uniform

NO_BANS = Bans()


class Row(NamedTuple):
    settings: Settings = Settings()
    penalties: NDArray[np.float64] | None = None  # [3, ids]: id, repetition penalty, bias
    mask: NDArray[np.uint8] | None = None  # of a grammar and any bans, packed
    num_top: int = 0


def predicting_positions(chunk: Chunk) -> list[int]:
    """The positions whose logits are needed."""
    choosing = range(chunk.end - 1 - chunk.num_drafted, chunk.end) if chunk.samples else ()
    return [*(p - 1 for p in chunk.scored), *choosing]


def settings_at(chunk: Chunk, position: int) -> Settings:
    request, own = chunk.request, chunk.request.sampling
    if position + 1 in chunk.scored:
        return Settings(given=chunk.token_ids[position + 1])
    if not own.is_random:
        return Settings(sampler_logprobs=request.sampler_logprobs)
    return Settings(
        sampler_logprobs=request.sampler_logprobs,
        fraction=uniform(own.seed, position + 1 - len(request.prompt_ids)),
        scale=min(1 / own.temperature, HUGE),
        floor=max(-HUGE * max(own.temperature, 1 / HUGE), LOWEST),
        top_k=own.top_k or HUGE,
        top_p=max(own.top_p, 1 / HUGE) if own.top_p < 1 else HUGE,
        typical_p=max(own.typical_p, 1 / HUGE) if own.typical_p < 1 else HUGE,
        most_gap=-math.log(own.min_p) if own.min_p else HUGE,
    )


def row_at(
    chunk: Chunk, position: int, is_spelled: NDArray[np.bool_], eos_ids: Sequence[int]
) -> Row:
    """This advances a grammar for good. Raises, so that a bad request reaches no other's row."""
    request, penalties, mask = chunk.request, None, None
    is_choice = position + 1 not in chunk.scored
    if is_choice and request.sampling.is_penalised:
        penalties = _penalties(chunk, position)
        if not ((penalties[0] >= 0) & (penalties[0] < len(is_spelled))).all():
            raise IndexError("a penalised or biased id is outside the vocabulary")
    if is_choice and (request.guide or request.bans != NO_BANS):
        mask = np.packbits(_allowed(chunk, position, is_spelled, eos_ids), bitorder="little")
    return Row(settings_at(chunk, position), penalties, mask, request.top_n_tokens)


def _allowed(
    chunk: Chunk, position: int, is_spelled: NDArray[np.bool_], eos_ids: Sequence[int]
) -> NDArray[np.bool_]:
    request, allowed, end = chunk.request, is_spelled.copy(), position + 1
    bans, num_generated = request.bans, end - len(request.prompt_ids)
    if request.guide:
        own = request.guide.allowed(chunk.token_ids[:end], len(request.prompt_ids))[: len(allowed)]
        own[[*request.stop_ids]] |= own[[*eos_ids]].any()
        allowed &= own
        if not allowed.any():
            raise ValueError("the grammar allows no id that has a token")
    if bans.allowed_ids:
        allowed &= np.bincount(bans.allowed_ids, minlength=len(allowed)) > 0
    for *before, last in bans.sequences:
        if len(before) <= num_generated and chunk.token_ids[end - len(before) : end] == before:
            allowed[last] = False
    if not allowed.any():
        raise RequestError(
            ErrorCode.INVALID, "The allowed ids, the banned ones and any grammar leave no token."
        )
    if num_generated < bans.min_new_tokens:
        (unended := allowed.copy())[[*request.stop_ids, *eos_ids]] = False
        return unended if unended.any() else allowed  # as when a grammar is complete
    return allowed


def _penalties(chunk: Chunk, position: int) -> NDArray[np.float64]:
    own, token_ids = chunk.request.sampling, chunk.token_ids[: position + 1]
    bias = dict(own.logit_bias)
    if own.frequency_penalty or own.presence_penalty:
        for each, count in Counter(token_ids[len(chunk.request.prompt_ids) :]).items():
            bias[each] = bias.get(each, 0) - own.frequency_penalty * count - own.presence_penalty
    seen = {*token_ids} if own.repetition_penalty != 1 else set()
    ids, penalty = [*bias, *seen.difference(bias)], min(max(own.repetition_penalty, 1 / HUGE), HUGE)
    table = np.array([np.fromiter(ids, float), np.full(len(ids), penalty), np.zeros(len(ids))])
    table[1:, : len(bias)] = [penalty if each in seen else 1 for each in bias], [*bias.values()]
    return table


def penalties_of(rows: list[Row], vocab_size: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The arguments of `sampler.penalise`."""
    tables = [(i * vocab_size, r.penalties) for i, r in enumerate(rows) if r.penalties is not None]
    places = np.concatenate([start + table[0] for start, table in tables]).astype(np.int32)
    return places, np.concatenate([table[1:] for _, table in tables], axis=1, dtype=np.float32)
