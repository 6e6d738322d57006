"""The fields of config.json that any kind of layer may read. Each kind adds its own to them.

They are in Llama's words. The defaults are Llama's, or else leave a feature off.
"""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shardline_shard.ops.interface import Activation

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # layer types
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


class Config(Struct, kw_only=True):
    hidden_size: Count
    hidden_act: str = "silu"

    def faults(self) -> Iterator[str]:
        """What the fields' types allow, but would be run wrongly."""
        yield from ()
