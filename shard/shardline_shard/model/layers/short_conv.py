"""LFM2's mixer: a convolution over the last few tokens, with a gate on each side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import Config
from shardline_shard.model.layout import Site, Weight, fused
from shardline_shard.model.spec import Pass
from shardline_shard.ops.interface import Activation

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ShortConv:
    channels: int
    kernel: int
    bias: bool

    @property
    def state(self) -> Recurrent:
        return Recurrent(((self.kernel - 1, self.channels),))

    def split(self, share: Share) -> ShortConv:
        return replace(self, channels=share.of(self.channels).size)

    def describe(self, share: Share) -> str:
        return f"{self.split(share).channels} of the convolution's {self.channels} channels"

    def weights(self, site: Site) -> dict[str, Weight]:
        site, own = site.within("conv."), (self.channels, site.share.of(self.channels))
        [whole], [taps] = fused(["in_proj"], [own] * 3), fused(["conv.weight"], [own])
        before, after, x = (whole._replace(runs=[run]) for run in whole.runs)
        table = {
            "conv_in": site.column_parallel([before, x], self.bias),
            "output_gate": site.column_parallel([after], self.bias),
            "taps": site.vector(taps, (1, self.kernel)),
            "conv_out": site.row_parallel("out_proj", *own, self.bias),
        }
        if self.bias:
            table["conv_bias"] = site.vector(taps._replace(module="conv.bias"))
        return table

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, [history], plain = at.ops, w["state"], Activation.IDENTITY
        out = ops.activate(ops.linear(x, w["conv_in"]), plain, gated=True)
        out = ops.convolve(out, w["taps"], plain, history, at.step)
        if self.bias:
            out = ops.affine(out, None, w["conv_bias"])
        return ops.linear(ops.gate(out, ops.linear(x, w["output_gate"]), plain), w["conv_out"])


class ShortConvConfig(Config):
    conv_L_cache: Annotated[int, Meta(ge=2)]
    conv_bias: bool

    def mixer(self, index: int, rope: object, ropes: object) -> ShortConv:
        return ShortConv(self.hidden_size, self.conv_L_cache, self.conv_bias)
