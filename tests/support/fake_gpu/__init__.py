"""A strict stand-in for GPUs: torch.cuda, torch.xpu, CUDA graphs, NCCL and XCCL.

The CPU computes, and Triton's interpreter runs the kernels. Use `plugged_in(machine)` from
runtime.py in this process, and `variables(machine)` for a server and all that it starts.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "FAKE_GPU"


@dataclass(frozen=True)
class Machine:
    kind: str
    name: str
    total_bytes: int
    capability: int = 0  # major
    count: int = 1
    processors: int = 4  # far fewer than real, since the interpreter runs programs one by one
    taken_bytes: int = 0  # by other processes
    fault: str = ""  # "driver", "architecture", "no collectives", "shm" or "lonely ranks"


A100 = Machine("cuda", "NVIDIA A100-SXM4-40GB", 40 * 2**30, capability=8)
H100 = Machine("cuda", "NVIDIA H100 80GB HBM3", 80 * 2**30, capability=9)
V100 = Machine("cuda", "Tesla V100-SXM2-16GB", 16 * 2**30, capability=7)
XPU = Machine("xpu", "Intel(R) Data Center GPU Max 1100", 48 * 2**30)


def variables(machine):
    path = [Path(__file__).with_name("site"), Path(__file__).parents[3], *sys.path]
    return {
        VARIABLE: json.dumps(asdict(machine)),
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join(map(str, path)),
    }
