"""Show transformers-neuronx a checkpoint as our loader has repaired it, in a folder of our own.

A tensor that the library can read where it lies is linked. Only the others are written out.
"""

import json
import math
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Entry, Stored
from shardline_shard.checkpoint.legacy_support import llama_layer
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import size_text
from shardline_shard.model.spec import ModelSpec

STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def llama_fields(spec: ModelSpec) -> dict[str, Any]:
    """The part of config.json that decides the graphs, in the spelling that the library reads."""
    (attention, mlp), (rope,) = llama_layer(spec), spec.ropes
    fields: dict[str, Any] = {
        "model_type": "llama",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": mlp.size,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": rope.theta,
    }
    if rope.kind == "linear":
        fields["position_interpolation_factor"] = rope.factor
    if rope.kind == "llama3":
        fields["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": rope.factor,
            "low_freq_factor": rope.slow_turns,
            "high_freq_factor": rope.fast_turns,
            "original_max_position_embeddings": rope.trained_length,
        }
    return fields


@contextmanager
def exported(spec: ModelSpec, reader: Reader) -> Iterator[Path]:
    """The library reads the weights late, so keep this open until they are on the device."""
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardline-")))
            # It has no name, so a shard that is killed leaves no copy of the model behind.
            _fill(folder, stack.enter_context(tempfile.TemporaryFile(buffering=0)), spec, reader)
        except OSError as error:
            raise Refusal(
                f"The checkpoint cannot be written out for transformers-neuronx: {error}. Set "
                "TMPDIR to a writable folder with more room."
            ) from None
        reader.close()
        yield folder


def _fill(folder: Path, spare: IO[bytes], spec: ModelSpec, reader: Reader) -> None:
    tensors, (embedding, head) = dict(reader.tensors), end_names(spec)
    if tensors[head] == tensors[embedding]:
        del tensors[head]  # the library ties a head that is missing

    sources = {
        name: entry.origin.path.absolute()
        for name, entry in tensors.items()
        if _is_readable(name, entry)
    }
    if rewritten := [name for name in tensors if name not in sources]:
        _write(spare, rewritten, reader)
    for name in sources:
        deque(reader.stretches(name), maxlen=0)  # the library would take NaN without a word
    sources |= dict.fromkeys(rewritten, Path(f"/proc/{os.getpid()}/fd/{spare.fileno()}"))

    links = {path: f"{index}.safetensors" for index, path in enumerate(set(sources.values()))}
    for path, link in links.items():
        (folder / link).symlink_to(path)
    index = {"weight_map": {name: links[path] for name, path in sources.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = llama_fields(spec) | {"max_position_embeddings": spec.context_length}
    (folder / "config.json").write_text(json.dumps(config))


def _is_readable(name: str, entry: Entry) -> bool:
    """The library would read a .bin file too, but all at once, and perhaps by running its code."""
    return isinstance(entry, Stored) and entry.path.suffix == ".safetensors" and entry.name == name


def _write(file: IO[bytes], names: Sequence[str], reader: Reader) -> None:
    """As safetensors, whose own writer needs every tensor in memory."""
    header, end = {}, 0
    for name in names:
        shape = reader.tensors[name].shape
        span = end, (end := end + math.prod(shape) * reader.dtype.itemsize)
        header[name] = {"dtype": STORED_AS[reader.dtype], "shape": shape, "data_offsets": span}
    where = tempfile.gettempdir()
    if end > (free := shutil.disk_usage(where).free):
        raise OSError(f"it needs {size_text(end)}, and {where} has {size_text(free)} free")
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(file.fileno(), "wb", closefd=False) as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for rows in reader.stretches(name):
                out.write(rows.to(reader.dtype).contiguous().view(torch.uint8).numpy().data)
