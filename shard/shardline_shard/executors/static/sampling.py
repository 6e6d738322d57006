"""Greedy choice, and a draw at a temperature, inside the graph, as the host's sampler does them.

Sound logits make no infinity here. A NeuronCore transposes by a product, which turns one into NaN.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Choice, Chunk
from shardline_shard.sampling.sampler import uniform

GREEDY = (1.0, -1.0)
LOWEST = -3e38
STRETCH = 256  # a running sum costs the square of its length, so a draw takes two short ones


def draw_for(chunk: Chunk) -> tuple[float, float]:
    """One over the temperature, and the fraction of the probability at which to choose."""
    own, position = chunk.request.sampling, len(chunk.token_ids) - len(chunk.request.prompt_ids)
    if not own.is_random:
        return GREEDY
    return min(1 / own.temperature, 1e30), uniform(own.seed, position)


def read_choice(chunk: Chunk, row: list[float]) -> Choice | None:
    """From a row of `choose`. None if the logits were not finite."""
    token_id, model_logprob, sampler_logprob, num_faults = row
    logprob = sampler_logprob if chunk.request.sampler_logprobs else model_logprob
    return Choice(int(token_id), logprob) if num_faults == 0 else None


def choose(logits: Tensor, draws: Tensor, is_spelled: Tensor) -> Tensor:
    """[rows, vocabulary], [rows, 2] from `draw_for`, and 1 for each id with a token -> [rows, 4]

    Ids are float32 here, which is exact for any vocabulary.
    """
    scale, fraction, is_unspelled = draws[:, :1], draws[:, 1:], is_spelled == 0
    best = logits.masked_fill(is_unspelled, LOWEST).amax(1, keepdim=True)
    scores = ((logits - best) * scale).masked_fill(is_unspelled, LOWEST)
    is_best = ((logits == best) & ~is_unspelled).float()
    weights = torch.where(fraction < 0, is_best, scores.exp())

    stretches = F.pad(weights, (0, -weights.shape[1] % STRETCH)).view(len(weights), -1, STRETCH)
    sums = stretches.sum(2)
    target = fraction.clamp(min=0) * sums.sum(1, keepdim=True)
    stretch, order = _first_past(sums, target), _indices(sums)
    target = target - sums.masked_fill(order >= stretch, 0).sum(1, keepdim=True)
    within = stretches.masked_fill((order != stretch)[:, :, None], 0).sum(1)
    token = stretch * STRETCH + _first_past(within, target)

    own = logits.masked_fill(_indices(logits) != token, 0).sum(1, keepdim=True)
    top = logits.amax(1, keepdim=True)
    model_logprob = own - top - (logits - top).exp().sum(1, keepdim=True).log()
    sampler_logprob = (own - best) * scale - scores.exp().sum(1, keepdim=True).log()
    num_faults = (~(logits.abs() < torch.inf)).float().sum(1, keepdim=True)
    return torch.cat([token, model_logprob, sampler_logprob, num_faults], dim=1)


def _first_past(weights: Tensor, target: Tensor) -> Tensor:
    """Where each row's running sum passes its target. Rounding cannot land it on a weight of 0."""
    indices, is_empty = _indices(weights).expand_as(weights), weights <= 0
    last = indices.masked_fill(is_empty, 0).amax(1, keepdim=True)
    is_early = is_empty | (weights.cumsum(1) <= target)
    return torch.where(is_early, last, indices).amin(1, keepdim=True)


def _indices(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], dtype=torch.float32, device=rows.device)
