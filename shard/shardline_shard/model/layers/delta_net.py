"""The gated delta net: a short convolution, and then a matrix for each head that learns online.

It is split as attention is. Its norm is for each head, so one sum over the ranks is enough.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import Run, Share
from shardline_shard.model.config import ACTIVATIONS, Config, Count
from shardline_shard.model.layout import Part, Site, Weight, by_head, fused
from shardline_shard.model.spec import Pass
from shardline_shard.ops.interface import Activation, DeltaHeads

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DeltaNet(DeltaHeads):
    kernel: int
    activation: Activation  # of the convolution
    interleaved: bool = False  # the projections are stored fused, one key head after another

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.state_shapes(self.kernel))

    def split(self, share: Share) -> DeltaNet:
        values, keys = share.heads(self.value_heads, self.key_heads)
        return replace(self, value_heads=values.size, key_heads=keys.size)

    def describe(self, share: Share) -> str:
        return f"{self.split(share).value_heads} of the delta net's {self.value_heads} value heads"

    def weights(self, site: Site) -> dict[str, Weight]:
        site = site.within("linear_attn.")
        values, keys = site.share.heads(self.value_heads, self.key_heads)
        key = self.key_heads * self.key_dim, keys.times(self.key_dim)
        value = self.value_heads * self.value_dim, values.times(self.value_dim)
        head = self.value_heads, values
        if self.interleaved:
            sizes = [(keys, self.key_dim)] * 2 + [(values, self.value_dim)] * 2
            *qkv, z = self._interleaved("in_proj_qkvz", sizes, num_keyed=2)
            gates = self._interleaved("in_proj_ba", [(values, 1)] * 2, num_keyed=0)
        else:
            qkv, [z] = fused(["in_proj_qkv"], [key, key, value]), fused(["in_proj_z"], [value])
            gates = fused(["in_proj_b", "in_proj_a"], [head, head])
        [taps] = fused(["conv1d.weight"], [key, key, value])
        a_log, dt_bias = fused(["A_log", "dt_bias"], [head, head])
        return {
            "delta_qkv": site.column_parallel(qkv),
            "delta_gates": replace(site.column_parallel(gates), delicate=True),
            "output_gate": site.column_parallel([z]),
            "taps": site.vector(taps, (1, self.kernel)),
            "a_log": site.vector(a_log),
            "dt_bias": site.vector(dt_bias),
            "delta_norm": replace(site.norm("norm", self.value_dim), offset=0),
            "delta_out": site.row_parallel("out_proj", *value),
        }

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, step, (history, memory), rates = (
            at.ops,
            at.step,
            w["state"],
            (w["a_log"], w["dt_bias"]),
        )
        qkv = ops.convolve(ops.linear(x, w["delta_qkv"]), w["taps"], self.activation, history, step)
        out = ops.delta_rule(qkv, ops.linear(x, w["delta_gates"]), self, rates, memory, step)
        _, out = ops.add_norm(out, None, w["delta_norm"])
        out = ops.gate(out, ops.linear(x, w["output_gate"]), Activation.SILU)
        return ops.linear(out, w["delta_out"])

    def _interleaved(
        self, module: str, fields: Sequence[tuple[Run, int]], num_keyed: int
    ) -> list[Part]:
        """Each field is the rank's heads and their width. The first few are of key heads."""
        served = self.value_heads // self.key_heads
        counts = [1] * num_keyed + [served] * (len(fields) - num_keyed)  # for one key head
        sizes = [count * width for count, (_, width) in zip(counts, fields, strict=True)]

        def part(field: int) -> Part:
            (heads, width), count, before = fields[field], counts[field], sum(sizes[:field])
            runs = by_head(
                heads,
                width,
                lambda head: head // count * sum(sizes) + before + head % count * width,
            )
            return Part(module, self.key_heads * sum(sizes), runs)

        return [part(field) for field in range(len(fields))]


class DeltaNetConfig(Config):
    linear_num_key_heads: Count
    linear_num_value_heads: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_conv_kernel_dim: Count
    output_gate_type: str
    linear_interleaved: bool = False

    def faults(self) -> Iterator[str]:
        if (values := self.linear_num_value_heads) % (keys := self.linear_num_key_heads):
            yield f"{values} linear_num_value_heads cannot share {keys} linear_num_key_heads"
        if self.linear_conv_kernel_dim < 2:
            yield "linear_conv_kernel_dim is under 2"
        if ACTIVATIONS.get(self.output_gate_type) is not Activation.SILU:
            yield f"output_gate_type is {self.output_gate_type!r}, and only 'swish' is computed"

    def mixer(self, index: int, rope: object, ropes: object) -> DeltaNet:
        return DeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            kernel=self.linear_conv_kernel_dim,
            activation=ACTIVATIONS[self.hidden_act],
            interleaved=self.linear_interleaved,
        )
