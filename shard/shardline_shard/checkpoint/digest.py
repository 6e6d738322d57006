"""Hash every value of a checkpoint, whichever files hold it and whatever they call it.

A file's hashes are kept for as long as the file system says that it has not changed, so a warm
start reads nothing. Stored values are hashed, and not what is computed from them, since a merge
is rounded differently on another CPU.
"""

import hashlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from pathlib import Path

import torch

from shardline_shard.base.errors import Refusal
from shardline_shard.base.store import Store
from shardline_shard.checkpoint.entries import Entry, Stored
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.unmapped import MAY_MAP

MAX_THREADS = 16  # each hashes one file, at over 1 GB/s
MIN_KEPT_BYTES = 2**22  # a smaller file is hashed in a few milliseconds
# A write within one tick of the last would leave a file's times as they were.
FINE_TICK_S, COARSE_TICK_S = 0.02, 2


class WeightFiles:
    """The files behind some sets of tensors, as they were when this was made."""

    def __init__(self, *sets: Mapping[str, Entry]) -> None:
        self._sets = sets
        self._stored: dict[Path, dict[str, Stored]] = defaultdict(dict)
        self._describe(lambda tensor: self._stored[tensor.path].setdefault(tensor.name, tensor))
        self._statuses = {path: _status(path) for path in self._stored}

    def digest(self, cache_dir: str) -> bytes:
        # An old pickle cannot be mapped, so each thread would hold one whole.
        most = MAX_THREADS if all(path.suffix == ".safetensors" for path in self._stored) else 1
        count, may_map = min(most, len(os.sched_getaffinity(0))), MAY_MAP.get()
        with ThreadPoolExecutor(count, initializer=MAY_MAP.set, initargs=(may_map,)) as threads:
            hashing = {path: threads.submit(self._hashes, path, cache_dir) for path in self._stored}
        text = repr(self._describe(lambda tensor: hashing[tensor.path].result()[tensor.name]))
        return hashlib.sha256(text.encode()).digest()

    def require_unchanged(
        self,
        cause: str = "changed while it was being loaded. Start again once it has been written, or "
        "serve a copy.",
    ) -> None:
        """Or the model that was loaded is not the one that was hashed, and may be part of each."""
        for path, then in self._statuses.items():
            if (now := _status(path)).st_size != then.st_size or now.st_mtime != then.st_mtime:
                raise Refusal(f"{path} {cause}")

    def _describe(self, name_of: Callable[[Stored], object]) -> list[object]:
        def describe(part: object) -> object:
            if isinstance(part, Stored):
                return name_of(part)
            if is_dataclass(part):
                return type(part).__name__, [describe(getattr(part, f.name)) for f in fields(part)]
            return part

        return [[(name, describe(own[name])) for name in sorted(own)] for own in self._sets]

    def _hashes(self, path: Path, cache_dir: str) -> dict[str, bytes]:
        tensors, status = self._stored[path], self._statuses[path]
        # Tools that copy a file can keep its size and mtime, but nothing can set its ctime.
        identity = path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        store = Store(cache_dir, dict[str, bytes], (identity, status.st_ino, sorted(tensors)))
        if (hashes := store.read()) is None:
            tick_s = FINE_TICK_S if status.st_ctime_ns % 10**9 else COARSE_TICK_S
            is_settled = abs(time.time() - status.st_ctime) > tick_s
            reader = Reader(tensors, torch.float32)
            hashes = {name: _hash(own, reader.raw(name)) for name, own in tensors.items()}
            if is_settled and status.st_size >= MIN_KEPT_BYTES:
                store.write(hashes)
        return hashes


def _hash(tensor: Stored, stretches: Iterable[torch.Tensor]) -> bytes:
    is_wide = tensor.dtype == "float64"  # nothing is computed in it
    digest = hashlib.sha256(repr((tensor.shape, "float32" if is_wide else tensor.dtype)).encode())
    for values in stretches if math.prod(tensor.shape) else ():
        flat = (values.float() if is_wide else values).contiguous().view(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.digest()


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise Refusal(f"{path} cannot be read ({error.strerror}). Was it moved?") from None
