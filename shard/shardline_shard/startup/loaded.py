"""A model that is ready to serve. This imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardline_shard.base.phases import SelfCheck
from shardline_shard.checkpoint.record import Decision
from shardline_shard.engine.engine import Engine
from shardline_shard.startup.versions import Versions

if TYPE_CHECKING:
    from shardline_shard.sampling.grammar import Grammars
    from shardline_shard.startup.updating import Updater


@dataclass(frozen=True)
class LoadedModel:
    """shard.proto's `Model` explains the fields."""

    engine: Engine
    tokenizer_json: bytes
    id: str
    sha: str | None
    pipeline_tag: str | None
    shape: str
    family: str
    dtype: str
    device: str
    vocab_size: int
    chat_template: str | None
    special_tokens: Mapping[str, str]
    decisions: Sequence[Decision]
    self_check: SelfCheck
    grammars: "Grammars"
    sampling_defaults: Mapping[str, float]
    versions: Versions
    updater: "Updater | None"

    @property
    def fingerprint(self) -> str:
        return self.versions.served.fingerprint

    @property
    def adapters(self) -> list[str]:
        return [*self.versions.served.adapters]
