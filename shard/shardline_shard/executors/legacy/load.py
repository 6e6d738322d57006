"""The back end of --device neuron-legacy: build transformers-neuronx's model, and compile it."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from shardline_shard.base.errors import Refusal
from shardline_shard.base.host import free_memory_bytes, usable_cores
from shardline_shard.base.phases import Phase
from shardline_shard.checkpoint.legacy_support import require_support
from shardline_shard.checkpoint.library import one_line, quiet_transformers
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.legacy.executor import LegacyExecutor
from shardline_shard.executors.legacy.export import exported, llama_fields
from shardline_shard.executors.legacy.shapes import Shapes, choose_shapes
from shardline_shard.executors.memory import MemoryPlan
from shardline_shard.executors.static.cache import Entry, cache_root
from shardline_shard.executors.static.compilers import REPORT_EVERY_S, num_compilers, user_flags
from shardline_shard.executors.static.workspace import Workspace

log = logging.getLogger(__name__)

LEAST_VERSION = (0, 13)
AMP = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
LIBRARY_CACHE = "NEURON_COMPILE_CACHE_URL"
POLL_S = 1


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
    cache = Entry(
        cache_root(config) / "neuron-legacy",
        {
            "model": fields,
            "options": options | {"int8": config.int8},
            "library": library.__version__,
            "compiler": [compiler_version, user_flags()],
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
        LegacyExecutor(model, limits.block_size, loading.chooser),
        config.kind,
        MemoryPlan(limits, shapes.kv_bytes),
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
    # Left alone, the library starts a compiler for every graph at once, whatever the host.
    cores = usable_cores(len(os.sched_getaffinity(0)) * config.replicas) // config.replicas
    workers = num_compilers(shapes.num_graphs, free_memory_bytes() // config.replicas, cores or 1)
    return library.NeuronConfig(
        continuous_batching=library.ContinuousBatchingConfig(
            batch_size_for_shared_caches=shapes.limits.num_blocks
        ),
        quant=int8 if config.int8 else None,
        compilation_worker_count=workers,
    )


def _put_on_device(model: Any, cache: Entry, loading: Loading, shapes: Shapes) -> None:
    lengths = ", ".join(map(str, shapes.buckets))
    graphs = f"{shapes.num_graphs} graphs (prefill and decode, at {lengths} tokens)"
    if not cache.is_sound():
        with _compiling(model, cache, loading, graphs):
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
        with _compiling(model, cache, loading, f"{graphs}, since the cached ones no longer match"):
            model.compile(model.neuron_config.compilation_worker_count)
            model.setup()


@contextmanager
def _compiling(model: Any, cache: Entry, loading: Loading, detail: str) -> Iterator[None]:
    """Keeps the graphs once they are compiled. A fault in that only costs the next start's time."""
    loading.enter(Phase.COMPILING, detail)
    with Workspace(cache.folder.parent) as workspace:
        workspace.adopt_forks()
        with _library_cache_in(folder := workspace.scratch / "cache"), _reporting(loading, folder):
            yield
        try:
            cache.store(model.save, workspace.drafts)
        except OSError as error:
            log.warning(
                "The compiled graphs are not kept (%s), so the next start compiles again. "
                "--cache-dir can move them.",
                error,
            )


@contextmanager
def _library_cache_in(folder: Path) -> Iterator[None]:
    """Its own is under /var/tmp, which may be read-only, and it remembers a failure for ever."""
    before = os.environ.get(LIBRARY_CACHE, "")
    os.environ[LIBRARY_CACHE] = before if before.startswith("s3://") else str(folder)
    try:
        yield
    finally:
        del os.environ[LIBRARY_CACHE]
        os.environ.update({LIBRARY_CACHE: before} if before else {})


@contextmanager
def _reporting(loading: Loading, folder: Path) -> Iterator[None]:
    """The library compiles in one silent call, so progress is read from its cache."""
    done = threading.Event()

    def report() -> None:
        count, reported_at = 0, time.monotonic()
        while not done.wait(POLL_S):
            if (found := len([*folder.glob("*/*/*.neff")])) > count:
                loading.enter(Phase.COMPILING, f"{(count := found)} graph(s) compiled")
            if time.monotonic() - reported_at > REPORT_EVERY_S:
                log.info("Still compiling, with %d graph(s) done", count)
                reported_at = time.monotonic()

    (thread := threading.Thread(target=report, name="compiling", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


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
