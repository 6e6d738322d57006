"""A stand-in for transformers-neuronx 0.13: its Llama, with continuous batching, on a CPU.

It has the library's signatures and its traps. Where the library would go wrong in silence, so does
this. An option that it does not model is a TypeError. Put the folder above on PYTHONPATH.
"""

from transformers_neuronx.model import (
    ContinuousBatchingConfig,
    LlamaForSampling,
    NeuronConfig,
    QuantizationConfig,
)

__all__ = ["ContinuousBatchingConfig", "LlamaForSampling", "NeuronConfig", "QuantizationConfig"]
__version__ = "0.13.0+standin"
