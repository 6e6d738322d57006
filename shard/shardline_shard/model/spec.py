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


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    # For "llama3":
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_context_length: int = 0


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    vocab_size: int
    context_length: int
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    attention_scales: tuple[float, ...]  # one for each layer
    norm_eps: float
    activation: Activation
    rope: Rope | None  # None for learned positions
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
