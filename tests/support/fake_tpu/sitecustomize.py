"""A stand-in for libtpu: real torch-xla, on one CPU device for each chip that the process is given.

It refuses what would hang a TPU host: a chip or a port that another process has, bounds that do
not match the chips, a wait for other hosts, or a question for the metadata server.
"""

import fcntl
import math
import os
import socket
import sys
from importlib.machinery import PathFinder
from pathlib import Path

held = []  # until the process ends


def claim_chips(variables):
    """Returns how many."""
    assert variables["PJRT_DEVICE"] == "TPU"
    assert variables["TPU_SKIP_MDS_QUERY"] == "1", "libtpu would ask the metadata server"
    assert variables["TPU_PROCESS_BOUNDS"] == "1,1,1", "libtpu would wait for other processes"
    chips = variables["TPU_VISIBLE_CHIPS"].split(",")
    bounds = variables["TPU_CHIPS_PER_PROCESS_BOUNDS"].split(",")
    assert math.prod(map(int, bounds)) == len(chips), "the bounds do not match the chips"
    for chip in chips:
        held.append(Path(variables["SHARDLINE_HOST_ROOT"], "dev/vfio", chip).open())  # noqa: SIM115
        fcntl.flock(held[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
    held.append(socket.create_server(("127.0.0.1", int(variables["TPU_PROCESS_PORT"]))))
    return len(chips)


class BeforeTorchXla:
    def find_spec(self, name, path=None, target=None):
        if name != "torch_xla":
            return None
        spec = PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_on_the_cpu(module):
            os.environ.update(CPU_NUM_DEVICES=str(claim_chips(os.environ)), PJRT_DEVICE="CPU")
            execute(module)

        spec.loader.exec_module = execute_on_the_cpu
        return spec


sys.meta_path.insert(0, BeforeTorchXla())
