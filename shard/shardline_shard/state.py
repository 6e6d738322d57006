"""What a shard can say about itself: its phase and, once it has one, its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from shardline_shard.engine.engine import Engine


class Phase(Enum):
    """Named as in shard.proto."""

    STARTING = auto()
    DOWNLOADING = auto()
    LOADING = auto()
    WARMING_UP = auto()
    READY = auto()
    DRAINING = auto()
    FAILED = auto()


@dataclass(frozen=True)
class LoadedModel:
    """shard.proto's `Model` explains the fields."""

    engine: Engine
    tokenizer_json: bytes
    id: str
    sha: str | None
    pipeline_tag: str | None
    fingerprint: str
    family: str
    dtype: str
    device: str
    vocab_size: int
    chat_template: str | None
    special_tokens: Mapping[str, str]
