"""Check that a probe's tokens follow from its logits, by sorting them on the host."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline_shard.base.request import Sampling
from shardline_shard.engine.engine import Engine
from shardline_shard.sampling.sampler import uniform
from shardline_shard.startup.selfcheck.probes import generate
from shardline_shard.startup.selfcheck.traffic import Probe

# A device adds up a vocabulary's chances in float32, with an exponential of its own.
CHANCE_TOLERANCE = 2e-3
LOGPROB_TOLERANCE = 0.02


class Sieve:
    """A grammar that allows every third id, and others at each position."""

    is_quick = True

    def __init__(self, vocab_size: int) -> None:
        self._ids, self.compiled = np.arange(vocab_size), Future[Any]()
        self.compiled.set_result(None)

    def follow(self, on_ready: Callable[[], None]) -> None: ...

    def look_ahead(self, token_ids: Sequence[int], prompt_length: int) -> None: ...

    def allowed(self, token_ids: Sequence[int], prompt_length: int) -> Any:
        return self._ids % 3 == len(token_ids) % 3


def run_steered(engine: Engine, prompt_ids: tuple[int, ...], vocab_size: int) -> list[Probe]:
    """The stages that the other probes leave out: two probes together, and one alone."""
    nucleus = Sampling(repetition_penalty=3, temperature=0.8, top_p=0.7, seed=1)
    typical = Sampling(presence_penalty=2, temperature=1.2, top_k=50, typical_p=0.6, seed=2)
    # A penalty shows only if a token that it touches was likely, and a reward makes those so.
    biased = Sampling(
        repetition_penalty=0.3, frequency_penalty=2, logit_bias=((prompt_ids[-1], 5),)
    )
    probes = [
        Probe("the probe of top-p", prompt_ids, nucleus),
        Probe("the probe of typical-p", prompt_ids, typical),
        Probe("the probe of bias and masks", prompt_ids, biased, guide=Sieve(vocab_size)),
    ]
    for some in (probes[:2], probes[2:]):
        generate(engine, some, num_tokens=6)
    return probes


def wrong_choice(engine: Engine, probes: Iterable[Probe]) -> str | None:
    """The first, in words."""
    spelled = torch.tensor([*engine.vocabulary.tokenizer.get_vocab().values()])
    for probe in probes:
        size = len(probe.logits[0])
        mask = torch.full((size,), -torch.inf).index_fill(0, spelled[spelled < size], 0)
        rows = zip(probe.logits, probe.generated_ids, probe.reported, strict=True)
        for position, (logits, token_id, reported) in enumerate(rows):
            given = f"{probe.label} was given token {token_id}"
            scores = _steered(probe, position, logits + mask)
            if not _may_choose(probe.sampling, position, scores, token_id):
                return f"{given}, which its logits and its sampling settings do not lead to"
            expected = logits.log_softmax(dim=0)[token_id].item()
            if not abs(reported - expected) <= LOGPROB_TOLERANCE:
                return f"{given} with logprob {reported:.3f}, where its logits give {expected:.3f}"
    return None


def _steered(probe: Probe, position: int, scores: Tensor) -> Tensor:
    own, generated = probe.sampling, probe.generated_ids[:position]
    seen = scores[ids := [*probe.prompt_ids, *generated]]
    scores[ids] = (seen / own.repetition_penalty).where(seen > 0, seen * own.repetition_penalty)
    for each in {*generated}:
        scores[each] -= own.frequency_penalty * generated.count(each) + own.presence_penalty
    for each, bias in own.logit_bias:
        scores[each] += bias
    if probe.guide:
        scores[~probe.guide.allowed(ids, len(probe.prompt_ids))] = -torch.inf
    return scores


def _may_choose(own: Sampling, position: int, scores: Tensor, token_id: int) -> bool:
    if not 0 <= token_id < len(scores):
        return False
    if not own.is_random:  # a device may round a penalty its own way
        return bool(scores[token_id] >= scores.max() - 1e-4 * own.is_penalised)
    if own.top_k:
        least = scores.topk(min(own.top_k, len(scores))).values[-1]
        scores = scores.masked_fill(scores < least, -torch.inf)
    for slack in (0, -CHANCE_TOLERANCE, CHANCE_TOLERANCE):  # a token at a filter's very edge
        chances = (scores / own.temperature).softmax(dim=0)
        if own.top_p < 1:
            chances = _nearest(chances, -chances, own.top_p + slack)
        if own.typical_p < 1:
            distances = (chances.log() - chances.xlogy(chances).sum() + slack).abs()
            chances = _nearest(chances, distances, own.typical_p + slack)
        before, chance = chances[:token_id].sum().item(), chances[token_id].item()
        past = uniform(own.seed, position) - before
        if chance > 0 and -CHANCE_TOLERANCE <= past <= chance + CHANCE_TOLERANCE:
            return True
    return False


def _nearest(chances: Tensor, distances: Tensor, mass: float) -> Tensor:
    ranked, order = distances.sort()
    kept = chances * (distances <= ranked[(chances[order].cumsum(0)[:-1] < mass).sum()])
    return kept / kept.sum()
