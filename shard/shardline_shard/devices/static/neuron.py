"""Inferentia and Trainium, through `torch_neuronx.trace`. Each rank drives one NeuronCore.

Graphs are traced on placeholders, with the weights kept out of them. So one compiled file serves
every rank and every fine-tune, and all buckets share one copy of the weights and of the KV cache.
"""

import hashlib
import logging
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from shardline_shard import devices, model
from shardline_shard.devices.backend import Device, Loading
from shardline_shard.devices.select import set_threads
from shardline_shard.devices.static.buckets import Bucket
from shardline_shard.devices.static.cache import cache_folder
from shardline_shard.devices.static.executor import Compiled
from shardline_shard.devices.static.graph import Graph, Inputs
from shardline_shard.devices.static.load import load_static
from shardline_shard.devices.static.store import Store
from shardline_shard.errors import Refusal
from shardline_shard.model.split import WHOLE, Share
from shardline_shard.ranks.group import Group

log = logging.getLogger(__name__)

CORE = "privateuseone:0"  # each rank sees only its own
CORE_BYTES = 16 * 2**30
# Left to itself, the compiler may compute in fewer bits than the graph asks for.
COMPILER_ARGS = ["--model-type=transformer", "--auto-cast=none"]


def load(loading: Loading) -> Device:
    set_threads(loading.config)
    return load_static(loading, NeuronRuntime(loading))


class NeuronRuntime:
    memory_bytes = CORE_BYTES
    is_asynchronous = False

    def __init__(self, loading: Loading) -> None:
        config, self._group = loading.config, loading.group
        os.environ["XLA_ALWAYS_ALLREDUCE"] = "1"  # or the tracer, which is alone, would drop them
        try:
            self._neuronx: Any = import_module("torch_neuronx")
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
        self.name = f"neuron (neuronx-cc {compiler}, {config.num_parts} cores)"
        target = import_module("torch_neuronx.utils").get_platform_target()
        versions = compiler, self._neuronx.__version__, target, COMPILER_ARGS, _source_digest()
        self._kept, can_write = cache_folder(config, *versions)
        # The host's first rank compiles, and the others load what it has saved.
        first, rank = config.ranks_of(config.node_rank)[0], self._group.share.rank
        self._compiles = rank == first
        scratch = f"shardline-graphs-{self._group.exchange(secrets.randbits(63))[first]:x}"
        self._new = self._kept if can_write else Path(tempfile.gettempdir()) / scratch

    def place(self, values: Tensor, split_axis: int | None) -> Tensor:
        return values.contiguous().to(CORE)

    def collectives(self, store: Store) -> Group:
        return Group() if self._group.share == WHOLE else _Collectives(self._group.share, store)

    def compile(self, graph: Graph, bucket: Bucket) -> tuple[Compiled, bool]:
        store, share = graph.store, self._group.share
        shapes = [(each.shape, each.dtype) for each in (*store.weights, *store.caches)]
        key = repr((graph.spec, shapes, share.num_ranks, bucket))
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"
        traced, was_cached = None, True
        if self._compiles and (traced := self._read(self._kept / name)) is None:
            self._new.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self._new / f".{name}.lock"):  # or every replica would compile it
                if (traced := self._read(self._new / name)) is None:
                    traced, was_cached = self._trace(graph, bucket, self._new / name), False
        self._group.exchange(0)
        if traced is None:
            traced = self._read(self._new / name) or self._read(self._kept / name)
        if traced is None:
            raise RuntimeError(f"another rank compiled it, but {self._new / name} cannot be read")

        if share != WHOLE:
            torch.ops.neuron._load_collectives_neuron(
                traced.model, 0, 1, share.rank, share.num_ranks
            )
        weights = [*store.weights.values()]
        for slot in [*traced.weights._parameters.keys()]:
            traced.weights._parameters[slot] = weights[int(slot.removeprefix("weight"))]
        slots = [*traced.states._parameters.keys()]
        for slot, cache in zip(slots, store.caches.values(), strict=True):
            traced.states._parameters[slot] = cache

        def run(inputs: Inputs) -> Sequence[Tensor]:
            # With any input on the host, every result would be copied there, the caches too.
            results: Sequence[Tensor] = traced(*(each.to(CORE) for each in inputs))
            return results[:2]

        return run, was_cached

    def _read(self, path: Path) -> Any:
        """None if it is missing or damaged."""
        with suppress(OSError, RuntimeError, ValueError), self._neuronx.contexts.disable_nrt_load():
            return torch.jit.load(path)
        return None

    def _trace(self, graph: Graph, bucket: Bucket, path: Path) -> Any:
        module = _Traceable(graph, bucket)
        traced = self._neuronx.trace(
            module,
            graph.inputs(bucket),
            input_output_aliases={cache: 2 + index for index, cache in enumerate(module.caches)},
            compiler_args=COMPILER_ARGS,
            inline_weights_to_neff=False,
        )
        for held in (traced.weights._parameters, traced.states._parameters):
            for slot, values in [*held.items()]:
                held[slot] = _placeholder(values)  # which takes no room in the file
        torch.jit.save(traced, partial := path.with_suffix(f".{secrets.token_hex(8)}"))
        partial.replace(path)
        return traced


class _Traceable(nn.Module):
    """The tracer knows weights as a module's parameters, and wants aliased results last."""

    def __init__(self, graph: Graph, bucket: Bucket) -> None:
        super().__init__()
        self._graph, self._bucket = graph, bucket
        self.caches = nn.ParameterList(map(_parameter, graph.store.caches))
        for index, handle in enumerate(graph.store.weights):
            self.register_parameter(f"weight{index}", _parameter(handle))

    def forward(self, integers: Tensor, floats: Tensor) -> tuple[Tensor, ...]:
        weights = [getattr(self, f"weight{i}") for i in range(len(self._graph.store.weights))]
        inputs = integers, floats
        *written, choices, logits = self._graph.run(self._bucket, weights, [*self.caches], inputs)
        return choices, logits, *written


class _Collectives(Group):
    """No constant in a graph may depend on the rank, so the rank's place is a weight."""

    def __init__(self, share: Share, store: Store) -> None:
        self.share = share
        self._store = store
        self._place = store.add_weight(torch.eye(share.num_ranks)[share.rank])

    def all_reduce(self, x: Tensor) -> Tensor:
        everyone = [list(range(self.share.num_ranks))]
        xla = import_module("torch_xla.core.xla_model")
        total: Tensor = xla.all_reduce(xla.REDUCE_SUM, x, groups=everyone, pin_layout=False)
        return total

    def gather(self, x: Tensor) -> Tensor:
        return self.all_reduce((x[:, None] * self._store[self._place][:, None]).flatten(1))


def _placeholder(like: Tensor) -> Tensor:
    return torch.zeros(1, dtype=like.dtype).expand(like.shape)


def _parameter(handle: Tensor) -> nn.Parameter:
    return nn.Parameter(_placeholder(handle), requires_grad=False)


def _source_digest() -> str:
    """A change to the code that is traced makes every graph stale."""
    folders = Path(devices.__path__[0]), Path(model.__path__[0])
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
