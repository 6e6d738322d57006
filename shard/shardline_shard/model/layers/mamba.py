"""Mamba-2: a short convolution, and then a matrix for each head that fades as it takes in tokens.

In the delta rule's words, C is the query, B the key, x the value, and a group a key head.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import ACTIVATIONS, Config, Count
from shardline_shard.model.layout import Site, Weight, fused
from shardline_shard.model.spec import Pass
from shardline_shard.ops.interface import Activation, DeltaHeads

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mamba(DeltaHeads):
    kernel: int
    activation: Activation  # of the convolution
    conv_bias: bool
    bias: bool

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.state_shapes(self.kernel))

    def split(self, share: Share) -> Mamba:
        values, keys = share.heads(self.value_heads, self.key_heads)
        return replace(self, value_heads=values.size, key_heads=keys.size)

    def describe(self, share: Share) -> str:
        return f"{self.split(share).value_heads} of Mamba's {self.value_heads} heads"

    def weights(self, site: Site) -> dict[str, Weight]:
        site = site.within(site.family.names.mamba)
        heads, groups = site.share.heads(self.value_heads, self.key_heads)
        key = self.key_heads * self.key_dim, groups.times(self.key_dim)
        value = self.value_heads * self.value_dim, heads.times(self.value_dim)
        head, served = (self.value_heads, heads), self.value_heads // self.key_heads

        [whole] = fused(["in_proj"], [value, value, key, key, head])
        z, x, b, c, dt = (whole._replace(runs=[run]) for run in whole.runs)
        [taps] = fused(["conv1d.weight"], [value, key, key])
        taps = taps._replace(runs=taps.runs[::-1])
        a_log, dt_bias, skips = fused(["A_log", "dt_bias", "D"], [head] * 3)
        own = (min(heads.start + at, self.value_heads - 1) // served for at in range(heads.size))
        shares = [(group, 1 / (served * self.value_dim)) for group in own]
        table = {
            "mamba_in": site.column_parallel([c, b, x], self.bias),
            "time_steps": replace(site.column_parallel([dt, dt], self.bias), delicate=True),
            "output_gate": site.column_parallel([z], self.bias),
            "taps": site.vector(taps, (1, self.kernel)),
            "a_log": site.vector(a_log),
            "dt_bias": site.vector(dt_bias),
            "skips": site.vector(skips),
            "wide_norm": site.wide_norm(fused(["norm"], [value]), shares, self.key_heads),
            "mamba_out": site.row_parallel("out_proj", *value, self.bias),
        }
        if self.conv_bias:
            table["conv_bias"] = site.vector(taps._replace(module="conv1d.bias"))
        return table

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, (history, memory), rates = at.ops, w["state"], (w["a_log"], w["dt_bias"], w["skips"])
        inputs = ops.linear(x, w["mamba_in"])
        inputs = ops.convolve(inputs, w["taps"], Activation.IDENTITY, history, at.step)
        inputs = ops.activate(ops.affine(inputs, None, w.get("conv_bias")), self.activation, False)
        out = ops.delta_rule(inputs, ops.linear(x, w["time_steps"]), self, rates, memory, at.step)
        out = ops.gate(out, ops.linear(x, w["output_gate"]), Activation.SILU)
        return ops.linear(at.wide_norm(out, w["wide_norm"]), w["mamba_out"])


class MambaConfig(Config):
    mamba_n_heads: Count
    mamba_n_groups: Count
    mamba_d_state: Count
    mamba_d_head: Count | Literal["auto"]
    mamba_d_conv: Count
    mamba_conv_bias: bool
    mamba_proj_bias: bool
    mamba_expand: Count = 2
    mamba_hidden_act: str | None = None
    time_step_limit: tuple[float, float] | None = None

    def faults(self) -> Iterator[str]:
        if self.mamba_n_heads % self.mamba_n_groups:
            yield f"Mamba's {self.mamba_n_heads} heads cannot form {self.mamba_n_groups} groups"
        if self.mamba_d_conv < 2:
            yield "Mamba's convolution is shorter than 2"
        if self.time_step_limit not in (None, (0, math.inf)):  # transformers heeds it only at times
            yield f"time_step_limit is {self.time_step_limit}, and only (0, inf) is computed"
        if (self.mamba_hidden_act or self.hidden_act) not in ACTIVATIONS:
            yield f"mamba_hidden_act is {self.mamba_hidden_act!r}, which is not computed"

    def mixer(self, index: int, rope: object, ropes: object) -> Mamba:
        usual_dim = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return Mamba(
            key_heads=self.mamba_n_groups,
            value_heads=self.mamba_n_heads,
            key_dim=self.mamba_d_state,
            value_dim=usual_dim if self.mamba_d_head == "auto" else self.mamba_d_head,
            kernel=self.mamba_d_conv,
            activation=ACTIVATIONS[self.mamba_hidden_act or self.hidden_act],
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
        )
