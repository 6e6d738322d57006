"""List the ids that a request's penalties and bias change, as its tokens come."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.request import Request
from shardline_shard.sampling.sampler import HUGE


class Tally:
    """A row for each id: the id, its repetition penalty, and its bias. It follows from the ids
    alone, and is kept only so that a token costs the same however many came before it."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        own = self._sampling = request.sampling
        self._penalty = min(max(own.repetition_penalty, 1 / HUGE), HUGE)
        self._bias, self._counts = dict(own.logit_bias), Counter[int]()
        self._num_counted = len(request.prompt_ids)
        seen = {*request.prompt_ids} if self._penalty != 1 else set()
        ids = [*self._bias, *seen.difference(self._bias)]
        if not 0 <= min(ids, default=0) <= max(ids, default=0) < vocab_size:
            raise IndexError("a penalised or biased id is outside the vocabulary")
        self._row_of = dict(zip(ids, range(len(ids)), strict=True))
        self._table = np.zeros((len(ids) + 64, 3), np.float32)
        self._table[: len(ids), 0], self._table[:, 1] = ids, self._penalty
        for row, (each, bias) in enumerate(self._bias.items()):
            self._table[row, 1:] = self._penalty if each in seen else 1, bias

    def after(self, token_ids: Sequence[int], num_sure: int, end: int) -> NDArray[np.float32]:
        """For the token after the first `end`. Those past `num_sure` are drafts."""
        own = self._sampling
        for each in token_ids[self._num_counted : num_sure]:
            count = self._counts[each] = self._counts[each] + 1
            row = self._row_of.setdefault(each, len(self._row_of))
            if row == len(self._table):
                self._table = np.concatenate([self._table, self._table])
            bias = self._bias.get(each, 0) - own.frequency_penalty * count - own.presence_penalty
            self._table[row] = each, self._penalty, bias
        self._num_counted = num_sure
        if end == num_sure:
            return self._table[: len(self._row_of)]
        guess = copy(self)
        guess._table, guess._row_of = self._table.copy(), self._row_of.copy()
        guess._counts = self._counts.copy()
        return guess.after(token_ids, end, end)


def joined(
    tables: Mapping[int, NDArray[np.float32]], vocab_size: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The arguments of `sampler.penalise`, from the tables of some rows."""
    whole = np.concatenate([*tables.values()]).T
    starts = np.array([*tables], np.int32).repeat([*map(len, tables.values())]) * vocab_size
    return starts + whole[0].astype(np.int32), np.ascontiguousarray(whole[1:])
