"""Run the sampler for one vocabulary, wherever torch holds the logits."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.base.plan import Chunk
from shardline_shard.ops.transfers import send
from shardline_shard.sampling import sampler
from shardline_shard.sampling.narrowing import Narrowing
from shardline_shard.sampling.penalties import joined
from shardline_shard.sampling.rows import Extras, Rows, extras_at
from shardline_shard.sampling.sampler import LOWEST, Candidates, Settings

# From the logits, the scores, any masks and the settings: the reports, and the scores drawn from.
Kernel = Callable[[Tensor, Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]]


class Chooser:
    def __init__(
        self, vocab_size: int, spelled_ids: Collection[int], eos_ids: Iterable[int] = ()
    ) -> None:
        """`spelled_ids` are the ids that have a token. No other is ever chosen or listed."""
        self.vocab_size = vocab_size
        self.kernel: Kernel | None = None  # a device's own, for all the stages after the penalties
        self._eos_ids = [each for each in eos_ids if each < vocab_size]
        self._is_spelled = np.zeros(vocab_size, np.bool_)
        self._is_spelled[[i for i in spelled_ids if i < vocab_size]] = True
        self._unspelled = np.flatnonzero(~self._is_spelled)
        self.spelled_mask = np.packbits(self._is_spelled, bitorder="little")

    def extras_at(self, chunk: Chunk, position: int) -> Extras:
        return extras_at(chunk, position, self._is_spelled, self._eos_ids)

    def penalties_of(self, rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.float32]] | None:
        own = {row: e.penalties for row, e in rows.extras.items() if e.penalties is not None}
        return joined(own, self.vocab_size) if own else None

    def masks_of(self, rows: Rows) -> NDArray[np.uint8] | None:
        """None if no row has one of its own."""
        if not (own := {row: e.mask for row, e in rows.extras.items() if e.mask is not None}):
            return None
        masks = self.spelled_mask[None].repeat(len(rows.settings), 0)
        masks[[*own]] = [*own.values()]
        return masks

    def choose(self, logits: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        device, table = logits.device, rows.settings
        scores = logits = logits if self.kernel else logits.float()
        if penalties := self.penalties_of(rows):
            scores = sampler.penalise(logits.float(), *(send(each, device) for each in penalties))
        if (own := self.masks_of(rows)) is None and len(self._unspelled):
            own = self.spelled_mask[None]
        masks = None if own is None else send(own, device)
        if not self.kernel and device.type == "cpu":
            return sampler.choose(logits, Narrowing(scores, masks), Settings(*table[0].tolist()))

        sent = send(table.astype(np.float32), device)
        if self.kernel:
            choices, left = self.kernel(logits, scores, masks, sent)
            if any(extras.num_top for extras in rows.extras.values()):
                left = torch.where(sent[:, 1:2] > 0, left, logits).log_softmax(1)
            return choices, left
        is_alike = (table == table[0]).all(0)
        columns = (
            x if is_alike[i] else sent[:, i : i + 1] for i, x in enumerate(table[0].tolist())
        )
        return sampler.choose(logits, Candidates(scores, masks), Settings(*columns))

    def top(self, logprobs: Tensor, count: int) -> list[tuple[int, float]]:
        """Best first, and of those that tie, the lowest ids."""
        logprobs = logprobs.index_fill(0, send(self._unspelled, logprobs.device), LOWEST)
        least = logprobs.topk(min(count, len(logprobs))).values[-1].clamp(min=LOWEST / 2)
        ids = (logprobs >= least).nonzero()[:, 0]
        ids = ids[logprobs[ids].argsort(descending=True, stable=True)[:count]]
        return [*zip(ids.tolist(), logprobs[ids].tolist(), strict=True)]
