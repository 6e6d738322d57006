"""Read tensors with no mapping, for a shard that is serving.

A process that touches a mapped file which has been cut short is killed, and `cp` and `torch.save`
begin by cutting it to nothing. Mapping is quicker, since a rank reads only its share, so a start
still does that.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.checkpoint.headers import DTYPES, read_layout, unpickle

MAY_MAP = ContextVar("may_map", default=True)
MOST_KEPT = 6  # tensors. One matrix can have so many: codes, scales, zeros, groups and two factors


def open_unmapped(path: Path) -> Callable[[str], Tensor]:
    """Raises OSError or Refusal, as does the result."""
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return unpickle(file, path, map_location="cpu").__getitem__
        start, headers = read_layout(file, path)

    @lru_cache(MOST_KEPT)
    def read(name: str) -> Tensor:
        if not (header := headers.get(name)):
            raise OSError(f"it no longer has {name}")
        first, end = header.data_offsets
        data = torch.empty(end - first, dtype=torch.uint8)
        with path.open("rb") as file:
            file.seek(start + first)
            if file.readinto(data.numpy().data) < len(data):
                raise OSError("it was cut short while it was being read")
        return data.view(getattr(torch, DTYPES[header.dtype])).view(header.shape)

    return read
