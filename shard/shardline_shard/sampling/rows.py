"""What a step's rows of logits ask of the sampler, as the few numbers that go to their device."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Bans, Request
from shardline_shard.sampling.penalties import Tally
from shardline_shard.sampling.sampler import HUGE, LOWEST, Settings, uniform

NO_BANS = Bans()
FRACTION = Settings._fields.index("fraction")


class Extras(NamedTuple):
    """What few rows have."""

    penalties: NDArray[np.float32] | None = None  # see Tally
    mask: NDArray[np.uint8] | None = None  # of a grammar and any bans, packed
    num_top: int = 0


class Rows(NamedTuple):
    settings: NDArray[np.float64]  # [rows, the fields of Settings]
    extras: dict[int, Extras]  # by row


class Steering:
    """What a request asks of all its rows, worked out once."""

    __slots__ = "has_extras", "prompt_length", "seed", "settings", "tally"

    def __init__(self, request: Request) -> None:
        self.seed, self.prompt_length = request.seed, len(request.prompt_ids)
        self.settings = struct.pack(f"{len(Settings._fields)}d", *_settings(request))
        self.tally: Tally | None = None
        wishes = request.guide, request.top_n_tokens, request.on_logits, request.bans != NO_BANS
        self.has_extras = request.sampling.is_penalised or any(wishes)


def steerings_of(plan: Sequence[Chunk]) -> list[Steering]:
    return [
        chunk.notes.get("steering") or chunk.notes.setdefault("steering", Steering(chunk.request))
        for chunk in plan
    ]


def predicting_positions(chunk: Chunk) -> list[int]:
    """The positions whose logits are needed."""
    choosing = range(chunk.end - 1 - chunk.num_drafted, chunk.end) if chunk.samples else ()
    return [*(p - 1 for p in chunk.scored), *choosing]


def settings_at(steerings: Sequence[Steering], positions: Sequence[int]) -> NDArray[np.float64]:
    """For a token that is chosen after each of the positions."""
    table = np.frombuffer(bytearray().join([each.settings for each in steerings]))
    table = table.reshape(-1, len(Settings._fields))
    if table[:, FRACTION].max(initial=-1) >= 0:
        table[:, FRACTION] = [
            -1 if own.seed is None or at < 0 else uniform(own.seed, at)
            for own, position in zip(steerings, positions, strict=True)
            for at in [position + 1 - own.prompt_length]
        ]
    return table


def _settings(request: Request) -> Settings:
    if not (own := request.sampling).is_random:
        return Settings(sampler_logprobs=request.sampler_logprobs)
    return Settings(
        sampler_logprobs=request.sampler_logprobs,
        fraction=0,
        scale=min(1 / own.temperature, HUGE),
        floor=max(-HUGE * max(own.temperature, 1 / HUGE), LOWEST),
        top_k=own.top_k or HUGE,
        top_p=max(own.top_p, 1 / HUGE) if own.top_p < 1 else HUGE,
        typical_p=max(own.typical_p, 1 / HUGE) if own.typical_p < 1 else HUGE,
        most_gap=-math.log(own.min_p) if own.min_p else HUGE,
    )


def extras_at(
    chunk: Chunk, position: int, is_spelled: NDArray[np.bool_], eos_ids: Sequence[int]
) -> Extras:
    """This advances a grammar for good. Raises, so that a bad request reaches no other's row."""
    request, penalties, mask = chunk.request, None, None
    is_choice = position + 1 not in chunk.scored
    if is_choice and request.sampling.is_penalised:
        own: Steering = chunk.notes["steering"]
        own.tally = own.tally or Tally(request, len(is_spelled))
        penalties = own.tally.after(chunk.token_ids, chunk.end - chunk.num_drafted, position + 1)
    if is_choice and (request.guide or request.bans != NO_BANS):
        mask = np.packbits(_allowed(chunk, position, is_spelled, eos_ids), bitorder="little")
    return Extras(penalties, mask, request.top_n_tokens)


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
