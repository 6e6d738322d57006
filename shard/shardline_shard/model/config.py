"""The fields of config.json that any kind of layer may read. Each kind adds its own to them.

They are in Llama's words. The defaults are Llama's, or else leave a feature off.
"""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from shardline_shard.ops.interface import Activation

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]

# The types of layer.
FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
}


class Config(Struct, kw_only=True):
    hidden_size: Count
    hidden_act: str = "silu"
    layer_types: list[str] = []  # checkpoint/layer_types.py has filled these in
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0

    def borrows_kv(self, index: int) -> bool:
        return index >= len(self.layer_types) - self.num_kv_shared_layers

    def faults(self) -> Iterator[str]:
        """What the fields' types allow, but would be run wrongly."""
        yield from ()
