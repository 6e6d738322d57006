"""The sampler's candidates on a CPU, where it pays to drop a token as soon as it is ruled out."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.sampling.sampler import LOWEST, Candidates, Column


class Narrowing(Candidates):
    """Of one row. It searches with numpy, since torch does not vectorise that."""

    def __init__(self, scores: Tensor, masks: Tensor | None) -> None:
        self.scores, self._size = scores, scores.shape[1]
        self._ids: NDArray[np.intp] | slice = slice(None)  # of the scores
        if masks is not None:
            bits = np.unpackbits(masks.numpy(), count=self._size, bitorder="little").view(bool)
            count = np.count_nonzero(bits)  # the ids with no token are usually just the last
            self._keep(slice(count) if bits[:count].all() else np.flatnonzero(bits))

    def temper(self, floor: Column, scale: Column) -> None:
        with np.errstate(all="ignore"):
            scores = (scores := self.scores.numpy()) - scores.max()
        if not scores.min() >= floor:
            scores = np.fmax(scores, floor)  # NaN too, which would derail the search
        self.scores = torch.from_numpy(np.multiply(scores, np.float32(scale), out=scores))

    def keep_nearest(self, distances: Tensor, weights: Tensor, amount: Column) -> None:
        """As integers, distances keep their order. Three histograms give the last one's bits."""
        keys, masses, left = distances.numpy()[0].view(np.uint32), weights.numpy()[0], float(amount)
        sample, near = keys[::61].copy(), None
        for rank in (len(sample) // 512, len(sample) // 16):  # the nearest few usually do
            sample.partition(rank)
            places = (keys <= sample[rank]).nonzero()[0]
            if (own := masses.take(places)).sum(dtype=np.float64) >= left:
                keys, masses, near = keys.take(places), own, places
                break
        tied = keys
        for shift in (20, 10, 0):
            if len(tied) > 1:
                digits = (tied >> shift) - (tied.min() >> shift)
                running = np.bincount(digits, masses).cumsum()
                digit = min(int(running.searchsorted(left)), len(running) - 1)
                left -= running[digit - 1] if digit else 0
                places = (digits == digit).nonzero()[0]
                tied, masses = tied.take(places), masses.take(places)
        places = (keys <= tied[0]).nonzero()[0]
        self._keep(places if near is None else near.take(places))

    def keep_within(self, distances: Tensor, limit: Column) -> None:
        own = distances.numpy()[0]  # of which none is 0, if the logits are not finite
        self._keep(np.flatnonzero(own <= max(np.float32(limit), own.min())))

    def best(self) -> Column:
        return self._id_at(self.scores.numpy().argmax())

    def draw(self, fraction: Column) -> Column:
        running = self.scores.softmax(1).numpy().cumsum(dtype=np.float64)
        return self._id_at(running.searchsorted(fraction * running[-1], side="right"))

    def logprobs(self) -> Tensor:
        if (own := super().logprobs()).shape[1] == self._size:
            return own
        whole = np.full(self._size, LOWEST, np.float32)
        whole[self._ids] = own.numpy()[0]
        return torch.from_numpy(whole[None])

    @staticmethod
    def report(ids: float, logprobs: Tensor, logits: Tensor) -> Tensor:
        checksum = float(logits.numpy().min()) + float(logits.numpy().max())
        return torch.from_numpy(np.array([[ids, logprobs.numpy()[0, int(ids)], checksum]]))

    def _id_at(self, place: np.intp) -> int:
        return int(place if isinstance(self._ids, slice) else self._ids[place])

    def _keep(self, places: NDArray[np.intp] | slice) -> None:
        self._ids = places if isinstance(self._ids, slice) else self._ids[places]
        self.scores = torch.from_numpy(self.scores.numpy()[0][places][None])
