"""A strict stand-in for torch-neuronx, which runs what it has traced on the CPU.

As with the real one, a graph has fixed shapes and bakes in every Python value. It is traced by
`xla_impl.trace`, compiled by another program, and then called with its inputs, its aliased state
and its weights, in that order.
"""

from types import SimpleNamespace

import torch

from torch_neuronx import runtime

__version__ = "2.9.0+stand.in"

torch.Tensor.to = runtime.to
torch.classes.neuron = SimpleNamespace(Runtime=runtime.Runtime, Model=runtime.Model)
torch.ops.neuron._load_collectives_neuron = runtime.load_collectives
torch.ops.neuron.forward_v2 = runtime.forward
