"""The ops that keep a state in slots, computed by kernels/recurrent.h."""

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from shardline_shard.ops.cpu.calls import Caller
from shardline_shard.ops.cpu.library import Kernel, address, checked, fields, shape_of
from shardline_shard.ops.cpu.steps import Step
from shardline_shard.ops.interface import Activation, DeltaHeads

TERMS = 4  # floats of scratch for each token and value head


class ConvolutionStruct(Structure):
    _fields_ = fields(c_void_p, "taps history") + fields(c_int64, "channels kernel activation")


class DeltaStruct(Structure):
    _fields_ = fields(c_void_p, "a_log dt_bias skips memory") + fields(
        c_int64, "key_heads value_heads key_dim value_dim"
    )


class RecurrentOps:
    _caller: Caller

    def slots(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        step = self._caller.step
        step.num_slots = max(step.num_slots, num_slots)
        return torch.empty(num_slots, *shape, dtype=torch.float32)

    def convolve(
        self, x: Tensor, taps: Tensor, activation: Activation, history: Tensor, step: Step
    ) -> Tensor:
        struct = self._caller.once(_convolution, taps, activation, history)
        shape = step.tokens, struct.channels
        return self._caller.call(Kernel.CONVOLVE, struct, shape, checked(x, shape))

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaHeads,
        rates: Sequence[Tensor],
        memory: Tensor,
        step: Step,
    ) -> Tensor:
        struct = self._caller.once(_delta, heads, memory, *rates)
        tokens, width = step.tokens, heads.value_heads * heads.value_dim
        qkv = checked(qkv, (tokens, 2 * heads.key_heads * heads.key_dim + width))
        gates = checked(gates, (tokens, 2 * heads.value_heads))
        scratch = tokens * heads.value_heads * TERMS
        return self._caller.call(
            Kernel.DELTA_RULE, struct, (tokens, width), qkv, gates, scratch=scratch
        )


def _convolution(taps: Tensor, activation: Activation, history: Tensor) -> ConvolutionStruct:
    channels, kernel = shape_of(taps)
    by_tap, slots = checked(taps.T, (kernel, channels)), _slots_at(history, kernel - 1, channels)
    struct = ConvolutionStruct(address(by_tap), slots, channels, kernel, activation.value)
    struct.tensors = by_tap
    return struct


def _delta(heads: DeltaHeads, memory: Tensor, *given: Tensor) -> DeltaStruct:
    if heads.value_heads % heads.key_heads:
        raise ValueError(f"The key heads do not divide the value heads in {heads}.")
    rates = [checked(each, (heads.value_heads,)) for each in given]
    shape = heads.value_heads, heads.key_dim, heads.value_dim
    a_log, dt_bias, skips = map(address, (*rates, None)[:3])
    struct = DeltaStruct(a_log, dt_bias, skips, _slots_at(memory, *shape), heads.key_heads, *shape)
    struct.tensors = rates
    return struct


def _slots_at(slots: Tensor, *shape: int) -> int:
    if checked(slots, (len(slots), *shape)) is not slots or not len(slots):
        raise ValueError(
            "State is written in place, so it needs contiguous slots, and at least one."
        )
    return address(slots)
