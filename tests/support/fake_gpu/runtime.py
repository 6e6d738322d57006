"""The calls of torch.cuda, torch.xpu and torch.distributed, and Triton's launches."""

import os
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch import distributed as dist
from torch._C import DisableTorchFunction

from tests.support.fake_gpu.graphs import Graph
from tests.support.fake_gpu.interpreter import mends
from tests.support.fake_gpu.tensors import (
    COARSE_SUM_FLAGS,
    TF32_FLAGS,
    GpuTensors,
    device_of,
    tensors_in,
)

VISIBILITY = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
COLLECTIVES = {"cuda": "nccl", "xpu": "xccl"}
BOTH = (
    "init device_count get_device_properties set_device get_arch_list empty_cache "
    "memory_reserved synchronize Event"
)
CUDA = "mem_get_info set_per_process_memory_fraction graph_pool_handle graph Stream"


class Runtime:
    Stream = object

    def __init__(self, machine, stack):
        self.machine = machine
        self.current = None
        self.capturing = None
        self.used_bytes = 0
        self.limit_bytes = machine.total_bytes - machine.taken_bytes
        self.num_replays = 0
        self.launches = []  # the names of the kernels
        self.compiled = set()  # the variants of them that Triton would have made
        self.reachable = []  # the addresses of the running kernel's tensors
        self.attention_plans = set()  # that cuDNN would have built, and kept
        self.workspaces = {}  # cuBLAS's, for each stream
        self.fatal_error = None
        self.has_reported_error = False
        self.waits = []  # of the host: for the whole "device", or for an "event"
        self.arriving = []  # copies to the host that it has not waited for, and their values
        self._stack = stack
        self._threads = set()
        self._groups = []

    def count_bytes(self, count):
        self.used_bytes += count

    def break_down(self, cause):
        """The host learns of it when it next waits for the GPU. From then on, every call fails."""
        self.fatal_error = self.fatal_error or f"CUDA error: {cause}\nCompile with DSA"

    def Event(self):
        before = []
        return SimpleNamespace(
            record=lambda: before.extend(self.arriving),
            synchronize=lambda: self.synchronize(before=before),
        )

    def synchronize(self, *, before=None):
        if self.capturing:
            raise RuntimeError("synchronize: operation not permitted when stream is capturing")
        self.waits.append("device" if before is None else "event")
        arrived = {id(each): each for each in (self.arriving if before is None else before)}
        self.arriving = [each for each in self.arriving if id(each) not in arrived]
        with DisableTorchFunction(), torch.inference_mode():
            for target, values in arrived.values():
                target.copy_(values)
        if self.fatal_error:
            self.has_reported_error = True
            raise torch.AcceleratorError(self.fatal_error)

    def init(self):
        if self.machine.fault == "driver":
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
        if not self.device_count():
            raise RuntimeError("No GPUs are available")

    def device_count(self):
        listed = os.environ.get(VISIBILITY[self.machine.kind])
        there = [str(index) for index in range(self.machine.count)]
        return len(there if listed is None else set(listed.split(",")) & set(there))

    def get_device_properties(self, device):
        assert device.index < self.device_count(), "invalid device ordinal"
        machine = self.machine
        own = {"major": machine.capability, "multi_processor_count": machine.processors}
        if machine.kind == "xpu":
            own = {"gpu_subslice_count": machine.processors}
        return SimpleNamespace(name=machine.name, total_memory=machine.total_bytes, **own)

    def set_device(self, device):
        if self.machine.fault == "architecture":
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with DSA")
        assert self.current in (None, device), "a rank has one GPU"
        self.current = device
        if (thread := threading.current_thread()) not in self._threads:
            self._threads.add(thread)
            if thread is threading.main_thread():
                self._stack.enter_context(GpuTensors(self))
            else:  # where it ends with the thread
                GpuTensors(self).__enter__()

    def get_arch_list(self):
        return ["sm_80", "sm_90"]

    def empty_cache(self):
        self.synchronize()

    def memory_reserved(self):
        return self.used_bytes

    def mem_get_info(self):
        total = self.machine.total_bytes
        return total - self.machine.taken_bytes - self.used_bytes, total

    def set_per_process_memory_fraction(self, fraction):
        assert isinstance(fraction, float)
        total = self.machine.total_bytes
        self.limit_bytes = min(total - self.machine.taken_bytes, total * fraction)

    def plan_attention(self, *shapes):
        if self.machine.capability in (9, 10) and torch.backends.cuda.cudnn_sdp_enabled():
            self.attention_plans.add(shapes)

    def graph_pool_handle(self):
        return []

    @contextmanager
    def graph(self, graph, pool, stream=None, capture_error_mode="global"):
        assert capture_error_mode != "global" or not self._groups, "NCCL's watchdog spoils it"
        self.synchronize()
        # The end of any graph frees its stream's workspace, though other graphs may still use it.
        graph.workspace = weakref.ref(self.workspaces.setdefault(stream, set()))
        weakref.finalize(graph, self.workspaces.pop, stream, None)
        pool.append(graph)
        graph.pool, self.capturing = pool, graph
        try:
            yield
        finally:
            self.capturing = None
        graph.spoil()  # a capture computes nothing

    def launch(self, run, kernel, *args, **options):
        tensors = tensors_in(args)
        assert all(map(device_of, tensors)), "pointer argument cannot be accessed (cpu tensor?)"
        assert all(each.is_contiguous() for each in tensors)
        dtypes = [each.dtype for each in tensors]
        assert self.machine.capability != 7 or torch.bfloat16 not in dtypes, "bf16 needs sm_80"
        first, *others = options["grid"]
        assert first < 2**31 and all(n < 2**16 for n in others), "invalid argument"  # noqa: PT018
        with DisableTorchFunction():
            aligned = [each.data_ptr() % 16 == 0 for each in tensors]
        variant = repr((kernel.fn.__name__, dtypes, aligned, options | {"grid": None}))
        assert not self.capturing or variant in self.compiled, "compiled during a capture"
        self.compiled.add(variant)

        def interpret(*args):
            self.launches.append(kernel.fn.__name__)
            self.reachable = [
                range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors_in(args)
            ]
            with np.errstate(all="ignore"):
                run(kernel, *args, **options)

        self._enqueue(interpret, *args)

    def is_backend_available(self, name):
        return name == COLLECTIVES[self.machine.kind] and self.machine.fault != "no collectives"

    def new_group(self, new_group, *, backend, timeout):
        assert self.is_backend_available(backend)
        self._groups.append(new_group(backend="gloo", timeout=timeout))
        return self._groups[-1]

    def collective(self, function, *args, group=None, **options):
        is_gpus = group in self._groups
        assert all(bool(device_of(each)) == is_gpus for each in tensors_in(args)), "wrong back end"
        assert is_gpus or not self.capturing
        if is_gpus and self.machine.fault == "shm":
            raise RuntimeError(
                "NCCL error\nLast error:\nError while creating shared memory segment."
            )
        if not (is_gpus and self.machine.fault == "lonely ranks"):
            self._enqueue(partial(function, group=group, **options), *args)

    def _enqueue(self, function, *args):
        if self.capturing:
            return self.capturing.record(function, args, {})
        with DisableTorchFunction():
            return function(*args)


