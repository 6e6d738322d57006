"""The back end of --device neuron-legacy: build transformers-neuronx's model, and compile it."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from shardline_shard.checkpoint.library import one_line, quiet_transformers
from shardline_shard.devices.backend import Device, Loading
from shardline_shard.devices.host import free_memory_bytes, usable_cores
from shardline_shard.devices.legacy.executor import CAPABILITIES, LegacyExecutor
from shardline_shard.devices.legacy.export import exported, llama_fields
from shardline_shard.devices.legacy.graphs import GraphCache
from shardline_shard.devices.legacy.shapes import Shapes, choose_shapes
from shardline_shard.devices.legacy.support import require_support
from shardline_shard.errors import Refusal
from shardline_shard.state import Phase

log = logging.getLogger(__name__)

LEAST_VERSION = (0, 13)
AMP = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
# Left alone, the library starts a compiler for every graph at once, whatever the host.
HOST_BYTES_PER_COMPILER = 16 * 2**30
REPORT_EVERY_S = 60


def load(loading: Loading) -> Device:
    config, spec, dtype = loading.config, loading.spec, loading.checkpoint.dtype
    require_support(config, spec)
    shapes = choose_shapes(config, spec, dtype)
    library, compiler_version = _import_library()
    limits, fields = shapes.limits, llama_fields(spec)
    options = {
        "batch_size": limits.num_blocks,
        "tp_degree": config.num_parts,
        "amp": AMP[dtype],
        "n_positions": shapes.buckets,
        "context_length_estimate": shapes.buckets,
    }
    cache = GraphCache(
        config.cache_dir,
        {
            "model": fields,
            "options": options | {"int8": config.int8},
            "library": library.__version__,
            "compiler": [compiler_version, os.environ.get("NEURON_CC_FLAGS", "").split()],
        },
    )

    with exported(spec, loading.reader) as folder, _naming_failures():
        neuron_config = _neuron_config(library, loading, shapes)
        model = library.LlamaForSampling.from_pretrained(
            str(folder), neuron_config=neuron_config, **options
        )
        # transformers 5 has moved this field, and the library then assumes 10,000. The graphs
        # are not built until `to_neuron`.
        model.config.rope_theta = fields["rope_theta"]
        _put_on_device(model, cache, loading, shapes)

    cores = f"{config.num_parts} core{'s' * (config.num_parts > 1)}"
    return Device(
        f"neuron-legacy (transformers-neuronx {library.__version__}, {cores}, "
        f"{limits.num_blocks} x {limits.block_size} tokens)",
        LegacyExecutor(model, limits.block_size, loading.answerer),
        CAPABILITIES,
        limits,
        shapes.slot_bytes * config.num_parts,
    )


def _import_library() -> tuple[Any, str]:
    """transformers_neuronx, and the version of its compiler."""
    remedy = (
        "Install shardline[neuron-legacy] with AWS's Neuron package index: on PyPI, "
        "transformers-neuronx, torch-neuronx and neuronx-cc are only placeholders."
    )
    quiet_transformers()
    try:
        library, compiler = map(import_module, ("transformers_neuronx", "neuronxcc"))
        version = tuple(map(int, library.__version__.split(".")[:2]))
        compiler_version: str = compiler.__version__
    except Exception as error:  # a missing native library is no ImportError
        raise Refusal(
            f"transformers-neuronx cannot be used ({one_line(error)}). {remedy}"
        ) from None
    if version < LEAST_VERSION:
        raise Refusal(
            f"transformers-neuronx is version {library.__version__}, and "
            f"{'.'.join(map(str, LEAST_VERSION))} or later is needed. {remedy}"
        )
    return library, compiler_version


def _neuron_config(library: Any, loading: Loading, shapes: Shapes) -> Any:
    config, amp = loading.config, AMP[loading.checkpoint.dtype]
    int8 = library.QuantizationConfig(quant_dtype="s8", dequant_dtype=amp)
    affordable = free_memory_bytes() // config.replicas // HOST_BYTES_PER_COMPILER
    workers = min(shapes.num_graphs, usable_cores(len(os.sched_getaffinity(0))), affordable)
    return library.NeuronConfig(
        continuous_batching=library.ContinuousBatchingConfig(
            batch_size_for_shared_caches=shapes.limits.num_blocks
        ),
        quant=int8 if config.int8 else None,
        compilation_worker_count=max(1, workers),
    )


def _put_on_device(model: Any, cache: GraphCache, loading: Loading, shapes: Shapes) -> None:
    lengths = ", ".join(map(str, shapes.buckets))
    graphs = f"{shapes.num_graphs} graphs (prefill and decode, at {lengths} tokens)"
    if not cache.is_sound():
        with _compiling(loading, graphs):
            model.to_neuron()
    else:
        loading.enter(Phase.LOADING, f"the weights onto the cores, and {graphs} from the cache")
        model.load(str(cache.folder))
        try:
            model.to_neuron()
            return
        except FileNotFoundError as error:
            if "NEFF" not in str(error) and str(cache.folder) not in str(error):
                raise
        # The weights are in place, and these are the steps that `to_neuron` had left.
        with _compiling(loading, f"{graphs}, since the cached ones no longer match"):
            model.compile(model.neuron_config.compilation_worker_count)
            model.setup()
    cache.store(model.save)


@contextmanager
def _compiling(loading: Loading, detail: str) -> Iterator[None]:
    """The library compiles in one silent call. Entering the phase again would put off its
    deadline for ever, so the signs of life go only to the log."""
    loading.enter(Phase.COMPILING, detail)
    began_at, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(REPORT_EVERY_S):
            spent_s, limit_s = time.monotonic() - began_at, loading.config.compile_timeout
            log.info("Still compiling, after %.0f s of at most %g s", spent_s, limit_s)

    threading.Thread(target=report, name="compiling", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("transformers-neuronx failed")
        raise Refusal(
            f"transformers-neuronx could not start the model ({one_line(error)}). Check with "
            "neuron-ls that --num-shard cores are free. If memory ran out on the cores or in the "
            "compiler, lower --max-batch-size or --max-total-tokens."
        ) from None
