"""Choose a request's next token from its logits, on the host.

This is the specification for every device. Penalties, bias, grammar, temperature, top-k, top-p and
typical-p apply in that order. The token drawn is the first, in order of id, at which the remaining
probabilities add up to more than `uniform(seed, position)`.

Each row is handled on its own and no state is kept, so a choice cannot depend on the batch, and a
resumed request needs only its ids.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice
from shardline_shard.base.request import Request, Sampling

Scores = NDArray[np.float32]
Ids = NDArray[np.intp]

_HUGE = 1e37  # differences between scores of this size still fit in float32


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def choose(
    logits: Scores, request: Request, token_ids: Sequence[int], choosable: Ids | None = None
) -> Choice:
    """Choose what follows `token_ids`, which are the prompt and all that has been generated.

    If there is a `choosable`, other ids are never chosen or listed.
    """
    _require_finite(logits)
    sampling, prompt_length = request.sampling, len(request.prompt_ids)
    ids = choosable  # the id of each score; None while none has been left out
    if request.guide:
        allowed = request.guide.allowed(token_ids, prompt_length)[: len(logits)]
        ids = np.flatnonzero(allowed) if ids is None else ids[allowed[ids]]
    scores = _subset(_penalise(logits, sampling, token_ids, prompt_length), ids)
    if sampling.is_random:
        ids, scores = _filter(ids, scores, sampling)
        index = _draw(scores, uniform(sampling.seed, len(token_ids) - prompt_length))
    else:
        index = int(scores.argmax())
    token_id = index if ids is None else int(ids[index])

    if request.sampler_logprobs:
        logprobs = _log_softmax(scores)
        return Choice(token_id, float(logprobs[index]), _top(ids, logprobs, request.top_n_tokens))
    return _rate(logits, token_id, request.top_n_tokens, choosable)


def _subset(scores: Scores, ids: Ids | None) -> Scores:
    return scores if ids is None else scores[ids]


def score(logits: Scores, token_id: int, num_top: int = 0, choosable: Ids | None = None) -> Choice:
    """The model's own view of a token, whoever chose it."""
    _require_finite(logits)
    return _rate(logits, token_id, num_top, choosable)


def _rate(logits: Scores, token_id: int, num_top: int, choosable: Ids | None) -> Choice:
    logprobs = _log_softmax(logits)
    top = _top(choosable, _subset(logprobs, choosable), num_top) if num_top else []
    return Choice(token_id, float(logprobs[token_id]), top)


def _require_finite(logits: Scores) -> None:
    if not np.isfinite(logits).all():
        raise RequestError(
            ErrorCode.NON_FINITE,
            "The model's logits hold NaN or infinity. In float16 that is usually an overflow, "
            "which --dtype bfloat16 or float32 avoids; otherwise the weights may be damaged.",
        )


def _penalise(
    logits: Scores, sampling: Sampling, token_ids: Sequence[int], prompt_length: int
) -> Scores:
    scores = logits.copy() if sampling.is_penalised else logits
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(token_ids, dtype=np.intp)
        before = logits[seen].astype(np.float64)
        with np.errstate(over="ignore"):
            after = np.where(before > 0, before / penalty, before * penalty)
        scores[seen] = after.clip(-_HUGE, _HUGE)
    if sampling.frequency_penalty or sampling.presence_penalty:
        tally = Counter(token_ids[prompt_length:])
        ids, counts = (np.fromiter(each, np.intp) for each in (tally, tally.values()))
        scores[ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    if sampling.logit_bias:
        biased, amounts = zip(*sampling.logit_bias, strict=True)
        scores[list(biased)] += amounts
    return scores


def _filter(ids: Ids | None, scores: Scores, sampling: Sampling) -> tuple[Ids | None, Scores]:
    """Apply temperature and the filters. What is left stays in order of id."""
    with np.errstate(over="ignore"):
        scores = scores - scores.max()
        scores *= np.float32(min(1 / sampling.temperature, _HUGE))
    if scores.min() < -_HUGE:
        scores = np.maximum(scores, np.float32(-_HUGE))
    for keep, amount, is_on in (
        (_keep_top_k, sampling.top_k or 0, sampling.top_k is not None),
        (_keep_top_p, sampling.top_p, sampling.top_p < 1),
        (_keep_typical, sampling.typical_p, sampling.typical_p < 1),
    ):
        if is_on:
            kept = keep(scores, amount)
            ids, scores = kept if ids is None else ids[kept], scores[kept]
    return ids, scores


def _keep_top_k(scores: Scores, k: float) -> Ids:
    rank = max(0, len(scores) - int(k))
    return np.flatnonzero(scores >= np.partition(scores, rank)[rank])


def _keep_top_p(scores: Scores, mass: float) -> Ids:
    weights = np.exp(scores)  # the best score is 0
    total = float(weights.sum())
    # All the tokens below this floor hold less than the mass to be dropped, so only the few above
    # it need sorting. Those far above it are fewer still, and usually enough.
    floor = (1 - mass) * total / len(weights)
    for height in (64, 8, 1):
        likely = (weights >= min(height * floor, 1)).nonzero()[0]
        theirs = weights.take(likely)
        if theirs.sum(dtype=np.float64) > mass * total:
            break
    ranked = np.sort(theirs)[::-1]
    return likely.compress(theirs >= ranked[_count_to_reach(ranked, mass * total) - 1])


def _keep_typical(scores: Scores, mass: float) -> Ids:
    logprobs = _log_softmax(scores)
    probabilities = np.exp(logprobs)
    distance = np.abs(logprobs - (probabilities * logprobs).sum())
    order = distance.argsort()
    last = order[_count_to_reach(probabilities[order], mass) - 1]
    return np.flatnonzero(distance <= distance[last])


def _count_to_reach(weights: Scores, target: float) -> int:
    """How many of the first weights it takes to add up to `target`; at least one, at most all."""
    return min(int(weights.cumsum(dtype=np.float64).searchsorted(target)) + 1, len(weights))


def _draw(scores: Scores, fraction: float) -> int:
    running = np.exp(scores - scores.max()).cumsum(dtype=np.float64)
    return int(running.searchsorted(fraction * running[-1], side="right"))


def _log_softmax(scores: Scores) -> Scores:
    shifted: Scores = scores - scores.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _top(ids: Ids | None, logprobs: Scores, count: int) -> list[tuple[int, float]]:
    if count == 0:
        return []
    best = _keep_top_k(logprobs, count)
    best = best[np.argsort(-logprobs[best], kind="stable")][:count]
    best_ids = best if ids is None else ids[best]
    return list(zip(best_ids.tolist(), logprobs[best].tolist(), strict=True))
