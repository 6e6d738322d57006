"""Random steps for the sampler, and their comparison with the reference.

`make trial` uses them where pytest is not installed.
"""

import random
from unittest.mock import patch

import numpy as np
import torch

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Request, Sampling
from shardline_shard.sampling.rows import predicting_positions
from shardline_shard.sampling.sampler import uniform
from tests.support import reference_sampler

ROUNDING = 2e-5  # of a row's probability: a few tokens of the flattest and largest vocabulary
OPTIONS = {
    "min_p": [0.002, 0.3, 1.0],
    "top_k": [1, 3, 40, 3000, 2**32 - 1],
    "top_p": [0.0, 0.3, 0.9, 0.999],
    "typical_p": [0.2, 0.9],
    "repetition_penalty": [0.5, 1.5, 9.0],
    "presence_penalty": [-2.0, 0.5],
    "frequency_penalty": [-1.0, 2.0],
}


class Sieve:
    """A grammar that allows other ids after each token, and notes the most that it was shown."""

    def __init__(self, size):
        self._masks, self.shown = np.random.default_rng(0).random((3, size + 5)) < 0.5, []

    def allowed(self, token_ids, prompt_length):
        self.shown = max(self.shown, [*token_ids], key=len)
        return self._masks[token_ids[-1] % 3]


def random_step(seed, size, count, choosable=None):
    """A plan, and the logits of each chunk. Most drafts are right, and a few logits not finite."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    plan, all_logits = [], []
    for _ in range(count):
        chunk = _random_chunk(rng, size)
        shape = len(positions := predicting_positions(chunk)), size
        logits = rng.choice([0.3, 2, 5]) * torch.randn(shape, generator=generator)
        logits = logits.to(rng.choice([torch.bfloat16, torch.float32])).float()  # some with ties
        logits[:, chunk.token_ids[-3:]] = logits.max() if positions else 0  # so penalties tell
        for row, position in zip(logits.numpy(), positions, strict=True):
            if chunk.end - chunk.num_drafted <= position + 1 < chunk.end and rng.random() < 0.7:
                so_far = chunk.token_ids[: position + 1]
                choice = reference_sampler.choose(row, chunk.request, so_far, choosable)
                chunk.token_ids[position + 1] = choice.id
            if rng.random() < 0.04:
                row[rng.randrange(size)] = rng.choice([np.nan, np.inf, -np.inf])
        if chunk.request.guide:
            chunk.request.guide.shown = []
        plan.append(chunk)
        all_logits.append(logits)
    return plan, all_logits


def _random_chunk(rng, size):
    options = {name: rng.choice(each) for name, each in OPTIONS.items() if rng.random() < 0.25}
    ids = [rng.randrange(size) for _ in range(rng.choice([3, 3, 700]))]
    prompt = tuple(ids)
    if rng.random() < 0.2:
        options["logit_bias"] = (*{ids[-1]: 3.0, rng.randrange(size): 9.0}.items(),)
    temperature = rng.choice([0.0, 0.0, 0.7, 1.0, 1.0, 3.0, 1e-40, 1e30])
    request = Request(
        prompt,
        9,
        sampling=Sampling(temperature=temperature, seed=rng.randrange(2**64), **options),
        top_n_tokens=rng.choice([0, 0, 0, 4]),
        sampler_logprobs=rng.random() < 0.5,
        guide=Sieve(size) if rng.random() < 0.2 else None,
    )
    if rng.random() < 0.25:
        end = len(ids) - (rng.random() < 0.3)
        return Chunk(request, ids, 0, end, [], range(1, rng.choice([1, 3])), length=len(ids))
    num_drafted = rng.choice([0, 0, 3])
    ids += rng.choices([ids[-1], rng.randrange(size)], k=rng.randrange(1, 4) + num_drafted)
    start, end = len(ids) - 1 - num_drafted, len(ids)
    return Chunk(request, ids, start, end, [], range(0), num_drafted, length=end)


def assert_as_reference(plan, logits, results, choosable=None):
    """Returns how many chunks were excused, for a draw within rounding of a boundary."""
    num_excused = 0
    for chunk, rows, ours in zip(plan, logits, results, strict=True):
        shown = chunk.request.guide and chunk.request.guide.shown
        theirs = reference_sampler.answer(chunk, rows.numpy(), choosable)
        if isinstance(theirs, RequestError):
            assert ours.code is theirs.code
            continue
        if shown:
            confirmed = chunk.token_ids[: chunk.end - chunk.num_drafted + len(ours.confirmed)]
            assert shown in (confirmed, [*confirmed, ours.choice.id])
        pairs = zip([*ours.scored, *ours.choices], [*theirs.scored, *theirs.choices], strict=False)
        for index, (one, other) in enumerate(pairs):
            if one.id != other.id:
                so_far = chunk.token_ids[: predicting_positions(chunk)[index] + 1]
                low, high = _within_rounding(rows[index].numpy(), chunk.request, so_far, choosable)
                assert low <= one.id <= high, (chunk.request.sampling, one, other)
                num_excused += 1
                break
            assert [i for i, _ in one.top] == [i for i, _ in other.top], chunk.request.sampling
            numbers = ([each.logprob, *(p for _, p in each.top)] for each in (one, other))
            for got, due in zip(*numbers, strict=True):
                assert got == due or abs(got - due) <= max(1e-4, 1e-5 * abs(due)) < np.inf
        else:
            assert (len(ours.scored), len(ours.choices)) == (
                len(theirs.scored),
                len(theirs.choices),
            )
    return num_excused


def _within_rounding(*arguments):
    for shift in (-ROUNDING, ROUNDING):
        with patch.object(reference_sampler, "uniform", lambda *at, s=shift: uniform(*at) + s):
            yield reference_sampler.choose(*arguments).id