@contextmanager
def plugged_in(machine):
    from triton.runtime import interpreter

    with ExitStack() as stack:
        runtime = Runtime(machine, stack)

        def replace(owner, name, value):
            assert hasattr(owner, name)
            stack.enter_context(patch.object(owner, name, value))

        replace(torch.version, machine.kind, "12.8")
        for name in BOTH.split() + CUDA.split() * (machine.kind == "cuda"):
            replace(getattr(torch, machine.kind), name, getattr(runtime, name))
        replace(torch.cuda, "CUDAGraph", type("CUDAGraph", (Graph,), {"runtime": runtime}))
        replace(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        replace(dist, "is_backend_available", runtime.is_backend_available)
        replace(dist, "new_group", partial(runtime.new_group, dist.new_group))
        for name in ("all_reduce", "gather", "all_to_all_single"):
            replace(dist, name, partial(runtime.collective, getattr(dist, name)))

        run = interpreter.InterpretedFunction.run
        replace(
            interpreter.InterpretedFunction, "run", lambda *a, **k: runtime.launch(run, *a, **k)
        )
        for mend in mends(runtime):
            replace(*mend)
        for flags in TF32_FLAGS.values():  # as in NVIDIA's own images
            stack.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
            flags.allow_tf32 = machine.kind == "cuda"
        for name in COARSE_SUM_FLAGS.values():  # and the rest as torch starts
            setattr(torch.backends.cuda.matmul, name, True)
        torch.backends.cuda.enable_cudnn_sdp(True)
        yield runtime
