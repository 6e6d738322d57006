"""Memory for weights and KV, in huge pages where the system grants them.

Decoding reads every weight once for each token, so small pages keep it waiting on the TLB.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

SLAB_BYTES = 64 * 2**20
CACHE_LINE_BYTES = 64


def zeroed_pages(num_bytes: int, *, huge: bool) -> Tensor:
    """Bytes that take no real memory until they are written."""
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # only some kernels have them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Arena:
    """Hands out zeroed tensors from large slabs, as many weights are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = zeroed_pages(max(size, SLAB_BYTES), huge=True)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE_BYTES :]
        return taken.view(dtype).view(shape)
