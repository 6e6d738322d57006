"""Everything that the decoder needs to know about a model, apart from its weights' values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from shardline_shard.base.states import Paged, Recurrent, StateLayout
from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.model.families import Family
from shardline_shard.model.layout import Part, Site, Weight
from shardline_shard.ops.interface import Ops, Step

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    dim: int  # how many of a head's dimensions turn
    trained_length: int  # the context before any scaling
    factor: float = 1.0
    amplitude: float = 1.0  # multiplies the sines and cosines
    # "llama3" and "yarn" stretch the pairs that turn under `slow_turns` times in the trained
    # context, keep those that turn over `fast_turns` times, and blend the ones between.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_pairs: bool = True  # "yarn": the blend begins and ends at whole pairs
    # "longrope": a divisor for each pair, within the trained context and past it.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    turning_share: float = 1.0  # "proportional": the remaining pairs stand still
    growth: tuple[float, int] = (0.0, 1)  # of the queries with their position; see `Heads`

    def scaled_for(self, position: int, prompt_length: int, length: int) -> int:
        """The length whose frequencies this position gets, or 0 for the usual ones.

        This follows transformers' `generate`, where `length` tokens exist so far.
        """
        if self.kind == "longrope" and length > self.trained_length:
            return self.trained_length + 1
        if self.kind == "dynamic" and max(prompt_length, position + 1) > self.trained_length:
            return max(prompt_length, position + 1)
        return 0


class Block(Protocol):
    """Half of a layer. Its result is a rank's part of a sum, which the decoder completes."""

    def weights(self, site: Site) -> dict[str, Weight]:
        """By role, which is how `forward` gets them back once they are loaded."""

    def describe(self, share: Share) -> str:
        """What part of it a rank has."""


class Mixer(Block, Protocol):
    @property
    def state(self) -> Paged | Recurrent: ...

    def split(self, share: Share) -> Mixer:
        """The mixer that one rank computes, and keeps the state of."""

    def forward(self, ops: Ops, x: Tensor, w: Mapping[str, Any], state: Any, step: Step) -> Tensor:
        """`state` is a KV if it is paged, and otherwise the slots of each of its shapes."""


class FeedForward(Block, Protocol):
    def forward(self, ops: Ops, x: Tensor, w: Mapping[str, Any]) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    vocab_size: int
    context_length: int
    hidden_size: int
    layers: tuple[Layer, ...]
    ropes: tuple[Rope, ...]  # none with learned positions
    norm_eps: float
    tied_head: bool
    embedding_scale: float
    update_scale: float  # multiplies what each block adds to the residual stream
    logit_divisor: float
    logit_cap: float | None

    def weights(self, share: Share = WHOLE) -> dict[str, Weight]:
        """The one table of weights, keyed "embedding", "3.qkv", "3.mlp_in" and so on."""
        names, hidden = self.family.names, self.hidden_size
        top = Site(self.family, hidden, share, "")
        body = top.within(names.body)

        def by_token(site: Site, module: str) -> Weight:
            part = Part(module, self.vocab_size, [share.of(self.vocab_size)])
            return replace(site.column_parallel([part]), transposed=False)

        table = {"embedding": by_token(body, names.embedding)}
        if names.positions:
            table["positions"] = body.replicated(names.positions, self.context_length)
        for index, layer in enumerate(self.layers):
            site = body.within(names.layer.format(index))
            roles = "mixer_norm", "mixer_out_norm", "mlp_norm", "mlp_out_norm"
            own = {r: site.norm(module, hidden) for r in roles if (module := getattr(names, r))}
            own |= layer.mixer.weights(site) | layer.feed_forward.weights(site)
            table |= {f"{index}.{role}": weight for role, weight in own.items()}
        table["final_norm"] = body.norm(names.final_norm, hidden)
        return table if self.tied_head else table | {"head": by_token(top, names.head)}

    def states(self, share: Share = WHOLE) -> StateLayout:
        return StateLayout.of([layer.mixer.split(share).state for layer in self.layers])

    def kv_variant(self, prompt_length: int, length: int) -> int:
        """Sequences whose variants differ have different KV for the very same tokens."""
        return max((rope.scaled_for(0, prompt_length, length) for rope in self.ropes), default=0)
