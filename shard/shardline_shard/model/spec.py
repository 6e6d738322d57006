"""Everything that the decoder needs to know about a model, apart from its weights' values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from shardline_shard.base.states import State, StateLayout
from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.model.family import Family
from shardline_shard.model.layout import Part, Site, Weight
from shardline_shard.ops.interface import Ops, Step, WideNorm
from shardline_shard.ops.packing import Packing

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
    score_scale: float = 1.0  # for latent attention, of which rope turns only a part

    def scaled_for(self, position: int, prompt_length: int, length: int) -> int:
        """The length whose frequencies this position gets, or 0 for the usual ones.

        This follows transformers' `generate`, where `length` tokens exist so far.
        """
        if self.kind == "longrope" and length > self.trained_length:
            return self.trained_length + 1
        if self.kind == "dynamic" and max(prompt_length, position + 1) > self.trained_length:
            return max(prompt_length, position + 1)
        return 0


class Pass(NamedTuple):
    """What the blocks of one forward pass may use."""

    ops: Ops
    step: Step
    all_reduce: Callable[..., Tensor]  # the group's
    embedded: Tensor  # each token's embedding, and then any that it has for each layer

    def wide_norm(self, x: Tensor, norm: WideNorm) -> Tensor:
        mean_squares = self.all_reduce(self.ops.mean_squares(x, norm), is_exact=True)
        return self.ops.wide_norm(x, mean_squares, norm)


class Block(Protocol):
    """It computes something to add to the residual stream."""

    def weights(self, site: Site) -> dict[str, Weight]:
        """By role, which is how `forward` gets them back once they are loaded."""

    def describe(self, share: Share) -> str:
        """What part of it a rank has, if it is split."""

    def forward(self, at: Pass, x: Tensor, w: Mapping[str, Any]) -> Tensor: ...


class Mixer(Block, Protocol):
    """Its `w["state"]` is the slots of each recurrent shape, or else a KV."""

    @property
    def state(self) -> State: ...

    def split(self, share: Share) -> Mixer:
        """The mixer that one rank computes, and keeps the state of."""


@dataclass(frozen=True)
class Layer:
    """The decoder puts the family's norms around the first two, and sums their ranks' parts."""

    mixer: Mixer | None
    feed_forward: Block | None
    others: tuple[Block, ...] = ()  # each takes the stream as it is, and gives a whole result

    @property
    def blocks(self) -> Iterator[tuple[str, Block]]:
        """Each with the word that its norms' roles begin with."""
        own = ("mixer", self.mixer), ("mlp", self.feed_forward), *(("", b) for b in self.others)
        return ((role, block) for role, block in own if block)


class Packed(NamedTuple):
    """What checkpoint/packings.py found of one weight in the table."""

    stored: Packing | None = None
    lora_rank: int = 0  # of an adapter that is merged into it, once its modules' factors are fused
    has_gains: bool = False  # that adapter's
    held: Packing | None = None
    is_rounded: bool = False  # that is what --quantize asked for, and not what is stored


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
    out_norm_eps: float | None = None  # of the norms after blocks, if it differs
    per_layer_size: int = 0  # of a token's embedding for each layer
    spare: str = ""  # a pattern for the tensors that a checkpoint may hold, to no effect
    # By the table's names. They change no value, so they are no part of the fingerprint.
    packings: Mapping[str, Packed] = field(default_factory=dict, repr=False, compare=False)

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
        if self.family.norms_embedding:
            table["embedding_norm"] = body.unweighted_norm(hidden)
        if width := len(self.layers) * self.per_layer_size:
            table["per_layer_table"] = by_token(body.of_width(width), "embed_tokens_per_layer")
            table["per_layer_projection"] = body.replicated("per_layer_model_projection", width)
            table["per_layer_norm"] = body.norm("per_layer_projection_norm", self.per_layer_size)
        for index, layer in enumerate(self.layers):
            site, own = body.within(names.layer.format(index)), {}
            for role, block in layer.blocks:
                for end, eps in ("norm", None), ("out_norm", self.out_norm_eps):
                    if module := getattr(names, f"{role}_{end}", None):
                        own[f"{role}_{end}"] = replace(site.norm(module, hidden), eps=eps)
                own |= block.weights(site)
            table |= {f"{index}.{role}": weight for role, weight in own.items()}
        offset = self.family.norm_offset * self.family.offsets_final_norm
        table["final_norm"] = replace(body.norm(names.final_norm, hidden), offset=offset)
        if not self.tied_head:
            table["head"] = by_token(top, names.head)
        for name, each in self.packings.items():
            if each.held and name in table:
                table[name] = replace(table[name], packing=each.held, lora_rank=each.lora_rank)
        return table

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(item for weight in self.weights().values() for item in weight.stored_shapes())

    def states(self, share: Share = WHOLE) -> StateLayout:
        mixers = (layer.mixer for layer in self.layers)
        return StateLayout.of([mixer.split(share).state if mixer else None for mixer in mixers])

    def kv_variant(self, prompt_length: int, length: int) -> int:
        """Sequences whose variants differ have different KV for the very same tokens."""
        return max((rope.scaled_for(0, prompt_length, length) for rope in self.ropes), default=0)
