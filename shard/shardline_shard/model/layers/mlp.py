"""The dense feed-forward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import ACTIVATIONS, Config, Count
from shardline_shard.model.layout import Site, Weight, fused
from shardline_shard.ops.interface import Activation, Ops

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mlp:
    size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    module: str = "mlp."

    def describe(self, share: Share) -> str:
        return f"{share.of(self.size).size} of the MLP's {self.size} columns"

    def weights(self, site: Site) -> dict[str, Weight]:
        site, names = site.within(self.module), site.family.names
        inner = self.size, site.share.of(self.size)
        parts = fused(names.mlp_in, [inner] * (1 + self.gated))
        return {
            "mlp_in": site.column_parallel(parts, self.bias),
            "mlp_out": site.row_parallel(names.mlp_out, *inner, self.bias),
        }

    def forward(self, ops: Ops, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        x = ops.activate(ops.linear(x, w["mlp_in"]), self.activation, self.gated)
        return ops.linear(x, w["mlp_out"])


class MlpConfig(Config):
    intermediate_size: Count | None = None
    gated_mlp: bool = True
    mlp_bias: bool = False

    def mlp(self) -> Mlp:
        size = self.intermediate_size or 4 * self.hidden_size
        return Mlp(size, ACTIVATIONS[self.hidden_act], self.gated_mlp, self.mlp_bias)
