"""The ops that keep a recurrent state, in plain torch: the reference, a token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.base.plan import Span
from shardline_shard.ops.interface import DeltaHeads
from shardline_shard.ops.plain_attention import inverse_root


def convolve(x: Tensor, taps: Tensor, history: Tensor, plan: Sequence[Span]) -> Tensor:
    outputs = []
    for span, rows, before in _with_states(history, plan):
        inputs, num_kept = torch.cat([before, x[rows]]), len(span.token_ids) - span.num_drafted
        history[span.slots[1]] = inputs[num_kept:][: len(before)]
        outputs.append((inputs.unfold(0, taps.shape[1], 1) * taps).sum(2))
    return torch.cat(outputs)


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    heads: DeltaHeads,
    rates: Sequence[Tensor],
    memory: Tensor,
    plan: Sequence[Span],
) -> Tensor:
    query, key, value, strength, log_decay = delta_terms(qkv, gates, heads, rates)
    out = torch.empty_like(value)
    for span, rows, state in _with_states(memory, plan):
        for t in range(rows.start, rows.stop):
            state = state * log_decay[t, :, None, None].exp()
            error = value[t] if rates[2:] else value[t] - (key[t, :, None] @ state)[:, 0]
            state = state + key[t, :, :, None] * (strength[t, :, None] * error)[:, None]
            out[t] = (query[t, :, None] @ state)[:, 0]
            if t == rows.stop - 1 - span.num_drafted:
                memory[span.slots[1]] = state
    return (out + value * rates[2][:, None] if rates[2:] else out).flatten(1)


def delta_terms(
    qkv: Tensor, gates: Tensor, heads: DeltaHeads, rates: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q, k and v as [..., tokens, value heads, dim]; each head's strength, and its log of decay."""

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (heads.key_heads, 1, -1))
        x = x if skips else x * inverse_root(x.square().sum(-1, keepdim=True), 1e-6)
        return x.expand(*x.shape[:-2], heads.value_heads // heads.key_heads, -1).flatten(-3, -2)

    width, (a_log, dt_bias, *skips) = heads.key_heads * heads.key_dim, rates
    query, key, value = qkv.float().tensor_split([width, 2 * width], dim=-1)
    b, a = gates.float().tensor_split([heads.value_heads], dim=-1)
    time_step = F.softplus(a + dt_bias[..., None, :])
    log_decay = -a_log.exp()[..., None, :] * time_step
    value = value.unflatten(-1, (heads.value_heads, -1))
    if skips:
        return unit(query), unit(key), value, time_step, log_decay
    return unit(query) * heads.key_dim**-0.5, unit(key), value, b.sigmoid(), log_decay


def _with_states(slots: Tensor, plan: Sequence[Span]) -> Iterator[tuple[Span, slice, Tensor]]:
    end = 0
    for span in plan:
        state = slots[span.slots[0]] if span.start else torch.zeros_like(slots[0])
        yield span, slice(end, end := end + len(span.token_ids)), state
