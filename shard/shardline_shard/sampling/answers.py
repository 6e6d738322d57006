"""Answer a step's chunks from their logits.

Tokens are first chosen on the device, where the next step can take them, and only then read.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice, Chunk, ChunkResult
from shardline_shard.ops.spans import Integers, integers
from shardline_shard.ops.transfers import fetch, send
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.rows import (
    Extras,
    Rows,
    predicting_positions,
    settings_at,
    steerings_of,
)
from shardline_shard.sampling.sampler import Settings

log = logging.getLogger(__name__)

NON_FINITE = (
    "The model's logits hold NaN or infinity. In float16 that is usually an overflow, which "
    "--dtype bfloat16 or float32 avoids; otherwise the weights may be damaged."
)

Choose = Callable[[Tensor, Rows], tuple[Tensor, Tensor]]  # gives what `sampler.choose` does
Fetched = Callable[[], NDArray[Any]]


class Places(NamedTuple):
    """Some rows of one tensor of logits."""

    rows: Sequence[int]
    chunks: Sequence[int]  # whose each is, by its index in the plan
    positions: Sequence[int]


class Answer:
    """So far, of a chunk that asks for more than one plain token."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.waiting = chunk, deque(predicting_positions(chunk))
        request = chunk.request
        # Otherwise nothing depends on reading its row, and nothing wide is kept until then.
        self.is_urgent = len(self.waiting) > 1 or request.top_n_tokens or request.on_logits
        self._scored: list[Choice] = []
        self._chosen: list[Choice] = []
        self._error: RequestError | None = None

    def is_ready_for(self, position: int) -> bool:
        """A grammar cannot go back, so it is shown a draft only once that is confirmed."""
        if not self.waiting or position < self.waiting[0]:
            return False
        is_guided = self.chunk.request.guide and position + 1 not in self.chunk.scored
        return position == self.waiting[0] or not is_guided

    def add(self, choice: Choice) -> None:
        following = self.waiting.popleft() + 1
        (self._scored if following in self.chunk.scored else self._chosen).append(choice)
        if self._chosen and self.waiting and choice.id != self.chunk.token_ids[following]:
            self.waiting.clear()  # every row after a wrong draft was computed from that token

    def fail(self, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("Could not choose a request's token", exc_info=error)
            error = RequestError(
                ErrorCode.INTERNAL, f"The shard could not choose a token: {error!r}"
            )
        self._error = error
        self.waiting.clear()

    def result(self) -> ChunkResult | RequestError:
        # The request may end before a fault among its drafts. If not, its next step meets it again.
        if not self._chosen:
            return self._error or ChunkResult(self._scored)
        return ChunkResult(self._scored, self._chosen[-1], self._chosen[:-1])


Ready = dict[int, tuple[Answer, int, Extras]]  # by row: whose it is, its position, what it asks


class Answers:
    """A step's. The usual chunk is handled with all like it, in arrays."""

    def __init__(self, chooser: Chooser, plan: Sequence[Chunk]) -> None:
        self._chooser, self._steerings, self._plan = chooser, steerings_of(plan), plan
        odd = [i for i, c in enumerate(plan) if c.end != c.length or c.scored or c.num_drafted]
        extra = [index for index, own in enumerate(self._steerings) if own.has_extras]
        self._own = {index: Answer(plan[index]) for index in {*odd, *extra}}

        chunks, positions = [*range(len(plan))], [chunk.end - 1 for chunk in plan]
        for index in reversed(odd):
            positions[index : index + 1] = waiting = self._own[index].waiting
            chunks[index : index + 1] = [index] * len(waiting)
        self.places = Places(range(len(chunks)), chunks, positions)  # all that need logits, in turn

        self.choices: list[Tensor] = []  # on the device, from each call of the sampler
        self.origins = np.zeros((2, len(plan)), np.int64)  # each chunk's token: its call, and row
        self._fetched: list[Fetched] = []
        self._unread: list[Callable[[], object]] = []
        self._results: dict[int, ChunkResult | RequestError] = {}

    def choose(self, stretches: Iterable[Tensor]) -> "Answers":
        """They have a row of logits for each of `places`."""
        (_, chunks, positions), end = self.places, 0
        settings = self.settings(self.places, len(chunks))
        for logits in stretches:
            # On a CPU each row goes alone, so not one bit of its result depends on the others.
            is_alone = not self._chooser.kernel and logits.device.type == "cpu"
            for part in logits.split(1) if is_alone and len(logits) > 1 else [logits]:
                own = slice(end, end := end + part.shape[0])
                places = Places(range(own.stop - own.start), chunks[own], positions[own])
                try:
                    self.settle(places, part, settings[own], self._chooser.choose)
                except Exception as error:
                    if not is_alone:
                        raise
                    index = chunks[own.start]
                    self._own.setdefault(index, Answer(self._plan[index])).fail(error)
        return self

    def settings(self, places: Places, num_rows: int) -> NDArray[np.float64]:
        """The other rows choose greedily."""
        table = settings_at([*map(self._steerings.__getitem__, places.chunks)], places.positions)
        for at, (answer, position) in self._among(places, range(len(table))).items():
            if position + 1 in answer.chunk.scored:
                table[at] = Settings(given=answer.chunk.token_ids[position + 1])
        if len(table) == num_rows:
            return table
        whole = np.array([Settings()]).repeat(num_rows, 0)
        whole[integers(places.rows)] = table
        return whole

    def settle(
        self, places: Places, logits: Tensor, settings: NDArray[np.float64], choose: Choose
    ) -> None:
        """One round does for all rows but a grammar's drafts, which wait for the row before."""
        own, chunks = self._among(places, places.rows), integers(places.chunks)
        rows, ready = integers(places.rows), self._ready(own)
        is_first = len(own) < len(rows)
        while ready or is_first:
            extras = {row: each[2] for row, each in ready.items()}
            choices, logprobs = choose(logits, Rows(settings, extras))
            is_new = slice(None) if is_first else np.isin(rows, [*ready])
            self.origins[0, chunks[is_new]] = len(self.choices)
            self.origins[1, chunks[is_new]] = rows[is_new]
            self.choices.append(choices)
            self._fetched.append(fetched := fetch(choices))
            if is_first:
                self._unread.append(partial(self._read_plain, fetched, rows, places.chunks))
            if not any(answer.is_urgent for answer, _, _ in ready.values()):
                self._unread.append(partial(self._read, fetched, ready, None))
                return
            self._read(fetched, ready, (cache(logits.cpu), logprobs))
            ready, is_first = self._ready(own), False

    def wait_for(self, values: Tensor) -> None:
        """So that a step ends only once its last run has, even if that has nothing to read."""
        self._unread.append(fetch(values))

    def resolve(self, token_ids: Integers) -> Tensor:
        """The next step's ids, on the device, with this step's choices for the negative ones."""
        if not self.choices:  # every request has failed
            return torch.from_numpy(token_ids.clip(0))
        calls, rows = self.origins[:, (-1 - token_ids).clip(0)]
        firsts = np.cumsum([0, *(each.shape[0] for each in self.choices)])
        choices = torch.cat(self.choices) if self.choices[1:] else self.choices[0]
        given, places = send(np.stack([token_ids, firsts[calls] + rows]), choices.device)
        # Whatever a faulty row chose, it must not be an index that ends the device.
        chosen = choices[places, 0].long().clamp_(0, self._chooser.vocab_size - 1)
        return torch.where(given < 0, chosen, given)

    def token_of(self, chunk: int) -> int:
        """This waits for it."""
        call, row = self.origins[:, chunk]
        return int(self._fetched[call]()[row, 0]) if self._fetched else 0

    def results(self) -> list[ChunkResult | RequestError]:
        while self._unread:
            self._unread.pop()()
        self._results.update({index: answer.result() for index, answer in self._own.items()})
        return [*map(self._results.__getitem__, range(len(self._plan)))]

    def _among(self, places: Places, keys: Sequence[int]) -> dict[int, tuple[Answer, int]]:
        each = zip(keys, places.chunks, places.positions, strict=True) if self._own else ()
        return {key: (self._own[index], at) for key, index, at in each if index in self._own}

    def _ready(self, own: dict[int, tuple[Answer, int]]) -> Ready:
        ready = {}
        for row, (answer, position) in own.items():
            if answer.is_ready_for(position):
                try:
                    ready[row] = answer, position, self._chooser.extras_at(answer.chunk, position)
                except Exception as error:
                    answer.fail(error)
        return ready

    def _read_plain(self, fetched: Fetched, rows: Integers, chunks: Sequence[int]) -> None:
        ids, logprobs, checksums = fetched()[rows].T
        choices = map(Choice, ids.astype(np.int64).tolist(), logprobs.tolist())
        self._results.update(zip(chunks, map(ChunkResult, repeat(()), choices), strict=True))
        for at in np.flatnonzero(~np.isfinite(checksums)).tolist():
            self._results[chunks[at]] = RequestError(ErrorCode.NON_FINITE, NON_FINITE)

    def _read(
        self, fetched: Fetched, ready: Ready, wide: tuple[Callable[[], Tensor], Tensor] | None
    ) -> None:
        """`wide` is the logits and the logprobs."""
        reports = fetched().tolist() if ready else []
        for row, (answer, position, extras) in ready.items():
            token_id, logprob, checksum = reports[row]
            if answer.waiting and not math.isfinite(checksum):
                answer.fail(RequestError(ErrorCode.NON_FINITE, NON_FINITE))
            elif answer.waiting:
                count, show = extras.num_top, answer.chunk.request.on_logits
                top = self._chooser.top(wide[1][row], count) if wide and count else ()
                answer.add(Choice(int(token_id), logprob, top))
                if wide and show and position + 1 not in answer.chunk.scored:
                    show(wide[0]()[row].float())


def answer(
    chooser: Chooser, plan: Sequence[Chunk], stretches: Iterable[Tensor]
) -> list[ChunkResult | RequestError]:
    """`stretches` have a row of logits for each of the chunks' predicting positions."""
    return Answers(chooser, plan).choose(stretches).results()
