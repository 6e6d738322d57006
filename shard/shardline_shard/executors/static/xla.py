"""TPUs, and XLA's CPU device, through torch-xla. One process drives all devices, by SPMD.

A graph is traced once and then run by its hash, as torch-xla's own `openxla` back end does. Lazy
tensors would trace every step again, and Dynamo would triple the time to ready.
"""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.host import free_memory_bytes
from shardline_shard.base.kinds import KV_SHARE_OF_HOST_MEMORY
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.cache import cache_folder, can_keep
from shardline_shard.executors.static.executor import Compiled
from shardline_shard.executors.static.graph import Graph, Inputs, StackedGroup
from shardline_shard.executors.static.load import load_static
from shardline_shard.executors.static.sampling import SamplerGraph
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.static.store import Store

# What a program can use of a chip. torch-xla cannot be asked, once a model is split by SPMD.
TPU_GIB = {"v4": 30, "v5litepod": 15.75, "v5p": 93, "v6e": 31.25}
# Left to itself, a TPU rounds the operands of every product to bfloat16.
PRECISIONS = {"bfloat16": "default", "float16": "high", "float32": "highest"}


def load(loading: Loading) -> Device:
    widest = widest_dtype(loading.spec, loading.checkpoint.dtype)
    return load_static(loading, XlaRuntime(loading.config, widest))


def widest_dtype(spec: ModelSpec, dtype: str) -> str:
    """torch-xla has one precision for all products, and those of a recurrent state are float32."""
    return "float32" if spec.states().slot_bytes else dtype


class XlaRuntime:
    # The TPU compiler would move a smaller one into the chip's own memory and back, in every step.
    least_pool_bytes = 2**28

    def __init__(self, config: ShardConfig, dtype: str) -> None:
        count = config.num_parts
        xla = _import_for(config)
        self._core = xla._XLAC
        self._core._xla_set_mat_mul_precision(PRECISIONS[dtype])
        if count > 1 and not xla.runtime.is_spmd():
            xla.runtime.use_spmd()
        if not self._core._xla_computation_cache_is_initialized():
            # torch-xla's own key has the graph and the devices, but not libtpu or the precision.
            versions = [each.version for each in distributions(name="libtpu")]
            folder = cache_folder(config, xla.__version__, versions, PRECISIONS[dtype])
            can_write = can_keep(folder)
            if folder.is_dir():
                xla.runtime.initialize_cache(str(folder), readonly=not can_write)
        self._device = xla.device()
        if (found := xla.runtime.addressable_runtime_device_count()) != count:
            raise Refusal(
                f"The model is to be split {count} ways, but XLA has {found} devices. Set "
                f"--num-shard to {found}."
            )
        spmd = import_module("torch_xla.distributed.spmd")
        self._mesh = spmd.Mesh(list(range(count)), (count,), ("parts",)) if count > 1 else None
        self._mark_sharding = spmd.mark_sharding

        self.name = f"{config.device} (torch-xla {xla.__version__}, {count} devices)"
        self.shares: Sequence[Share] = [Share(rank, count) for rank in range(count)]
        if config.device == "tpu":
            family = os.environ.get("TPU_ACCELERATOR_TYPE", "").partition("-")[0]
            self.memory_bytes = int(TPU_GIB.get(family, min(TPU_GIB.values())) * 2**30)
        else:
            own_bytes = int(free_memory_bytes() * KV_SHARE_OF_HOST_MEMORY)
            self.memory_bytes = own_bytes // (count * config.replicas)

    def place(self, values: Tensor, split_axis: int | None) -> Tensor:
        return self.shard(values.to(self._device), split_axis)

    def fetch(self, values: Tensor, split_axis: int | None) -> Tensor:
        if not self._mesh:
            return values.cpu()
        # Asked for the whole, torch-xla would compile a graph that gathers it.
        [shards] = self._core._get_local_shards([values])
        parts: list[Tensor] = [part for part, _ in shards]
        return parts[0] if split_axis is None else torch.cat(parts, split_axis)

    def shard(self, values: Tensor, split_axis: int | None = None) -> Tensor:
        if self._mesh:
            axes = tuple("parts" if axis == split_axis else None for axis in range(values.ndim))
            self._mark_sharding(values, self._mesh, axes)
        return values

    def collectives(self, store: Store, dtype: torch.dtype) -> Group:
        return StackedGroup(len(self.shares), dtype, self.shard) if self._mesh else Group()

    def prepare(self, graph: Graph, buckets: Sequence[Bucket]) -> None:
        """XLA compiles in this process, one graph at a time."""

    def compile(self, graph: Graph | SamplerGraph, bucket: Bucket) -> tuple[Compiled, bool]:
        core, caches, weights = self._core, graph.store.caches, graph.store.weights
        sent = self._send(graph.inputs(bucket))
        varying = [*weights.values(), *caches.values(), *sent]
        for state in caches.values():
            core._set_buffer_donation(state, True)
        with torch.no_grad():
            results = graph.run(bucket, [*weights.values()], [*caches.values()], sent)

        # The graph's arguments, in its own order: scalars, and those that vary.
        # They are told by their buffers, since with SPMD this call gives a weight another id.
        _, traced = core._get_tensors_xla_device_data_node(results)
        places = {buffer: place for place, buffer in enumerate(core._get_tensors_handle(varying))}
        sources = [*map(places.get, core._get_tensors_handle(traced), traced)]
        num_compiles = self._num_compiles()
        with import_module("torch_xla.utils.buffer_donor_context").alias_with_buffer_donor_config():
            key = core._get_graph_hash(results)
            core._xla_warm_up_cache(results, [])

        def run(inputs: Inputs) -> Sequence[Tensor]:
            now = [*weights.values(), *caches.values(), *self._send(inputs)]
            arguments = [now[each] if isinstance(each, int) else each for each in sources]
            outputs: Sequence[Tensor] = core._run_cached_graph(key, arguments)
            caches.update(zip(caches, outputs, strict=False))
            return outputs[len(caches) :]

        return run, self._num_compiles() == num_compiles

    def _send(self, inputs: Inputs) -> list[Tensor]:
        return [self.place(each, None) if each.is_cpu else each for each in inputs]

    def _num_compiles(self) -> int:
        return self._core._xla_counter_value("UncachedCompile") or 0


@cache
def set_variables(device: str, count: int) -> None:
    """torch-xla reads these as it starts, and transformers may import it to load a tokenizer."""
    os.environ["PJRT_DEVICE"] = "TPU" if device == "tpu" else "CPU"
    os.environ["CPU_NUM_DEVICES"] = str(count)
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # errors, but no notice for each graph


def _import_for(config: ShardConfig) -> Any:
    set_variables(config.device, config.num_parts)
    try:
        import_module("torch_xla.runtime")
    except ImportError as error:
        raise Refusal(
            f"--device {config.device} needs torch-xla, which cannot be imported ({error}). "
            'Install Shardline with its `tpu` extra: pip install ".[tpu]"'
        ) from None
    return import_module("torch_xla")
