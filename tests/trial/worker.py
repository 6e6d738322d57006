"""Run one part's checks until one fails: python -m tests.trial.worker MODULE FIRST

The module's `checks(gpu, is_small)` yields each check's name, and a function of an empty folder.
"""

import faulthandler
import gc
import json
import os
import platform
import signal
import sys
import tempfile
import traceback
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from tests.trial import MARK, ROOT, missing

NO_GPU = (
    "NO GPU: this is a small run on a stand-in, in Triton's interpreter. It shows that the trial "
    "works, and its times mean nothing."
)


def tell(**event):
    print(MARK + json.dumps(event))


def find_gpu(stack):
    """The GPU, and whether it is the stand-in."""
    import torch

    from shardline_shard.base.config import ShardConfig
    from shardline_shard.ops.gpu.runtime import VENDORS, open_gpu

    kind = next((kind for kind in VENDORS if getattr(torch, kind).is_available()), None)
    if is_small := kind is None or os.environ.get("TRITON_INTERPRET") == "1":
        from tests.support.fake_gpu import A100
        from tests.support.fake_gpu.runtime import plugged_in

        os.environ["TRITON_INTERPRET"] = "1"
        kind = stack.enter_context(plugged_in(A100)).machine.kind
    return open_gpu(ShardConfig("", device=kind), 0), is_small


def describe(gpu, is_small):
    import torch
    import triton

    free, total = gpu.free_and_total_bytes()
    card = f"{gpu.name}, {gpu.processors} processors, {free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    yield NO_GPU if is_small else card
    yield (
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, transformers {version('transformers')}"
    )
    yield from missing.describe()


def main(module, first):
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    sys.path[:0] = [str(ROOT / "shard"), str(ROOT / "proto")]
    missing.make_up_for_them()
    with ExitStack() as stack:
        gpu, is_small = find_gpu(stack)
        checks = [*import_module(module).checks(gpu, is_small)]
        tell(checks=[name for name, _ in checks], about=[*describe(gpu, is_small)])
        gc.freeze()
        for _, check in checks[int(first) :]:
            try:
                check(Path(tempfile.mkdtemp()))
                gc.collect()  # or its graphs might be destroyed in the middle of another's capture
                gpu.runtime.synchronize()  # so that no fault is blamed on the next
            except Exception:
                traceback.print_exc()
                return tell(outcome="FAILED")
            tell(outcome="ok")
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
