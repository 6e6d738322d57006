"""Decide which of a folder's files hold the weights. All others are left alone."""

import re
from fnmatch import filter as matching
from pathlib import PurePosixPath

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Stored
from shardline_shard.checkpoint.fields import convert
from shardline_shard.checkpoint.folder import Folder, user_path
from shardline_shard.checkpoint.headers import read_header
from shardline_shard.checkpoint.record import Record, blaming, some

FORMATS = (("model", "safetensors"), ("pytorch_model", "bin"))  # in order of preference
BIN = "pytorch_model.bin"
OVERRIDE_FLAG = "--weights-cache-override"

# What a folder may hold in place of a model, and what to do about it.
HINTS = {
    "*.gguf": "GGUF is not read: give the checkpoint that it was converted from",
    "consolidated*": "this is Meta's or Mistral's own layout: convert it to transformers' first",
    "*.distcp": "this is a distributed checkpoint: merge it with `accelerate merge-weights`",
    "global_step*": "this is a DeepSpeed checkpoint: merge it with its zero_to_fp32.py",
    "checkpoint-*": "give the folder of one checkpoint, such as {}",
    "snapshots": "this is a Hub cache: give the model's id, or a folder under snapshots/",
    "*.tar.gz": "unpack {} first",
    "*.incomplete": "a download was interrupted: run it again",
    "*.onnx": "ONNX is not read: give the checkpoint that it was exported from",
    "*.h5": "TensorFlow weights are not read: save the model from PyTorch",
    "*.msgpack": "Flax weights are not read: save the model from PyTorch",
}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def hint(folder: Folder, otherwise: str) -> str:
    """The remedy for a folder that lacks a model, as a sentence."""
    found = ((matching(folder.names, pattern), text) for pattern, text in HINTS.items())
    remedy = next((text.format(max(names)) for names, text in found if names), None)
    if remedy is None and (inner := sorted(folder.path.glob("*/config.json"))):
        remedy = f"did you mean {inner[0].parent}?"
    remedy = remedy or otherwise
    return remedy[0].upper() + remedy[1:] + ("" if remedy.endswith("?") else ".")


def has_weights(folder: Folder) -> bool:
    pattern = r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    return any(re.fullmatch(pattern, name) for name in folder.names)


def read_stored(folder: Folder, record: Record) -> dict[str, Stored]:
    """The headers of the model's tensors."""
    for stem, suffix in FORMATS:
        single, index = f"{stem}.{suffix}", f"{stem}.{suffix}.index.json"
        if index in folder.names:
            return _read_indexed(folder, index, single, record)
        if single in folder.names:
            return _read_files(folder, [single], record)
        if parts := _numbered_parts(folder, stem, suffix):
            record.note("repair", "there is no index, so all the numbered files are read", index)
            return _read_files(folder, parts, record)

    others = [
        n for n in matching(folder.names, "*.safetensors") if not re.match("adapter|consol", n)
    ]
    if len(others) == 1:  # a variant such as model.fp16.safetensors, or a quantiser's own name
        return _read_files(folder, others, record)
    remedy = f"keep one of {some(sorted(others))}" if others else "export or download it again"
    raise Refusal(f"{folder} has no model.safetensors or pytorch_model.bin. {hint(folder, remedy)}")


def read_overridden(model: Folder, override: str, record: Record) -> dict[str, Stored]:
    """As in TGI, the flag stands in for a download, and not for a local folder's own weights."""
    with blaming(OVERRIDE_FLAG):
        if not (path := user_path(override)).is_dir():
            what = "is a file" if path.exists() else "does not exist"
            raise Refusal(f"{path} {what}. Give the folder that holds the weights.")
        if model.sha or not has_weights(model):
            return read_stored(Folder(path), record)
    record.note("warning", f"{path} is not read, since {model} has its own weights", OVERRIDE_FLAG)
    return read_stored(model, record)


def _read_indexed(folder: Folder, index: str, single: str, record: Record) -> dict[str, Stored]:
    file_of = convert(folder.read_json(index), _Index, folder.path / index).weight_map
    files = sorted(set(file_of.values()))
    if outside := [n for n in files if n.startswith("/") or ".." in PurePosixPath(n).parts]:
        raise Refusal(f"{folder.path / index} names {outside[0]}, which is outside its folder.")
    absent = [n for n in files if n not in folder.names and not (folder.path / n).exists()]

    if single in folder.names and single not in files:
        # Saving over an earlier export leaves both. transformers reads the single file, but
        # sharded training also leaves one that has only scraps in it.
        folder.fetch([single])
        scraps = read_header(folder, single)
        is_whole = 2 * len(scraps) > len(file_of) and all(0 not in t.shape for t in scraps.values())
        if is_whole or absent == files:
            topic = "repair" if absent else "warning"
            record.note(topic, f"{single} is read, and not the files that the index names", index)
            return _read_files(folder, [single], record)
        record.note("repair", "it holds only scraps, so the indexed files are read", single)
    if absent == files and single != BIN and BIN in folder.names:
        record.note("repair", f"none of the files that it names is there, so {BIN} is read", index)
        return _read_files(folder, [BIN], record)
    if absent:
        raise Refusal(
            f"{index} names {some(absent)}, which {folder} lacks. Download or copy the model again."
        )
    return _read_files(folder, files, record, file_of)


def _numbered_parts(folder: Folder, stem: str, suffix: str) -> list[str]:
    matches = (re.fullmatch(rf"{stem}-\d+-of-(\d+)\.{suffix}", name) for name in folder.names)
    totals = {match[0]: int(match[1]) for match in matches if match}
    if totals and set(totals.values()) != {len(totals)}:
        raise Refusal(
            f"{folder} has no index, and {some(sorted(totals))} do not make one whole set. "
            "Download or copy the model again."
        )
    return sorted(totals)


def _read_files(
    folder: Folder, names: list[str], record: Record, file_of: dict[str, str] | None = None
) -> dict[str, Stored]:
    folder.fetch(names)
    record.note("weights", some(names), folder)
    stored: dict[str, Stored] = {}
    for name in names:
        for key, tensor in read_header(folder, name).items():
            if key not in stored or (file_of or {}).get(key) == name:  # the index settles a double
                stored[key] = tensor
    return stored
