"""A CUDA graph: it repeats calls on the very same memory, and runs none of the Python between."""

import weakref

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.utils._pytree import tree_map_only

from tests.support.fake_gpu.tensors import spoil, tensors_in


class Address:
    """As in a real graph, it does not keep its tensor alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self._storage() is not None, "a graph was replayed on memory that had been freed"
        return torch.empty(0, dtype=self._dtype).set_(self._storage(), *self._layout)


class Graph:
    runtime = None

    def __init__(self):
        self.own = []  # what was allocated during the capture
        self.pool = []  # the graphs whose memory this one's may overlap
        self.workspace = None  # a weak reference
        self._calls = []

    def record(self, function, args, kwargs, result=None):
        with DisableTorchFunction():
            if tensors_in(result) or result is None:  # and not a question about a shape
                call = tree_map_only(Tensor, Address, (args, kwargs, tensors_in(result)))
                self._calls.append((function, *call))

    def replay(self):
        assert self.workspace() is not None, "a graph was replayed on a workspace that was freed"
        self.runtime.num_replays += 1
        with DisableTorchFunction():
            for graph in (self, *self.pool):
                graph.spoil()
            for function, *call in self._calls:
                args, kwargs, outputs = tree_map_only(Address, Address.tensor, call)
                for output, new in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                    if output.data_ptr() != new.data_ptr():
                        output.copy_(new)

    def spoil(self):
        for storage in self.own:
            spoil(storage)
