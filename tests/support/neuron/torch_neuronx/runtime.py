"""One NeuronCore: its memory, and its line to the other cores of its group."""

import io
import os
import pickle
import time
from multiprocessing.connection import Client, Listener

import torch


class OnCore:
    """Device memory. All that the host can do with it is to copy it back."""

    def __init__(self, values):
        self.values = values

    def cpu(self):
        return self.values.clone()


class Runtime:
    is_ready = False

    def initialize(self):
        cores = os.environ.get("NEURON_RT_VISIBLE_CORES", "0")
        if not cores.isdecimal():
            raise RuntimeError(f"This process would take the cores {cores} from the other ranks")
        Runtime.is_ready = True

    def set_default_neuron_cores(self, start, count):
        assert (start, count) == (0, 1)


def to(tensor, *args, **options):
    if args and args[0] == "privateuseone:0":
        if not Runtime.is_ready:
            raise RuntimeError("The Neuron runtime has not been initialized")
        return OnCore(tensor.clone())
    return torch._C.TensorBase.to(tensor, *args, **options)


class Model:
    def __init__(self, neff, metaneff):
        assert neff.startswith(b"NEFF"), "this has not been compiled"
        self.graph = torch.jit.load(io.BytesIO(neff[4:]))
        self.signature, self.aliases, self.group_size = pickle.loads(metaneff)
        self.has_collectives, self.loaded_at = False, None


def forward(given, model):
    global in_graph
    if not all(isinstance(each, OnCore) for each in given):
        raise RuntimeError("A tensor is on the host, so this call would copy the whole state")
    if signature(each.values for each in given) != model.signature:
        raise RuntimeError("The shapes or types differ from those that were traced")
    if model.group_size > 1 and not model.has_collectives:
        raise RuntimeError("The graph has collectives, but was loaded without them")
    if model.loaded_at:
        _require_loaded_everywhere(model)
    in_graph = True
    with torch.jit.optimized_execution(False):
        results = [*map(OnCore, model.graph(*(each.values for each in given)))]
    in_graph = False
    for result, argument in model.aliases.items():
        given[argument].values.copy_(results[result].values)
        results[result] = given[argument]
    return results


def _require_loaded_everywhere(model):
    """A real core waits in a sum only until its run times out, and loading may take longer."""
    times = torch.zeros(2, World.current.size, dtype=torch.float64)
    times[0, World.current.rank], times[1, World.current.rank] = model.loaded_at, time.monotonic()
    loaded, started = World.current.sum(times)
    if started.min() < loaded.max():
        raise RuntimeError("A rank ran the graph while another was still loading it")
    model.loaded_at = None


def signature(tensors):
    return [(tuple(each.shape), each.dtype) for each in tensors]


class World:
    """Rank 0 listens where NEURON_RT_ROOT_COMM_ID says, so two groups cannot share that port."""

    current = None

    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        host, port = os.environ["NEURON_RT_ROOT_COMM_ID"].rsplit(":", 1)
        assert host in ("localhost", "127.0.0.1")
        address = "127.0.0.1", int(port)
        if rank == 0:
            with Listener(address, backlog=size) as listener:
                self._peers = [listener.accept() for _ in range(size - 1)]
            assert sorted(peer.recv() for peer in self._peers) == list(range(1, size))
        else:
            self._peers = [_connect(address)]
            self._peers[0].send(rank)

    def sum(self, x):
        """As in a ring, each partial sum is rounded to the dtype."""
        if self.rank:
            self._peers[0].send(x.double().numpy())
            return torch.tensor(self._peers[0].recv()).to(x.dtype)
        total = sum((torch.tensor(peer.recv()).to(x.dtype) for peer in self._peers), x)
        for peer in self._peers:
            peer.send(total.double().numpy())
        return total


def _connect(address):
    for _ in range(3000):
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(0.02)
    raise RuntimeError("Rank 0 never listened")


def load_collectives(model, start_core, num_cores, rank, size):
    assert (start_core, num_cores) == (0, 1)
    if model.group_size != size:
        raise RuntimeError(f"The graph was compiled for {model.group_size} cores, not {size}")
    World.current = World.current or World(rank, size)
    model.has_collectives, model.loaded_at = True, time.monotonic()


library = torch.library.Library("stand_in", "DEF")
library.define("all_reduce(Tensor x, int size) -> Tensor")
library.impl("all_reduce", lambda x, size: World.current.sum(x) if in_graph else x.clone(), "CPU")
in_graph = False  # and not being traced
