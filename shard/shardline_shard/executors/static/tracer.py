"""The process that turns graphs into HLO for neuronx-cc, as AWS's neuronx-distributed does.

The tracer puts every weight and cache on XLA's CPU device. That memory, and XLA's client, go with
this process, before any compiler starts.
"""

import gc
import json
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.graph import Graph
from shardline_shard.executors.static.sampling import SamplerGraph

HLO, INTERFACE, WEIGHTS = "graph.hlo", "graph.metaneff", "weights.json"  # written in this order
# A rank's place in its group would have XLA wait for the others, and the rest would change types.
UNSET = ("NEURON_PJRT_", "PJRT_", "NEURON_RT_ROOT_COMM_ID", "XLA_USE_", "XLA_DOWNCAST_")


class Traceable(nn.Module):
    """The tracer knows weights as a module's parameters, and wants aliased results last."""

    def __init__(self, graph: Graph | SamplerGraph, bucket: Bucket) -> None:
        super().__init__()
        self._graph, self._bucket = graph, bucket
        # The tracer may compare each cache with every other, to their ends if they are equal.
        self.caches = nn.ParameterList(map(_parameter, graph.store.caches, count()))
        for index, handle in enumerate(graph.store.weights):
            self.register_parameter(f"weight{index}", _parameter(handle))

    @property
    def aliases(self) -> dict[Tensor, int]:
        return {cache: 2 + index for index, cache in enumerate(self.caches)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        weights = [getattr(self, f"weight{i}") for i in range(len(self._graph.store.weights))]
        results = self._graph.run(self._bucket, weights, [*self.caches], inputs)
        return *results[len(self.caches) :], *results[: len(self.caches)]


def tracer_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}
    if path := kept.get("PYTHONPATH"):  # it starts in another folder
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    # The tracer is alone, so it would drop the sums between cores.
    return kept | {"PJRT_DEVICE": "CPU", "XLA_ALWAYS_ALLREDUCE": "1"}


def trace_all(graph: Graph, folders: Mapping[Bucket, Path]) -> None:
    library = import_module("torch_neuronx.xla_impl.trace")
    fetch_no_weights(graph)
    for bucket, folder in folders.items():
        _trace(library, graph.of(bucket), bucket, folder)
        gc.collect()  # of this graph's weights, before the next has its own


def fetch_no_weights(graph: Graph) -> None:
    """To learn a graph's scalars, the tracer would copy all its arguments back from XLA.

    The values of our weights and caches go into no graph, so zeros that take no room are as good.
    """
    ours = {handle.shape for handle in (*graph.store.weights, *graph.store.caches)}

    def arguments(context: Any) -> dict[int, Tensor]:
        on_device = context.device_parameter_id_tensor_mapping().items()
        return {id: _filled(each) if each.shape in ours else each.cpu() for id, each in on_device}

    lowering = import_module("torch_xla")._XLAC.lowering
    lowering.LoweringContext.parameter_id_tensor_mapping = arguments


def _trace(library: Any, graph: Graph | SamplerGraph, bucket: Bucket, folder: Path) -> None:
    module, inputs = Traceable(graph, bucket), graph.inputs(bucket)
    traced = library.generate_hlo(
        module,
        inputs,
        module.aliases,
        inline_weights_to_neff=False,
        return_weights=False,
        cpu_backend=True,
        preserve_parameters=False,
    )
    names = sorted(traced.weight_name_to_idx, key=traced.weight_name_to_idx.get)
    order, weights = [int(name.removeprefix("weight")) for name in names], [*graph.store.weights]
    arguments = [*inputs, *graph.store.caches, *(weights[index] for index in order)]
    require_interface(traced.metaneff, arguments, len(inputs), len(graph.store.caches))
    (folder / HLO).write_bytes(traced.hlo_module.SerializeToString())
    (folder / INTERFACE).write_bytes(traced.metaneff.SerializeToString())
    (folder / WEIGHTS).write_text(json.dumps(order))


def require_interface(
    metaneff: Any, arguments: Sequence[Tensor], num_inputs: int, num_caches: int
) -> None:
    """The order is private to the library. A change in it is better found before compiling."""
    library = "This version of torch-neuronx traced a graph that"
    if [[*each.shape] for each in metaneff.input_tensors] != [[*each.shape] for each in arguments]:
        raise RuntimeError(f"{library} takes other arguments than inputs, KV and weights in turn")
    if sorted(metaneff.output_aliases_to.values()) != [*range(num_inputs, num_inputs + num_caches)]:
        raise RuntimeError(f"{library} does not update the whole KV cache in place")


def _filled(like: Tensor, value: int = 0) -> Tensor:
    return torch.full((1,), value, dtype=like.dtype).expand(like.shape)


def _parameter(handle: Tensor, value: int = 0) -> nn.Parameter:
    return nn.Parameter(_filled(handle, value), requires_grad=False)


if __name__ == "__main__":
    trace_all(*pickle.loads(Path(sys.argv[1]).read_bytes()))
