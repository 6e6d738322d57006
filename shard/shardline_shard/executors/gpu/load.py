"""Put a rank's share of the model on its GPU, and compile all that its steps will need."""

import atexit
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.limits import Limits, blocks_for
from shardline_shard.base.phases import Phase
from shardline_shard.base.plan import Span
from shardline_shard.checkpoint.library import one_line
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.eager import DecoderExecutor
from shardline_shard.executors.gpu.memory import Memory, explaining_exhaustion
from shardline_shard.executors.memory import Needs, logit_rows
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.cpu.select import set_threads
from shardline_shard.ops.gpu.graphs import Graphs
from shardline_shard.ops.gpu.ops import GpuOps
from shardline_shard.ops.gpu.runtime import Gpu, open_gpu
from shardline_shard.ops.gpu.steps import Tables
from shardline_shard.ops.plain import PlainOps
from shardline_shard.sampling.sampler import Settings

if TYPE_CHECKING:
    from shardline_shard.ops.gpu.launches import Kernels

log = logging.getLogger(__name__)


def load(loading: Loading) -> Device:
    config, spec, group = loading.config, loading.spec, loading.group
    set_threads(config)
    gpu = open_gpu(config, group.share.rank)
    memory = Memory(gpu, config)
    memory.require(loading.checkpoint)
    ops = GpuOps(
        gpu.device,
        loading.reader.dtype,
        _find_kernels(config, gpu, loading.reader.dtype),
        quantise=config.int8,
        kv_dtype=loading.kv_dtype,
        has_plain_attention=not config.use_flash_attention,
    )
    with explaining_exhaustion(config):
        held = loading.hold(ops, [group.share])
        # Attention is plain too where Triton has turned out not to work.
        as_run = replace(
            config,
            use_flash_attention=not ops.has_plain_attention,
            disable_custom_kernels=not ops.kernels,
        )
        needs = Needs.of(spec, as_run, can := loading.capabilities, loading.checkpoint.dtype)
        plan = loading.plan_memory(can, memory.free_bytes(), needs)
        limits = plan.limits
        decoder = Decoder(
            spec, ops, held.weights, held.lora, group, limits.num_blocks + 1, limits.num_slots + 1
        )
        _warm_up(loading, gpu, ops, decoder, limits)

    [num_rows] = _of_first_rank(group, [logit_rows(as_run)])
    explaining = partial(explaining_exhaustion, config)
    executor = DecoderExecutor(decoder, held, loading.chooser, num_rows, explaining)
    sizes = ops.graphs.sizes if ops.graphs else []
    graphs = f", graphs for batches of {', '.join(map(str, sizes))}" * bool(sizes)
    return Device(
        f"{config.device} ({f'{config.num_ranks} x ' * (config.num_ranks > 1)}{gpu.name}, "
        f"{ops.name}{graphs})",
        executor,
        can,
        plan,
        executor.follow,
        held,
        partial(gpu.runtime.set_device, gpu.device),
    )


def _find_kernels(config: ShardConfig, gpu: Gpu, dtype: torch.dtype) -> "Kernels | None":
    """Triton may be there and still not work: it needs a C compiler, and a GPU that it knows."""
    if config.disable_custom_kernels:
        return None
    try:
        if "TRITON_CACHE_DIR" not in os.environ:
            os.environ["TRITON_CACHE_DIR"] = _triton_folder(config)
        from shardline_shard.ops.gpu.launches import Kernels

        kernels, ones = Kernels(dtype, gpu), torch.ones(16, 64)
        matrix = PlainOps(dtype, quantise=True, device=gpu.device).matrix([ones], (16, 64), None)
        got = kernels.linear(ones.to(gpu.device, dtype), matrix).mean().item()
        if not math.isclose(got, 64, rel_tol=0.01):
            raise ArithmeticError(f"a product that should give 64 gave {got:g}")
    except Exception as error:
        with _trying(gpu, "--disable-custom-kernels"):
            gpu.runtime.synchronize()  # if the kernel has spoilt the GPU, plain torch cannot run
        log.warning(
            "Running plain torch, which is slower: Triton is unusable (%s).", one_line(error)
        )
        return None
    return kernels


def _triton_folder(config: ShardConfig) -> str:
    """Triton cannot compile without a folder to write in."""
    with suppress(OSError, RuntimeError):  # the second if the user has no home
        folder = Path(config.cache_dir).expanduser() / "triton"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return str(folder)
    log.info("The compiled kernels are not kept: --cache-dir cannot be written.")
    temporary = tempfile.mkdtemp(prefix="shardline-triton-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return temporary


@torch.inference_mode()
def _warm_up(loading: Loading, gpu: Gpu, ops: GpuOps, decoder: Decoder, limits: Limits) -> None:
    """Every rank runs the same steps, with no word from rank 0."""
    sizes = _graph_sizes(loading, ops, limits)
    # Tokens of no request. Their state goes to a block and a slot that the engine does not know.
    tables, slots = [[limits.num_blocks]] * len(limits.windows), (limits.num_slots,) * 2
    pair, idle = (Span([0] * n, 0, tables, n, n, slots=slots, key=-1) for n in (2, 1))
    most = limits.max_batch_size + 1, blocks_for(limits.max_total_tokens, ops.block_size)
    num_rows, width = _of_first_rank(loading.group, [*most])
    ops.tables = Tables((len(tables), num_rows, width), gpu.device)
    with _trying(gpu, "--disable-custom-kernels"):
        loading.enter(Phase.COMPILING, "the GPU's kernels")
        for span in (pair, idle):
            logits = decoder.logits(decoder.forward([span], [0])[0])
        if ops.kernels:
            ops.kernels.compile_products()
        if ops.kernels and loading.group.share.rank == 0:
            loading.chooser.kernel = ops.kernels.choose
            for scores in (logits, logits.float()):
                ops.kernels.choose(logits, scores, None, ops.vector(torch.tensor([Settings()])))
    with _trying(gpu, "--cuda-graphs 0"):
        if sizes:
            ops.graphs = Graphs(sizes, idle)
        for number, size in enumerate(sizes, 1):
            loading.enter(Phase.COMPILING, f"CUDA graph {number} of {len(sizes)}")
            decoder.forward([idle] * size, range(size))


@contextmanager
def _trying(gpu: Gpu, way_out: str) -> Iterator[None]:
    try:
        yield
        gpu.runtime.synchronize()  # a GPU's fault shows only once the host waits for it
    except (Refusal, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.exception("The GPU failed")
        raise Refusal(
            f"The GPU failed on its first steps ({one_line(error)}). Try {way_out}."
        ) from None


def _graph_sizes(loading: Loading, ops: GpuOps, limits: Limits) -> list[int]:
    """Rank 0's, since all ranks must pad alike. Largest first, so the rest reuse its memory."""
    config, group = loading.config, loading.group
    sizes = sorted({min(size, limits.max_batch_size) for size in config.cuda_graphs if size})[::-1]
    obstacles = {
        "the device is not CUDA": config.device != "cuda",
        "plain attention has no fixed shapes": any(group.exchange(int(ops.has_plain_attention))),
    }
    if sizes and (why := next((why for why, holds in obstacles.items() if holds), None)):
        log.info("No CUDA graphs are captured: %s.", why)
        sizes = []
    return _of_first_rank(group, sizes)


def _of_first_rank(group: Group, numbers: list[int]) -> list[int]:
    count = group.exchange(len(numbers))[0]
    return [group.exchange(number)[0] for number in (numbers + [0] * count)[:count]]
