"""As much of torch-xla as a Neuron graph and its tracer call."""

from types import SimpleNamespace

import torch

SCALAR = torch.tensor(0.5)  # a number in a graph is one more of its arguments


class LoweringContext:
    def __init__(self, parameters):
        self._arguments = dict(enumerate([*parameters, SCALAR]))

    def device_parameter_id_tensor_mapping(self):
        return self._arguments

    def parameter_id_tensor_mapping(self):
        return {number: each.clone() for number, each in self._arguments.items()}


_XLAC = SimpleNamespace(lowering=SimpleNamespace(LoweringContext=LoweringContext))
