"""Claim this rank's GPU, or say why it cannot be used."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal


@dataclass(frozen=True)
class Vendor:
    library: str
    collectives: str  # a back end of torch.distributed
    visibility: str  # the variable that lists the devices
    exposing: str  # how a container gets them


VENDORS = {
    "cuda": Vendor("CUDA", "nccl", "CUDA_VISIBLE_DEVICES", "--gpus all"),
    "xpu": Vendor("XPU", "xccl", "ZE_AFFINITY_MASK", "--device /dev/dri"),
}


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    processors: int  # how many of a kernel's programs it takes to occupy it
    has_bfloat16: bool
    has_tensor_cores: bool  # that Triton uses
    has_flash_attention: bool = False  # this and the next are torch's own kernels
    has_grouped_products: bool = False

    @property
    def runtime(self) -> Any:
        """torch.cuda or torch.xpu"""
        return getattr(torch, self.device.type)

    def free_and_total_bytes(self) -> tuple[int, int]:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info()
        # torch.xpu.mem_get_info raises on some of Intel's GPUs, and never changes on others.
        total = torch.xpu.get_device_properties(self.device).total_memory
        return total - torch.xpu.memory_reserved(), total


def open_gpu(config: ShardConfig, rank: int) -> Gpu:
    """Makes it the current device, which torch keeps for each thread. It may be called again."""
    kind, own_ranks = config.device, config.ranks_of(config.node_rank)
    vendor, runtime = VENDORS[kind], getattr(torch, kind)
    if not getattr(torch.version, kind, None):
        raise Refusal(
            f"--device {kind} needs a build of torch for {vendor.library}, and torch "
            f"{torch.__version__} is not one. Install one, or pass --device cpu."
        )
    listed = os.environ.get(vendor.visibility)
    visible = "" if listed is None else f" {vendor.visibility} is {listed!r}."
    try:
        runtime.init()
    except RuntimeError as error:
        raise Refusal(
            f"--device {kind} finds no usable GPU ({first_line(error)}).{visible} Check the "
            f"driver, start a container with {vendor.exposing}, or pass --device cpu."
        ) from None
    if (count := runtime.device_count()) < len(own_ranks):
        raise Refusal(
            f"Each rank needs a GPU of its own, and this host has {len(own_ranks)} ranks for "
            f"{count}.{visible} Lower --num-shard, or make more GPUs visible."
        )

    device = torch.device(kind, own_ranks.index(rank))
    facts = runtime.get_device_properties(device)
    try:
        runtime.set_device(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise Refusal(
            f"torch {torch.__version__} cannot compute on GPU {device.index}, {facts.name} "
            f"({first_line(error)}). Another process may hold it. If not, install a build of torch "
            f"that supports it: this one is for {', '.join(runtime.get_arch_list())}."
        ) from None
    if kind == "xpu":
        return Gpu(device, facts.name, facts.gpu_subslice_count, True, True)
    _configure_cuda_libraries()
    # Before Ampere, torch.cuda.is_bf16_supported() says yes and means a slow emulation.
    is_recent = facts.major >= 8
    has_flash = is_recent and torch.backends.cuda.is_flash_attention_available()
    # Elsewhere torch loops over the matrices on the host.
    has_grouped = facts.major in (9, 10) and hasattr(torch.nn.functional, "grouped_mm")
    count = facts.multi_processor_count
    return Gpu(device, facts.name, count, is_recent, is_recent, has_flash, has_grouped)


def _configure_cuda_libraries() -> None:
    products = torch.backends.cuda.matmul
    # TF32 rounds float32 to 11 bits. cuDNN uses it by default, and in NVIDIA's images cuBLAS too.
    products.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # cuBLAS splits a product of few rows along its inputs, and would add the parts in 16 bits.
    products.allow_fp16_reduced_precision_reduction = False
    products.allow_bf16_reduced_precision_reduction = False
    # From the H100 on, transformers' models would get cuDNN's attention. That builds and keeps a
    # plan for each length, so for each token, and has given wrong text on the B200.
    torch.backends.cuda.enable_cudnn_sdp(False)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
