"""The machines that `shardline check --instance` knows by name."""

import re
from dataclasses import dataclass

from shardline.arguments import UsageError
from shardline.hardware.discovery import Hardware

GIB, GB = 2**30, 10**9
BEFORE_AMPERE = r"([KMPTV]\d+|GTX\d+|RTX20[678]0)[A-Z]*"  # compute capability under 8.0


@dataclass(frozen=True)
class Instance:
    name: str
    hardware: Hardware
    device_bytes: int  # that a program can use, on each
    host_bytes: int | None = None

    @property
    def has_bfloat16(self) -> bool:
        return self.hardware.kind != "cuda" or not re.fullmatch(BEFORE_AMPERE, self.hardware.model)


# A GPU's nominal size in decimal GB is close to, or under, what its driver leaves to programs.
GPU_GB = {"t4": 16, "v100": 16, "a10": 24, "a10g": 24, "l4": 24, "a100": 40, "l40s": 48}
GPU_GB |= {"h100": 80, "h200": 141, "b200": 180}


def _neuron(name: str, cores: int, host_gib: int) -> Instance:
    return Instance(name, Hardware("neuron", cores, name[:4]), 16 * GIB, host_gib * GIB)


def _tpu(model: str, chips: int, device_gib: float, host_gb: int) -> Instance:
    hardware = Hardware("tpu", chips, model)
    return Instance(f"{model}-{chips}", hardware, int(device_gib * GIB), host_gb * GB)


def _gpus(name: str, count: int, model: str, host_gib: int) -> Instance:
    return Instance(
        name, Hardware("cuda", count, model.upper()), GPU_GB[model] * GB, host_gib * GIB
    )


# Each kind from small to large.
INSTANCES = (
    _neuron("inf2.xlarge", 2, 16),
    _neuron("inf2.8xlarge", 2, 128),
    _neuron("trn1.2xlarge", 2, 32),
    _neuron("inf2.24xlarge", 12, 384),
    _neuron("inf2.48xlarge", 24, 768),
    _neuron("trn1.32xlarge", 32, 512),
    _neuron("trn1n.32xlarge", 32, 512),
    _tpu("v5e", 1, 15.75, 48),
    _tpu("v6e", 1, 31.25, 176),
    _tpu("v5e", 4, 15.75, 192),
    _tpu("v5e", 8, 15.75, 384),
    _tpu("v6e", 4, 31.25, 720),
    _tpu("v6e", 8, 31.25, 1440),
    _gpus("g5.xlarge", 1, "a10g", 16),
    _gpus("g5.2xlarge", 1, "a10g", 32),
    _gpus("g5.12xlarge", 4, "a10g", 192),
    _gpus("g5.48xlarge", 8, "a10g", 768),
    _gpus("p4d.24xlarge", 8, "a100", 1152),
    _gpus("p5.48xlarge", 8, "h100", 2048),
)


def find_instance(text: str) -> Instance:
    name = "".join(text.lower().split()).removeprefix("ml.").replace("v5litepod", "v5e")
    if known := next((each for each in INSTANCES if each.name == name), None):
        return known
    if re.fullmatch(r"v(5e|6e)-(16|32|64|128|256)", name):
        raise UsageError(
            f"{name} spans hosts, and a TPU shard cannot. Give one host's part of it, such as "
            f"{name[:3]}-4."
        )
    gpus = re.fullmatch(r"(?:([1-9]\d?)x)?([a-z]+\d+[a-z]*)(?:-([1-9]\d*)gi?b?)?", name)
    if gpus and (size := int(gpus[3] or GPU_GB.get(gpus[2], 0))):
        count, model = int(gpus[1] or 1), gpus[2].upper()
        return Instance(f"{count}x{model}-{size}GB", Hardware("cuda", count, model), size * GB)
    raise UsageError(
        f"--instance is {text!r}, but must be NVIDIA GPUs with their memory, such as 4xA100-40GB, "
        f"or one of {', '.join(each.name for each in INSTANCES)}."
    )
