"""What a step's rows of logits ask of the sampler, as the few numbers that go to their device."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.plan import Chunk
from shardline_shard.sampling.sampler import HUGE, LOWEST, Settings, uniform


class Row(NamedTuple):
    settings: Settings = Settings()
    penalties: NDArray[np.float64] | None = None  # [3, ids]: id, repetition penalty, bias
    mask: NDArray[np.uint8] | None = None  # a grammar's, packed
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
    )


def row_at(chunk: Chunk, position: int, is_spelled: NDArray[np.bool_]) -> Row:
    """This advances a grammar for good. Raises, so that a bad request reaches no other's row."""
    request, penalties, mask = chunk.request, None, None
    is_choice = position + 1 not in chunk.scored
    if is_choice and request.sampling.is_penalised:
        penalties = _penalties(chunk, position)
        if not ((penalties[0] >= 0) & (penalties[0] < len(is_spelled))).all():
            raise IndexError("a penalised or biased id is outside the vocabulary")
    if is_choice and request.guide:
        allowed = request.guide.allowed(chunk.token_ids[: position + 1], len(request.prompt_ids))
        mask = np.packbits(allowed[: len(is_spelled)] & is_spelled, bitorder="little")
        if not mask.any():
            raise ValueError("the grammar allows no id that has a token")
    return Row(settings_at(chunk, position), penalties, mask, request.top_n_tokens)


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
