"""What ends a layer of Gemma 4: the token's own embedding for that layer, and a scalar."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from shardline_shard.base.tensor_parallel import Share
from shardline_shard.model.config import ACTIVATIONS, Config, Count
from shardline_shard.model.layout import Site, Weight
from shardline_shard.model.spec import Block, Pass
from shardline_shard.ops.interface import Activation

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PerLayerInput:
    index: int
    size: int
    hidden_size: int
    activation: Activation

    def describe(self, share: Share) -> str:
        return ""

    def weights(self, site: Site) -> dict[str, Weight]:
        narrow = site.of_width(self.size)
        return {
            "input_gate": site.replicated("per_layer_input_gate", self.size),
            "input_out": narrow.replicated("per_layer_projection", self.hidden_size),
            "input_norm": site.norm("post_per_layer_input_norm", self.hidden_size),
        }

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        ops, start = at.ops, self.hidden_size + self.index * self.size
        own = ops.columns(at.embedded, start, start + self.size)
        own = ops.gate(own, ops.linear(x, w["input_gate"]), self.activation)
        return ops.add_norm(ops.linear(own, w["input_out"]), None, w["input_norm"])[1]


@dataclass(frozen=True)
class LayerScalar:
    """To multiply the stream by s is to add s - 1 times it."""

    def describe(self, share: Share) -> str:
        return ""

    def weights(self, site: Site) -> dict[str, Weight]:
        return {"scalar": replace(site.whole_vector("layer_scalar", 1), offset=-1)}

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor:
        return at.ops.affine(x, w["scalar"], None)


class PerLayerConfig(Config):
    vocab_size: Count
    vocab_size_per_layer_input: Count | None = None
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = None
    layer_scalar: bool = False

    def faults(self) -> Iterator[str]:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            yield "vocab_size_per_layer_input is not vocab_size, so some tokens lack an embedding"

    def blocks(self, index: int) -> Iterator[Block]:
        if size := self.hidden_size_per_layer_input:
            yield PerLayerInput(index, size, self.hidden_size, ACTIVATIONS[self.hidden_act])
        if self.layer_scalar:
            yield LayerScalar()
