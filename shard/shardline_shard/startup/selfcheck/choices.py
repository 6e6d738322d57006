"""Check that a probe's tokens follow from its logits, whichever sampler chose them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardline_shard.engine.engine import Engine
from shardline_shard.sampling.sampler import uniform
from shardline_shard.startup.selfcheck.probes import Probe

# A device adds up a vocabulary's chances in float32, with an exponential of its own.
CHANCE_TOLERANCE = 2e-3
LOGPROB_TOLERANCE = 0.02


def wrong_choice(engine: Engine, probes: Iterable[Probe]) -> str | None:
    """The first, in words. Probes use no more than a temperature and top-k."""
    spelled = torch.tensor([*engine.vocabulary.tokenizer.get_vocab().values()])
    for probe in probes:
        size = len(probe.logits[0])
        mask = torch.full((size,), -torch.inf).index_fill(0, spelled[spelled < size], 0)
        rows = zip(probe.logits, probe.generated_ids, probe.reported, strict=True)
        for position, (logits, token_id, reported) in enumerate(rows):
            given = f"{probe.label} was given token {token_id}"
            if not _may_choose(probe, position, logits + mask, token_id):
                return f"{given}, which its logits and its sampling settings do not lead to"
            expected = logits.log_softmax(dim=0)[token_id].item()
            if not abs(reported - expected) <= LOGPROB_TOLERANCE:
                return f"{given} with logprob {reported:.3f}, where its logits give {expected:.3f}"
    return None


def _may_choose(probe: Probe, position: int, scores: Tensor, token_id: int) -> bool:
    own = probe.sampling
    if not 0 <= token_id < len(scores):
        return False
    if not own.is_random:
        return bool(scores[token_id] == scores.max())
    if own.top_k:
        least = scores.topk(min(own.top_k, len(scores))).values[-1]
        scores = scores.masked_fill(scores < least, -torch.inf)
    chances = (scores / own.temperature).softmax(dim=0)
    before, chance = chances[:token_id].sum().item(), chances[token_id].item()
    past = uniform(own.seed, position) - before
    return chance > 0 and -CHANCE_TOLERANCE <= past <= chance + CHANCE_TOLERANCE
