"""List the tensors in a weights file, without reading their values."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Stored
from shardline_shard.checkpoint.folder import Folder

MAX_HEADER_BYTES = 10**8  # the format's own limit
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "BOOL": "bool",
    "I8": "int8",
    "U8": "uint8",
}


class _Header(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(folder: Folder, name: str) -> dict[str, Stored]:
    path = folder.path / name
    with folder.open(name) as file:
        if name.endswith(".safetensors"):
            return {
                key: Stored(path, key, each.shape, DTYPES.get(each.dtype, each.dtype))
                for key, each in read_layout(file, path)[1].items()
            }
        return {
            key: Stored(path, key, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for key, tensor in unpickle(file, path, map_location="meta").items()
        }


def read_layout(file: IO[bytes], path: Path) -> tuple[int, dict[str, _Header]]:
    """Of a safetensors file: where its values begin, and what they are."""
    # Read here, because the library needs the whole file and `check` may have only its start.
    length = int.from_bytes(file.read(8), "little")
    try:
        text = file.read(length) if length <= MAX_HEADER_BYTES else b""
        raw = msgspec.json.decode(text, type=dict[str, object])
        raw.pop("__metadata__", None)
        headers = msgspec.convert(raw, dict[str, _Header])
    except msgspec.DecodeError:
        raise Refusal(
            f"{path} is not a whole safetensors file. Download or copy it again."
        ) from None
    expected = 8 + length + max((each.data_offsets[1] for each in headers.values()), default=0)
    if (size := file.seek(0, 2)) != expected:
        raise Refusal(
            f"{path} has {size} bytes, but should have {expected}. Download or copy it again."
        )
    return 8 + length, headers


def unpickle(file: IO[bytes] | Path, path: Path, *, map_location: str) -> dict[str, Any]:
    """The tensors of a PyTorch file, by name. Nothing else is built, and no code in it runs."""
    import torch  # here, so that checking safetensors need not wait for it

    can_map = isinstance(file, Path) and zipfile.is_zipfile(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(file, map_location=map_location, weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        raise Refusal(
            f"{path} is damaged, or holds more than tensors, and loading that could run code. "
            "Save the model again with save_pretrained."
        ) from None
    except Exception:  # a damaged file fails in many ways
        raise Refusal(f"{path} is not a whole PyTorch file. Download or copy it again.") from None
    if not isinstance(content, Mapping):
        raise Refusal(f"{path} is not a dictionary of tensors. Save it with save_pretrained.")
    for wrapper in ("state_dict", "model_state_dict", "model", "module"):  # as trainers nest it
        if isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    return {key: value for key, value in content.items() if isinstance(value, torch.Tensor)}
