"""What the router knows about the model. All of it comes from a shard."""

from dataclasses import dataclass
from typing import Any

from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.template import ChatTemplate


@dataclass(frozen=True)
class ServedModel:
    id: str
    names: tuple[str, ...]  # on /v1, where the first is the usual one
    sha: str | None
    pipeline_tag: str | None
    fingerprint: str
    dtype: str
    device: str
    vocab_size: int
    max_input_tokens: int
    max_total_tokens: int
    self_check: str
    decisions: list[dict[str, str]]
    adapters: list[str]
    sampling_defaults: dict[str, Any]  # for OpenAI's and Anthropic's routes
    takes_bans: bool  # as in shard.proto
    encoder: Encoder
    template: ChatTemplate
