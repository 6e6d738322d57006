"""Answer a step's chunks from their logits."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice, Chunk, ChunkResult
from shardline_shard.sampling import sampler
from shardline_shard.sampling.narrowing import Narrowing
from shardline_shard.sampling.rows import Row, penalties_of, predicting_positions, row_at
from shardline_shard.sampling.sampler import LOWEST, Candidates, Settings

log = logging.getLogger(__name__)

NON_FINITE = (
    "The model's logits hold NaN or infinity. In float16 that is usually an overflow, which "
    "--dtype bfloat16 or float32 avoids; otherwise the weights may be damaged."
)


class Answer:
    """A chunk's, so far."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.waiting = chunk, deque(predicting_positions(chunk))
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


Place = tuple[Answer, int]  # whose a row of logits is, and at which position
Choose = Callable[[Tensor, list[Row]], tuple[Tensor, Tensor]]  # gives what `sampler.choose` does


class Answerer:
    def __init__(
        self, vocab_size: int, spelled_ids: Collection[int], eos_ids: Iterable[int] = ()
    ) -> None:
        """`spelled_ids` are the ids that have a token. No other is ever chosen or listed."""
        self.vocab_size = vocab_size
        self._eos_ids = [each for each in eos_ids if each < vocab_size]
        self._is_spelled = np.zeros(vocab_size, np.bool_)
        self._is_spelled[[i for i in spelled_ids if i < vocab_size]] = True
        self._unspelled = torch.from_numpy(np.flatnonzero(~self._is_spelled))
        self.spelled_mask = np.packbits(self._is_spelled, bitorder="little")

    def answer(
        self, plan: Sequence[Chunk], stretches: Iterable[Tensor]
    ) -> list[ChunkResult | RequestError]:
        """`stretches` have a row of logits for each of the chunks' predicting positions."""
        answers = [Answer(chunk) for chunk in plan]
        places = iter([(answer, position) for answer in answers for position in answer.waiting])
        for logits in stretches:
            if logits.device.type != "cpu":
                self.settle([*islice(places, len(logits))], logits.float(), self._choose)
                continue
            # Here each row goes alone, so not one bit of its result depends on the others.
            for index, place in enumerate(islice(places, logits.shape[0])):
                try:
                    self.settle([place], logits[index : index + 1].float(), self._choose)
                except Exception as error:
                    place[0].fail(error)
        return [answer.result() for answer in answers]

    def settle(self, places: Sequence[Place | None], logits: Tensor, choose: Choose) -> None:
        """One round does for all rows but a grammar's drafts, which wait for the row before."""
        while ready := self._ready(places):
            choices, logprobs = choose(logits, [ready.get(i, Row()) for i in range(len(places))])
            for index, (token_id, logprob, checksum) in enumerate(choices.tolist()):
                answer, position = places[index] or (None, 0)
                if not (index in ready and answer and answer.waiting):
                    continue
                if not math.isfinite(checksum):
                    answer.fail(RequestError(ErrorCode.NON_FINITE, NON_FINITE))
                    continue
                count, show = ready[index].num_top, answer.chunk.request.on_logits
                top = self._top(logprobs[index], count) if count else []
                answer.add(Choice(int(token_id), logprob, top))
                if show and position + 1 not in answer.chunk.scored:
                    show(logits.cpu()[index])

    def masks_of(self, rows: list[Row]) -> NDArray[np.uint8]:
        return np.array([self.spelled_mask if row.mask is None else row.mask for row in rows])

    def _ready(self, places: Sequence[Place | None]) -> dict[int, Row]:
        ready = {}
        for index, place in enumerate(places):
            if place and (answer := place[0]).is_ready_for(place[1]):
                try:
                    ready[index] = row_at(answer.chunk, place[1], self._is_spelled, self._eos_ids)
                except Exception as error:
                    answer.fail(error)
        return ready

    def _choose(self, logits: Tensor, rows: list[Row]) -> tuple[Tensor, Tensor]:
        def send(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values).to(logits.device, non_blocking=True)

        def column(values: Sequence[float]) -> sampler.Column:
            return send(np.array(values, np.float32)[:, None]) if len({*values}) > 1 else values[0]

        scores, masks, settings = logits, None, rows[0].settings
        if any(row.penalties is not None for row in rows):
            scores = sampler.penalise(logits, *map(send, penalties_of(rows, self.vocab_size)))
        if self._unspelled.numel() or any(row.mask is not None for row in rows):
            masks = send(self.masks_of(rows))
        if rows[1:]:
            settings = Settings(*map(column, zip(*(row.settings for row in rows), strict=True)))
        kind = Narrowing if logits.device.type == "cpu" else Candidates
        return sampler.choose(logits, kind(scores, masks), settings)

    def _top(self, logprobs: Tensor, count: int) -> list[tuple[int, float]]:
        """Best first, and of those that tie, the lowest ids."""
        logprobs = logprobs.index_fill(0, self._unspelled.to(logprobs.device), LOWEST)
        least = logprobs.topk(min(count, len(logprobs))).values[-1].clamp(min=LOWEST / 2)
        ids = (logprobs >= least).nonzero()[:, 0]
        ids = ids[logprobs[ids].argsort(descending=True, stable=True)[:count]]
        return [*zip(ids.tolist(), logprobs[ids].tolist(), strict=True)]
