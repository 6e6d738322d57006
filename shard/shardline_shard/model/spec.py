"""Everything that the decoder needs to know about a model, apart from its weights."""

from dataclasses import dataclass
from enum import Enum

from shardline_shard.model.families import Family


class Activation(Enum):
    """Numbered as in the CPU kernels."""

    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    TANH = 4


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

    def scaled_for(self, position: int, prompt_length: int, length: int) -> int:
        """The length whose frequencies this position gets, or 0 for the usual ones.

        This follows transformers' `generate`, where `length` tokens exist so far.
        """
        if self.kind == "longrope" and length > self.trained_length:
            return self.trained_length + 1
        if self.kind == "dynamic" and max(prompt_length, position + 1) > self.trained_length:
            return max(prompt_length, position + 1)
        return 0


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: int | None = None  # an index into the model's ropes
    window: int | None = None  # how many positions a token sees, its own included
    soft_cap: float | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    renormalise: bool  # the chosen ones' weights add up to 1


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention
    mlp_size: int  # of each expert, if there are any
    experts: Experts | None


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    vocab_size: int
    context_length: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    ropes: tuple[Rope, ...]  # none with learned positions
    norm_eps: float
    activation: Activation
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    tied_head: bool
    embedding_scale: float
    update_scale: float  # multiplies what each block adds to the residual stream
    logit_divisor: float
    logit_cap: float | None

    def kv_variant(self, prompt_length: int, length: int) -> int:
        """Sequences whose variants differ have different KV for the very same tokens."""
        return max((rope.scaled_for(0, prompt_length, length) for rope in self.ropes), default=0)
