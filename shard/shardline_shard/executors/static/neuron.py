"""Inferentia and Trainium, through torch-neuronx. Each rank drives one NeuronCore.

Graphs are traced on placeholders, with the weights kept out of them. So one compiled file serves
every rank and every fine-tune, and all buckets share one copy of the weights and of the KV cache.
"""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardline_shard import executors, model, ops, sampling
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.tensor_parallel import WHOLE, Share
from shardline_shard.checkpoint.library import one_line
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.cache import cache_folder
from shardline_shard.executors.static.compilers import flags_for
from shardline_shard.executors.static.executor import Compiled
from shardline_shard.executors.static.graph import Graph, Inputs
from shardline_shard.executors.static.load import load_static
from shardline_shard.executors.static.neffs import NEFF, Neffs
from shardline_shard.executors.static.sampling import SamplerGraph
from shardline_shard.executors.static.tracer import INTERFACE, WEIGHTS
from shardline_shard.ops.cpu.select import set_threads
from shardline_shard.ops.static.store import Store

CORE = "privateuseone:0"  # each rank sees only its own
CORE_BYTES = 16 * 2**30


def load(loading: Loading) -> Device:
    set_threads(loading.config)
    return load_static(loading, NeuronRuntime(loading))


class NeuronRuntime:
    memory_bytes = CORE_BYTES
    # The compiler may cut a graph at its layers, and could copy a tensor that they all write to.
    least_pool_bytes = 0

    def __init__(self, loading: Loading) -> None:
        self._loading, self._group = loading, loading.group
        flags = flags_for(Bucket(1, 1, 1))  # a bad NEURON_CC_FLAGS is refused before any weight
        try:
            library = import_module("torch_neuronx").__version__
            compiler = import_module("neuronxcc").__version__
        except ImportError as error:
            raise Refusal(
                f"--device neuron needs torch-neuronx and neuronx-cc ({error}). PyPI has only "
                "placeholders: install Shardline's `neuron` extra with AWS's package index."
            ) from None
        runtime = torch.classes.neuron.Runtime()
        runtime.initialize()
        runtime.set_default_neuron_cores(0, 1)

        self.shares: Sequence[Share] = [self._group.share]
        self.name = f"neuron (neuronx-cc {compiler}, {loading.config.num_parts} cores)"
        # A run returns only when it is over, so rank 0 leaves its runs to one thread.
        self._runner = ThreadPoolExecutor(1, "neuron")
        self._fault: BaseException | None = None
        self._versions = compiler, library, _target(flags), _source_digest()

    def place(self, values: Tensor, split_axis: int | None) -> Tensor:
        return values.contiguous().to(CORE)

    def fetch(self, values: Tensor, split_axis: int | None) -> Tensor:
        return values.cpu()

    def collectives(self, store: Store, dtype: torch.dtype) -> Group:
        share = self._group.share
        return Group() if share == WHOLE else Collectives(share, store, dtype)

    def prepare(self, graph: Graph, buckets: Sequence[Bucket]) -> None:
        """The host's first rank compiles, and the others load what it has saved."""
        config, store, share = self._loading.config, graph.store, self._group.share
        shapes = [(tuple(each.shape), each.dtype) for each in (*store.weights, *store.caches)]
        counts = share.num_ranks, graph.most_rows
        folder = cache_folder(config, self._versions, graph.spec, shapes, counts)
        self._neffs = Neffs(self._loading, graph, folder)
        compiles = share.rank == config.ranks_of(config.node_rank)[0]
        try:
            self._built = self._neffs.build_missing(buckets) if compiles else []
        except (OSError, RuntimeError) as error:
            raise Refusal(
                f"The graphs could not be compiled and kept: {error}. That takes neuronx-cc on "
                "PATH, and room in both TMPDIR and --cache-dir."
            ) from None
        self._group.exchange(0)

    def compile(self, graph: Graph | SamplerGraph, bucket: Bucket) -> tuple[Compiled, bool]:
        if (folder := self._neffs.find(bucket)) is None:
            raise RuntimeError("it has gone from the cache")
        files = ((folder / name).read_bytes() for name in (NEFF, INTERFACE))
        program, share = torch.classes.neuron.Model(*files), self._group.share
        if share != WHOLE and not bucket.stage:  # rank 0 runs the sampler's graphs alone
            torch.ops.neuron._load_collectives_neuron(program, 0, 1, share.rank, share.num_ranks)
            self._group.exchange(0)  # a run would time out, waiting for a rank that is loading
        store, handles = graph.store, [*graph.store.weights]
        used = [handles[index] for index in json.loads((folder / WEIGHTS).read_text())]

        def run(inputs: Inputs) -> Sequence[Tensor]:
            held = *store.caches.values(), *(store.weights[handle] for handle in used)
            # With any input on the host, every result would be copied there, the caches too.
            given = [x.to(CORE) if isinstance(x, Tensor) and x.is_cpu else x for x in inputs]
            if share.rank:
                return self._forward(program, given, held)
            results = self._runner.submit(self._forward, program, given, held)
            count = 1 if bucket.stage == "penalise" else 2
            return [cast(Tensor, _Later(results, index)) for index in range(count)]

        return run, bucket not in self._built

    def _forward(self, program: Any, inputs: Inputs, held: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._fault:  # of a run whose results nobody has read
            raise self._fault
        given = [each.result() if isinstance(each, _Later) else each for each in inputs]
        try:
            results: Sequence[Tensor] = torch.ops.neuron.forward_v2([*given, *held], program)
        except BaseException as error:
            self._fault = error
            raise
        return results[:2]


class _Later(NamedTuple):
    """A result of a run that may not have ended."""

    results: "Future[Sequence[Tensor]]"
    place: int

    def result(self) -> Tensor:
        return self.results.result()[self.place]

    def cpu(self) -> Tensor:
        return self.result().cpu()


class Collectives(Group):
    """No constant in a graph may depend on the rank, so the rank's place is a weight."""

    def __init__(self, share: Share, store: Store, dtype: torch.dtype) -> None:
        self.share = share
        self._store, self._dtype = store, dtype
        self._place = store.add_weight(torch.eye(share.num_ranks)[share.rank])

    def all_reduce(self, x: Tensor, is_exact: bool = False) -> Tensor:
        x = x if is_exact else x.to(self._dtype)
        everyone = [list(range(self.share.num_ranks))]
        xla = import_module("torch_xla.core.xla_model")
        total: Tensor = xla.all_reduce(xla.REDUCE_SUM, x, groups=everyone, pin_layout=False)
        return total.float()

    def broadcast(self, x: Tensor) -> Tensor:
        return self.all_reduce(x * self._store[self._place][:1], is_exact=True)

    def gather(self, x: Tensor) -> Tensor:
        return self.all_reduce((x[:, None] * self._store[self._place][:, None]).flatten(1))


def _target(flags: list[str]) -> object:
    """The chip that graphs are compiled for, which the library reads from the instance's name."""
    try:
        return import_module("torch_neuronx.utils").get_platform_target(compiler_args=flags)
    except (RuntimeError, AssertionError) as error:
        raise Refusal(
            f"torch-neuronx cannot tell which chip to compile for ({one_line(error)}). Add "
            "`--target inf2` or `--target trn1` to NEURON_CC_FLAGS."
        ) from None


def _source_digest() -> str:
    """A change to the code that is traced makes every graph stale."""
    folders = (Path(package.__path__[0]) for package in (executors, model, ops, sampling))
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
