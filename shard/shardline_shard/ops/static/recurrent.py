"""The convolution and the delta rule with fixed shapes, and with no loop over tokens.

Consecutive rows of a graph may be one sequence's: a chain. Each row starts from its chain's state,
and gives the state after itself. States are [rows, devices x their first axis, ...], as stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.base.limits import blocks_for
from shardline_shard.ops.static.step import Step

LARGEST = 1e30  # a term beyond this is a fault, so no sum of the others can overflow


def convolve(x: Tensor, taps: Tensor, history: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """[devices, all tokens, channels] -> the same, and the new history"""
    (num_rows, num_tokens), num_kept = step.positions.shape, taps.shape[-1] - 1
    x, rows = x.unflatten(1, (num_rows, num_tokens)), _indices(num_rows, x)
    before = history.unflatten(1, (-1, num_kept)).transpose(0, 1)  # [devices, rows, kept, channels]
    if num_rows > 1:
        follows = (step.chains[2] < rows)[:, None, None]
        for _ in range(blocks_for(num_kept, num_tokens)):  # each hands inputs a row down a chain
            after = torch.cat([before, x], 2)[:, :, num_tokens:]
            before = torch.where(follows, torch.cat([after[:, :1], after[:, :-1]], 1), before)
    inputs, taps = torch.cat([before, x], 2), taps.reshape(len(x), 1, 1, -1, num_kept + 1)
    out = x * taps[..., num_kept]
    for tap in range(num_kept):
        out = out + inputs[:, :, tap : tap + num_tokens] * taps[..., tap]
    kept = inputs[:, :, 1:]
    if num_tokens > 1:
        places = (rows * kept.shape[2] + step.last)[:, None] + _indices(num_kept, x)
        kept = kept.flatten(1, 2).index_select(1, places.flatten()).unflatten(1, (num_rows, -1))
    return out.flatten(1, 2), kept.transpose(0, 1).flatten(1, 2)


def delta_rule(
    terms: Sequence[Tensor], memory: Tensor, step: Step, corrects: bool
) -> tuple[Tensor, Tensor]:
    """`terms` are the plain `delta_terms`, each as [devices, all tokens, heads, width].

    Gives the outputs in that shape, and the new memory. Mamba-2 `corrects` nothing.
    """
    by_head = [term.transpose(1, 2).flatten(0, 1) for term in terms]  # [heads, tokens, width]
    form = _decode if step.positions.shape[1] == 1 else _prefill
    out, memory = form(by_head, memory, step, corrects)
    return out.unflatten(0, (len(terms[0]), -1)).transpose(1, 2), memory


def _decode(
    terms: Sequence[Tensor], memory: Tensor, step: Step, corrects: bool
) -> tuple[Tensor, Tensor]:
    """The rows are one chunk, in which each sees only its own chain."""
    query, key, value, strength, log_decay = terms
    memory, rows = memory.transpose(0, 1), _indices(len(memory), memory)
    recalled, answered = ((each[..., None] * memory).sum(2) for each in (key, query))
    is_faulty, (key, value, strength, log_decay, recalled) = _without_faults(
        key, value, strength, log_decay, recalled
    )
    sees = ((rows <= rows[:, None]) & (rows >= step.chains[2][:, None])).float()
    chunk = _solve(query, key, strength, log_decay, is_faulty, sees, corrects)

    updates = chunk.solver @ (value - chunk.fade * recalled)
    keys = (chunk.decay[:, :, None] * key.transpose(1, 2)[:, None]).flatten(1, 2)
    memory = chunk.marked_fade[..., None] * memory + (keys @ updates).view(memory.shape)
    return chunk.marked_fade * answered + chunk.scores @ updates, memory.transpose(0, 1)


def _prefill(
    terms: Sequence[Tensor], memory: Tensor, step: Step, corrects: bool
) -> tuple[Tensor, Tensor]:
    """Each row is a chunk. All are solved at once, and then the memory passes through each."""
    num_rows, size = step.positions.shape
    order, follows = _indices(size, memory), step.chains[2] < _indices(num_rows, memory)
    # With no strength and no decay, padding leaves the memory as it is.
    is_padding = (order > step.last[:, None])[..., None]
    query, *others = (t.unflatten(1, (num_rows, size)).masked_fill(is_padding, 0) for t in terms)
    is_faulty, (key, value, strength, log_decay) = _without_faults(*others)
    chunks = _solve(
        query, key, strength, log_decay, is_faulty, (order <= order[:, None]).float(), corrects
    )

    afters: list[Tensor] = []
    outputs = []
    for at in range(num_rows):
        chunk = Chunk(*(each[:, at] for each in chunks))
        own = torch.where(follows[at], afters[-1], memory[at]) if at else memory[0]
        updates = chunk.solver @ (value[:, at] - chunk.fade * (key[:, at] @ own))
        outputs.append(chunk.marked_fade * (query[:, at] @ own) + chunk.scores @ updates)
        keys = chunk.decay[:, -1:] * key[:, at].transpose(1, 2)
        afters.append(chunk.marked_fade[:, -1:] * own + keys @ updates)
    return torch.cat(outputs, 1), torch.stack(afters)


class Chunk(NamedTuple):
    """What some tokens do, whatever the memory S before them. Token i adds k_i (x) u_i to it."""

    fade: Tensor  # [..., tokens, 1]: what is left of S at each token
    marked_fade: Tensor  # the same, but NaN from a fault on
    decay: Tensor  # [..., i, j]: what is left at token i of what token j added
    solver: Tensor  # [..., i, j]: u = solver (v - fade S'k)
    scores: Tensor  # [..., i, j]: the outputs are fade S'q + scores u


def _solve(
    query: Tensor,
    key: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    is_faulty: Tensor,
    sees: Tensor,
    corrects: bool,
) -> Chunk:
    """`sees` is [i, j]: 1 where token j is token i, or comes before it in its sequence."""
    order, keys = _indices(len(sees), sees), key.transpose(-1, -2)
    is_earlier = (order < order[:, None]).float()
    # Each stretch has its own sum. In a difference of running sums, one large term would round
    # away the small ones after it.
    seen = sees * log_decay.transpose(-1, -2)
    fade, decay = seen.sum(-1, keepdim=True).exp(), (seen @ is_earlier).exp() * sees
    is_spoilt = (sees * is_faulty.transpose(-1, -2)).sum(-1, keepdim=True) > 0
    marked_fade, scores = fade.masked_fill(is_spoilt, torch.nan), query @ keys * decay
    if not corrects:
        return Chunk(fade * 0, marked_fade, decay, (order == order[:, None]) * strength, scores)
    solver = _inverse(strength * (key @ keys) * decay * is_earlier) * strength.transpose(-1, -2)
    return Chunk(fade, marked_fade, decay, solver, scores)


def _inverse(lower: Tensor) -> Tensor:
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    Every block is a part of the result, and so stays small. The powers in a Neumann series do not:
    with 64 equal keys they pass 1e17 before they cancel.
    """
    order = _indices(lower.shape[-1], lower)
    apart = order ^ order[:, None]  # less than n within a diagonal block of n, a power of two
    inverse = (apart == 0).float() - lower * (apart == 1).float()
    for level in range(1, (len(order) - 1).bit_length()):
        joining = lower * ((apart >= 2**level) & (apart < 2 ** (level + 1))).float()
        inverse = inverse - inverse @ joining @ inverse
    return inverse


def _without_faults(*terms: Tensor) -> tuple[Tensor, list[Tensor]]:
    """1 for each token with a fault, and the terms with zeros there.

    A weight of 0 would not hide NaN from other requests, or from earlier tokens, which they share.
    """
    counts = [(~(term.abs() < LARGEST)).float().sum(-1, keepdim=True) for term in terms]
    is_faulty = sum(counts[1:], counts[0]) > 0
    return is_faulty.float(), [term.masked_fill(is_faulty, 0) for term in terms]


def _indices(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)
