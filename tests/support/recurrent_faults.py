"""Faults of layers with a recurrent state or a gate, put into the plain ops."""

from unittest.mock import patch

import torch

from shardline_shard.ops import plain_recurrent
from shardline_shard.ops.plain import PlainOps


def _reading(wrong_state, ndim=4):
    """A span starts from what `wrong_state` gives, if anything. Histories have 3 dimensions."""
    with_states = plain_recurrent._with_states

    def wrong(slots, plan):
        for span, rows, state in with_states(slots, plan):
            other = wrong_state(slots, plan, span) if slots.ndim == ndim else None
            yield span, rows, state if other is None else other

    return patch.object(plain_recurrent, "_with_states", wrong)


def state_not_carried(ndim=4):
    """Each chunk of a long prompt starts afresh."""

    def afresh(slots, plan, span):
        is_chunk = span.prompt_length > 32 and span.start < span.prompt_length
        return torch.zeros_like(slots[0]) if is_chunk else None

    return _reading(afresh, ndim)


def wrong_cached_state():
    """A hit gives the copy that another prompt left at the same place."""
    copies = {}

    def of_another(slots, plan, span):
        if span.slots[0] == span.slots[1] or span.start >= span.prompt_length:
            return None
        readers = copies.setdefault((id(slots), span.start), [])
        is_hit = span.slots[0] in readers  # its owner was the first to read it
        readers.append(span.slots[0])
        others = [slot for slot in readers if slot != span.slots[0]]
        return slots[others[0]] if is_hit and others else None

    return _reading(of_another)


def crossed_slots():
    """In a batch, the second request that is decoding reads the first one's state."""

    def of_the_first(slots, plan, span):
        is_second = len(plan) > 1 and span is plan[1] and span.start >= span.prompt_length
        return slots[plan[0].slots[1]] if is_second else None

    return _reading(of_the_first)


def dropped_gate(width):
    """The gate that has so many values is left out."""
    gate = PlainOps.gate

    def wrong(self, x, gates, activation):
        return x if gates.shape[-1] == width else gate(self, x, gates, activation)

    return patch.object(PlainOps, "gate", wrong)
