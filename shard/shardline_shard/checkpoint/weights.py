"""Find a checkpoint's tensors, check them against the model, and read them one at a time."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_shard.checkpoint.files import read_json
from shardline_shard.errors import Refusal
from shardline_shard.model.layout import weight_table
from shardline_shard.model.spec import ModelSpec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def weight_files(folder: Path) -> list[str]:
    """The files that hold the weights. Any others in the folder are left alone."""
    return sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values())) or [
        SINGLE_FILE
    ]


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """The tensors that a model needs, each known to be present and of the right shape."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        stored = _read_headers(folder)
        self._tensors = {
            name: _find(stored, name, shape, spec, folder)
            for weight in weight_table(spec).values()
            for name, shape in weight.stored_shapes()
        }

    @property
    def num_values(self) -> int:
        return sum(torch.Size(tensor.shape).numel() for tensor in self._tensors.values())

    @property
    def stored_dtype(self) -> str:
        largest = max(self._tensors.values(), key=lambda tensor: torch.Size(tensor.shape).numel())
        return FLOAT_TYPES[largest.dtype]

    def read(self, name: str) -> Tensor:
        # Opened for each tensor, so that the file's pages leave our memory when the tensor does.
        with _opened(self._tensors[name].path) as file:
            tensor: Tensor = file.get_tensor(self._tensors[name].name)
        return tensor

    def digest(self) -> bytes:
        """Tells fine-tunes apart by three rows of every tensor, without reading the rest."""
        digest = hashlib.sha256()
        for name in self._tensors:
            tensor = self.read(name)
            rows = tensor if tensor.ndim == 1 else tensor[[0, len(tensor) // 2, -1]]
            digest.update(rows.float().numpy().tobytes())
        return digest.digest()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Refusal(
            f"{path} is not a whole safetensors file ({error}). Download or copy it again."
        ) from None


def _read_headers(folder: Path) -> dict[str, Stored]:
    stored = {}
    for path in (folder / name for name in weight_files(folder)):
        if not path.exists():
            raise Refusal(f"{path} is missing. The weights must be in safetensors files.")
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                stored[name] = Stored(path, name, tuple(header.get_shape()), header.get_dtype())
    return stored


def _find(
    stored: Mapping[str, Stored], name: str, shape: tuple[int, ...], spec: ModelSpec, folder: Path
) -> Stored:
    tensor = stored.get(name) or stored.get(name.removeprefix(spec.family.names.body))
    if tensor is None:
        raise Refusal(f"The weights in {folder} lack the tensor {name}. Export the model again.")
    if tensor.shape != shape:
        raise Refusal(
            f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, but config.json implies "
            f"{list(shape)}. Use the config.json that was saved with these weights."
        )
    if tensor.dtype not in FLOAT_TYPES:
        raise Refusal(
            f"{tensor.path}: {tensor.name} is stored as {tensor.dtype}. "
            "Give an unquantised checkpoint."
        )
    return tensor
