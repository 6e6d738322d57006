"""What the router knows about the model. All of it comes from a shard."""

from dataclasses import dataclass
from typing import Any

from shardline_router.prompt.encoder import Encoder
from shardline_router.prompt.template import ChatTemplate


@dataclass(frozen=True)
class ServedModel:
    id: str
    names: tuple[str, ...]  # on /v1, where the first is the usual one
    known_ids: set[str]  # of all its versions so far, which a request may go on giving
    sha: str | None
    pipeline_tag: str | None
    dtype: str
    device: str
    vocab_size: int
    max_input_tokens: int
    max_total_tokens: int
    self_check: str
    decisions: list[dict[str, str]]
    weights: str  # the id of their version, as are the next ones' values
    adapters: dict[str, str]  # by name
    shape: tuple[str, str]  # as in shard.proto, after the family
    max_loras: int
    max_lora_rank: int
    takes_updates: bool
    recency: tuple[int, int]  # the number of its catalog, and then the order in which it was met
    sampling_defaults: dict[str, Any]  # for OpenAI's and Anthropic's routes
    has_sampler_logprobs: bool  # on those routes, in place of the model's own
    takes_bans: bool  # as in shard.proto
    encoder: Encoder
    template: ChatTemplate

    def versions_for(self, adapter: str) -> tuple[str, ...]:
        """What a shard must hold, to run a request for this adapter or for none."""
        return (self.weights, self.adapters[adapter]) if adapter else (self.weights,)

    def is_version_of(self, model_id: str, shape: tuple[str, str]) -> bool:
        return self.id == model_id or (all(shape) and self.shape == shape)
