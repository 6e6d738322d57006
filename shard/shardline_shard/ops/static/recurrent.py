"""The convolution and the delta rule with fixed shapes, and with no loop over tokens.

A prefill graph has one row of many tokens. A decode graph has rows of one token, and consecutive
rows may be one sequence's: a chain. Each row starts from its chain's state, and gives the state
after itself. States are [rows, devices x their first axis, ...], as they are stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.ops.static.step import Integers, Step

CHUNK_TOKENS = 64  # of a prompt, solved at once: the work for each token grows with it
LARGEST = 1e30  # a term beyond this is a fault, so no sum of the others can overflow


def chains(spans: Sequence[Span], num_rows: int, spare_slot: int) -> Integers:
    """[3, rows]: the slot that each row reads, the slot that it writes, and its chain's first row.

    To read the spare slot is to start from zeros. What nobody will need is written there.
    """
    sources, targets, firsts = table = np.full((3, num_rows), spare_slot, np.int32)
    firsts[:] = range(num_rows)
    for row, span in enumerate(spans):
        if follows := row and span.slots[1] == spans[row - 1].slots[1]:
            sources[row], firsts[row] = sources[row - 1], firsts[row - 1]
        elif span.start:
            sources[row] = span.slots[0]
        if not span.num_drafted:
            targets[row] = span.slots[1]
            if follows:
                targets[row - 1] = spare_slot
    return table


def convolve(x: Tensor, taps: Tensor, history: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """[devices, all tokens, channels] -> the same, and the new history"""
    (num_rows, num_tokens), num_kept = step.positions.shape, taps.shape[-1] - 1
    x = x.unflatten(1, (num_rows, num_tokens))
    before = history.unflatten(1, (-1, num_kept)).transpose(0, 1)  # [devices, rows, kept, channels]
    if num_rows > 1:
        follows = (step.chains[2] < _indices(num_rows, x))[:, None, None]
        for _ in range(num_kept):  # each turn hands the inputs one row further down a chain
            after = torch.cat([before[:, :, 1:], x], 2)
            before = torch.where(follows, torch.cat([after[:, :1], after[:, :-1]], 1), before)
    inputs, taps = torch.cat([before, x], 2), taps.reshape(len(x), 1, 1, -1, num_kept + 1)
    out = x * taps[..., num_kept]
    for tap in range(num_kept):
        out = out + inputs[:, :, tap : tap + num_tokens] * taps[..., tap]
    kept = inputs[:, :, 1:].index_select(2, step.last + _indices(num_kept, x))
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
    """All chunks are solved at once, and then the memory passes through them in turn."""
    num_tokens = step.positions.shape[1]
    size, is_padding = min(CHUNK_TOKENS, num_tokens), _indices(num_tokens, memory) > step.last
    # With no strength and no decay, padding leaves the memory as it is.
    query, *others = (
        F.pad(term.masked_fill(is_padding[:, None], 0), (0, 0, 0, -num_tokens % size)).unflatten(
            1, (-1, size)
        )
        for term in terms
    )
    is_faulty, (key, value, strength, log_decay) = _without_faults(*others)
    order = _indices(size, memory)
    chunks = _solve(
        query, key, strength, log_decay, is_faulty, (order <= order[:, None]).float(), corrects
    )

    memory, outputs = memory[0], []
    for at in range(query.shape[1]):
        chunk = Chunk(*(each[:, at] for each in chunks))
        updates = chunk.solver @ (value[:, at] - chunk.fade * (key[:, at] @ memory))
        outputs.append(chunk.marked_fade * (query[:, at] @ memory) + chunk.scores @ updates)
        keys = chunk.decay[:, -1:] * key[:, at].transpose(1, 2)
        memory = chunk.marked_fade[:, -1:] * memory + keys @ updates
    return torch.cat(outputs, 1)[:, :num_tokens], memory[None]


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
