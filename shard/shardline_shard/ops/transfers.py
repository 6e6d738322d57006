"""Move a step's few numbers to and from a GPU, without waiting for what it has yet to run."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

GPUS = ("cuda", "xpu")


def send(values: NDArray[Any] | Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """A copy from pageable memory may wait, so it goes through torch's pool of pinned memory."""
    own = torch.as_tensor(values)
    if device.type in GPUS and own.device.type == "cpu":
        own = own.pin_memory()
    return own.to(device, non_blocking=True) if into is None else into.copy_(own, True)


def fetch(values: Tensor) -> Callable[[], NDArray[Any]]:
    """The result waits for these values, and not for any work that is launched after this call."""
    if not isinstance(values, Tensor) or values.device.type not in GPUS:
        return lambda: values.cpu().numpy()
    arriving = values.to("cpu", non_blocking=True)
    arrived = getattr(torch, values.device.type).Event()
    arrived.record()

    def wait() -> NDArray[Any]:
        arrived.synchronize()
        return arriving.numpy()

    return wait
