"""A part that fails in every way, for test_trial.py."""

import os
import signal
import time

import torch


def checks(gpu, is_small):
    def compute(folder):
        assert torch.ones(2, device=gpu.device).sum().item() == 2

    def stray(folder):
        from shardline_shard.ops.gpu import kernels

        x = torch.ones(16, device=gpu.device)
        sizes = {"WIDTH": 16, "EPS": 0, "CENTRED": False, "UPDATE_SCALE": 1, "COLUMNS": 16}
        kernels.add_norm[(1,)](x, None, x, None, x, 2, ROWS=2, **sizes)

    def hang(folder):
        print("So far, so good.", end="")
        time.sleep(10**4)

    yield "a fault that nobody waits for", stray
    yield "after the fault", compute
    yield "a crash", lambda _: os.kill(os.getpid(), signal.SIGKILL)
    yield "a hang", hang
    yield "after the hang", compute
