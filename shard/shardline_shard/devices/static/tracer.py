"""The process that turns graphs into HLO for neuronx-cc, as AWS's neuronx-distributed does.

The tracer puts every weight and cache on XLA's CPU device. That memory, and XLA's client, go with
this process, before any compiler starts.
"""

import gc
import json
import os
import pickle
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardline_shard.devices.static.buckets import Bucket
from shardline_shard.devices.static.graph import Graph

HLO, INTERFACE, WEIGHTS = "graph.hlo", "graph.metaneff", "weights.json"  # written in this order
# A rank's place in its group would have XLA wait for the others, and the rest would change types.
UNSET = ("NEURON_PJRT_", "PJRT_", "NEURON_RT_ROOT_COMM_ID", "XLA_USE_", "XLA_DOWNCAST_")


class Traceable(nn.Module):
    """The tracer knows weights as a module's parameters, and wants aliased results last."""

    def __init__(self, graph: Graph, bucket: Bucket) -> None:
        super().__init__()
        self._graph, self._bucket = graph, bucket
        self.caches = nn.ParameterList(map(_parameter, graph.store.caches))
        for index, handle in enumerate(graph.store.weights):
            self.register_parameter(f"weight{index}", _parameter(handle))

    @property
    def aliases(self) -> dict[Tensor, int]:
        return {cache: 2 + index for index, cache in enumerate(self.caches)}

    def forward(self, integers: Tensor, floats: Tensor) -> tuple[Tensor, ...]:
        weights = [getattr(self, f"weight{i}") for i in range(len(self._graph.store.weights))]
        inputs = integers, floats
        *written, choices, logits = self._graph.run(self._bucket, weights, [*self.caches], inputs)
        return choices, logits, *written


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
        _trace(library, graph, bucket, folder)
        gc.collect()  # of this graph's weights, before the next has its own


def fetch_no_weights(graph: Graph) -> None:
    """To learn a graph's scalars, the tracer would copy all its arguments back from XLA.

    Our weights and caches went there as zeros, so zeros that take no room are as good.
    """
    ours = {handle.shape for handle in (*graph.store.weights, *graph.store.caches)}

    def arguments(context: Any) -> dict[int, Tensor]:
        on_device = context.device_parameter_id_tensor_mapping().items()
        return {id: _zeros(each) if each.shape in ours else each.cpu() for id, each in on_device}

    lowering = import_module("torch_xla")._XLAC.lowering
    lowering.LoweringContext.parameter_id_tensor_mapping = arguments


def _trace(library: Any, graph: Graph, bucket: Bucket, folder: Path) -> None:
    module = Traceable(graph, bucket)
    traced = library.generate_hlo(
        module,
        graph.inputs(bucket),
        module.aliases,
        inline_weights_to_neff=False,
        return_weights=False,
        cpu_backend=True,
        preserve_parameters=False,
    )
    (folder / HLO).write_bytes(traced.hlo_module.SerializeToString())
    (folder / INTERFACE).write_bytes(traced.metaneff.SerializeToString())
    names = sorted(traced.weight_name_to_idx, key=traced.weight_name_to_idx.get)
    (folder / WEIGHTS).write_text(json.dumps([int(n.removeprefix("weight")) for n in names]))


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(1, dtype=like.dtype).expand(like.shape)


def _parameter(handle: Tensor) -> nn.Parameter:
    return nn.Parameter(_zeros(handle), requires_grad=False)


if __name__ == "__main__":
    trace_all(*pickle.loads(Path(sys.argv[1]).read_bytes()))
