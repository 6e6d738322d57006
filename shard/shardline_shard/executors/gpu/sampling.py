"""Choose tokens on the GPU where a request allows it, as sampling/sampler.py specifies.

The host then reads two numbers for each request, and not the whole vocabulary's logits.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Choice, Chunk, ChunkResult
from shardline_shard.ops.gpu.runtime import Gpu
from shardline_shard.sampling.answers import Answerer, is_simple, predicting_positions
from shardline_shard.sampling.sampler import uniform

_HUGE = 1e37  # as on the host


class GpuSampler:
    def __init__(self, gpu: Gpu, answerer: Answerer) -> None:
        self._draws = gpu.has_float64  # float32 is too coarse to add up a vocabulary's chances
        self._answerer = answerer
        ids = answerer.choosable
        self._choosable = None if ids is None else torch.tensor(ids, device=gpu.device)

    def answer(
        self, plan: Sequence[Chunk], logits: Iterator[Tensor]
    ) -> list[ChunkResult | RequestError]:
        """`logits` are stretches of rows: one for each of the chunks' predicting positions."""
        own = [chunk if self._can_answer(chunk) else None for chunk in plan]
        by_row = (
            o for chunk, o in zip(plan, own, strict=True) for _ in predicting_positions(chunk)
        )
        rows = (r for part in logits for r in self._read(part, [*islice(by_row, len(part))]))
        results: list[ChunkResult | RequestError] = []
        for chunk, is_own in zip(plan, own, strict=True):
            if not is_own:
                results.append(self._answerer.answer(chunk, rows))
            elif isinstance(row := next(rows), Choice):
                results.append(ChunkResult(choice=row))
            else:
                results.append(self._answerer.answer(chunk, iter([row])))
        return results

    def _can_answer(self, chunk: Chunk) -> bool:
        return is_simple(chunk) and (self._draws or not chunk.request.sampling.is_random)

    def _read(self, logits: Tensor, chunks: list[Chunk | None]) -> Iterator[Any]:
        """For each row its Choice or, if the host must look at them, its logits."""
        chosen: dict[int, Choice] = {}
        for is_random in (False, True):
            alike = {
                row: chunk
                for row, chunk in enumerate(chunks)
                if chunk and chunk.request.sampling.is_random == is_random
            }
            if alike:
                choices = self._choose(logits[[*alike]].float(), [*alike.values()], is_random)
                chosen |= {r: c for r, c in zip(alike, choices, strict=True) if isfinite(c.logprob)}
        for row in chosen:
            if (chunk := chunks[row]) and chunk.request.on_logits:
                chunk.request.on_logits(logits[row].float().cpu().numpy())
        rest = [row for row in range(len(chunks)) if row not in chosen]
        on_host = iter(logits[rest].float().cpu().numpy() if rest else ())
        return (chosen.get(row) or next(on_host) for row in range(len(chunks)))

    def _choose(self, logits: Tensor, chunks: list[Chunk], is_random: bool) -> list[Choice]:
        """A row whose logits are not all finite gets a logprob of NaN."""
        requests, device = [chunk.request for chunk in chunks], logits.device
        scores = logits if self._choosable is None else logits[:, self._choosable]
        if is_random:
            coldness = [[min(1 / r.sampling.temperature, _HUGE)] for r in requests]
            fractions = [
                [uniform(r.sampling.seed, len(chunk.token_ids) - len(r.prompt_ids))]
                for r, chunk in zip(requests, chunks, strict=True)
            ]
            scores = scores - scores.amax(dim=1, keepdim=True)
            scores.mul_(torch.tensor(coldness, device=device)).clamp_(min=-_HUGE)
            running = scores.exp().cumsum(dim=1, dtype=torch.float64)
            targets = torch.tensor(fractions, dtype=torch.float64, device=device) * running[:, -1:]
            index = torch.searchsorted(running, targets, right=True).clamp(max=scores.shape[1] - 1)
        else:
            index = scores.argmax(dim=1, keepdim=True)

        ids = index if self._choosable is None else self._choosable[index]
        models = logits.log_softmax(dim=1).gather(1, ids)
        samplers = models if scores is logits else scores.log_softmax(dim=1).gather(1, index)
        is_finite = logits.isfinite().all(dim=1, keepdim=True)
        logprobs = torch.cat([models, samplers], dim=1).where(is_finite, torch.nan)
        rows = zip(requests, ids.tolist(), logprobs.tolist(), strict=True)
        return [Choice(id_, both[r.sampler_logprobs]) for r, (id_,), both in rows]
