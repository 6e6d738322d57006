"""Read the sampling that a checkpoint's makers recommend."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.record import Record

FILE = "generation_config.json"
_Share = Annotated[float, Meta(ge=0, le=1)]
FIELDS = {
    "temperature": Annotated[float, Meta(ge=0, le=1e6)],
    "top_k": Annotated[int, Meta(ge=-1, lt=2**32)],
    "top_p": _Share,
    "min_p": _Share,
    "repetition_penalty": Annotated[float, Meta(gt=0, le=1e6)],
}


def read_defaults(folders: Sequence[Folder], record: Record) -> dict[str, float]:
    """From the first folder that has the file. A bad value in it stops no model from starting."""
    raw, found = next((f.read_json(FILE) for f in folders if FILE in f.names), {}), {}
    for name in (name for name in FIELDS if raw.get(name) is not None):
        try:
            found[name] = msgspec.convert(raw[name], FIELDS[name])
        except msgspec.ValidationError as error:
            record.note("warning", f"{name} is no default for sampling: {error}", FILE)
    if found.get("top_k", 1) < 1:  # which means no limit
        del found["top_k"]
    if found:
        record.note("sampling", ", ".join(f"{name} {each:g}" for name, each in found.items()), FILE)
    return found
