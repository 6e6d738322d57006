"""The sampler's specification in numpy, a row at a time and by sorting. It shares only `uniform`.

It is also the speed to match on a CPU, which is why top-p sorts only the likely tokens.
"""

from collections import Counter

import numpy as np

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.plan import Choice, ChunkResult
from shardline_shard.sampling.sampler import uniform

HUGE = 1e37


def answer(chunk, logits, choosable=None):
    """`logits` has a row for each of the chunk's predicting positions."""
    request, ids, scored, chosen = chunk.request, chunk.token_ids, [], []
    choosing = range(chunk.end - chunk.num_drafted, chunk.end + 1) if chunk.samples else ()
    try:
        for position, row in zip([*chunk.scored, *choosing], logits, strict=True):
            if chosen and chosen[-1].id != ids[position - 1]:
                break
            if not np.isfinite(row).all():
                raise RequestError(ErrorCode.NON_FINITE, "")
            if position in chunk.scored:
                scored.append(_rate(row, ids[position], request.top_n_tokens, choosable))
            else:
                chosen.append(choose(row, request, ids[:position], choosable))
    except RequestError as error:
        if not chosen:
            return error
    return ChunkResult(scored, chosen.pop() if chosen else None, chosen)


def choose(logits, request, token_ids, choosable=None):
    sampling, prompt_length, ids = request.sampling, len(request.prompt_ids), choosable
    if request.guide:
        allowed = request.guide.allowed(token_ids, prompt_length)[: len(logits)]
        ids = np.flatnonzero(allowed) if ids is None else ids[allowed[ids]]
    scores = _subset(_penalise(logits, sampling, token_ids, prompt_length), ids)
    if sampling.is_random:
        ids, scores = _filter(ids, scores, sampling)
        running = np.exp(scores - scores.max()).cumsum(dtype=np.float64)
        fraction = uniform(sampling.seed, len(token_ids) - prompt_length)
        index = int(running.searchsorted(fraction * running[-1], side="right"))
    else:
        index = int(scores.argmax())
    token_id = index if ids is None else int(ids[index])
    if request.sampler_logprobs:
        logprobs = _log_softmax(scores)
        return Choice(token_id, float(logprobs[index]), _top(ids, logprobs, request.top_n_tokens))
    return _rate(logits, token_id, request.top_n_tokens, choosable)


def _subset(scores, ids):
    return scores if ids is None else scores[ids]


def _rate(logits, token_id, num_top, choosable):
    logprobs = _log_softmax(logits)
    top = _top(choosable, _subset(logprobs, choosable), num_top) if num_top else []
    return Choice(token_id, float(logprobs[token_id]), top)


def _penalise(logits, sampling, token_ids, prompt_length):
    scores = logits.copy() if sampling.is_penalised else logits
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(token_ids, dtype=np.intp)
        before = logits[seen].astype(np.float64)
        with np.errstate(over="ignore"):
            after = np.where(before > 0, before / penalty, before * penalty)
        scores[seen] = after.clip(-HUGE, HUGE)
    if sampling.frequency_penalty or sampling.presence_penalty:
        tally = Counter(token_ids[prompt_length:])
        ids, counts = (np.fromiter(each, np.intp) for each in (tally, tally.values()))
        scores[ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    if sampling.logit_bias:
        biased, amounts = zip(*sampling.logit_bias, strict=True)
        scores[list(biased)] += amounts
    return scores


def _filter(ids, scores, sampling):
    """Apply temperature and the filters. What is left stays in order of id."""
    with np.errstate(over="ignore"):
        scores = scores - scores.max()
        scores *= np.float32(min(1 / sampling.temperature, HUGE))
    if scores.min() < -HUGE:
        scores = np.maximum(scores, np.float32(-HUGE))
    for keep, amount, is_on in (
        (_keep_min_p, sampling.min_p, sampling.min_p > 0),
        (_keep_top_k, sampling.top_k or 0, sampling.top_k is not None),
        (_keep_top_p, sampling.top_p, sampling.top_p < 1),
        (_keep_typical, sampling.typical_p, sampling.typical_p < 1),
    ):
        if is_on:
            kept = keep(scores, amount)
            ids, scores = kept if ids is None else ids[kept], scores[kept]
    return ids, scores


def _keep_min_p(scores, share):
    return np.flatnonzero(scores >= np.log(share))


def _keep_top_k(scores, k):
    rank = max(0, len(scores) - int(k))
    return np.flatnonzero(scores >= np.partition(scores, rank)[rank])


def _keep_top_p(scores, mass):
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


def _keep_typical(scores, mass):
    logprobs = _log_softmax(scores)
    probabilities = np.exp(logprobs)
    distance = np.abs(logprobs - (probabilities * logprobs).sum())
    order = distance.argsort()
    last = order[_count_to_reach(probabilities[order], mass) - 1]
    return np.flatnonzero(distance <= distance[last])


def _count_to_reach(weights, target):
    """How many of the first weights it takes to add up to `target`; at least one, at most all."""
    return min(int(weights.cumsum(dtype=np.float64).searchsorted(target)) + 1, len(weights))


def _log_softmax(scores):
    shifted = scores - scores.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _top(ids, logprobs, count):
    if count == 0:
        return []
    best = _keep_top_k(logprobs, count)
    best = best[np.argsort(-logprobs[best], kind="stable")][:count]
    best_ids = best if ids is None else ids[best]
    return list(zip(best_ids.tolist(), logprobs[best].tolist(), strict=True))
