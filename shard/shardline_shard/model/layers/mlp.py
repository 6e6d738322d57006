"""The dense feed-forward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import ACTIVATIONS, Config, Count, Positive
from shardline_shard.model.family import MlpNames
from shardline_shard.model.layout import Site, Weight, fused
from shardline_shard.model.spec import Pass
from shardline_shard.ops.interface import Activation

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mlp:
    size: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def describe(self, share: Share) -> str:
        return f"{share.of(self.size).size} of the MLP's {self.size} columns"

    def weights(self, site: Site, names: MlpNames | None = None) -> dict[str, Weight]:
        names = names or site.family.names.mlp
        site = site.within(names.module)
        inner = self.size, site.share.of(self.size)
        parts = fused(names.inputs, [inner] * (1 + self.gated))
        return {
            "mlp_in": site.column_parallel(parts, self.bias),
            "mlp_out": site.row_parallel(names.output, *inner, self.bias),
        }

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        x = at.ops.activate(at.ops.linear(x, w["mlp_in"]), self.activation, self.gated)
        return at.ops.linear(x, w["mlp_out"])


class MlpConfig(Config):
    intermediate_size: Count | None = None
    gated_mlp: bool = True
    mlp_bias: bool = False
    use_double_wide_mlp: bool = False  # in the layers that borrow their KV
    block_auto_adjust_ff_dim: bool = False
    block_ffn_dim_multiplier: Positive | None = None
    block_multiple_of: Count = 1

    def mlp(self, index: int) -> Mlp:
        size = self.intermediate_size or 4 * self.hidden_size
        size *= 1 + (self.use_double_wide_mlp and self.borrows_kv(index))
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier:
                size = int(size * self.block_ffn_dim_multiplier)
                size += -size % self.block_multiple_of
        return Mlp(size, ACTIVATIONS[self.hidden_act], self.gated_mlp, self.mlp_bias)
