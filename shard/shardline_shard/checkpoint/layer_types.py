"""Each layer's type, and whether it has rope, in all the ways that config.json says so."""

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.model.config import CONV, FULL, LINEAR, SLIDING, Count
from shardline_shard.model.family import Family


class Pattern(msgspec.Struct):
    num_hidden_layers: Count | None = None
    layer_types: list[str] | None = None
    hybrid_override_pattern: str | None = None  # a letter for each
    full_attn_idxs: list[int] | None = None
    full_attention_interval: Count = 1
    max_window_layers: int = 0
    sliding_window_pattern: Count | None = None
    last_layer_is_full: bool = False
    counts_from_last_layer: bool = False
    position_embedding_type: str = "rope"
    # Despite its name, each of these two has 0 for a layer without rope.
    no_rope_layers: list[float] | None = None
    layer_rope_theta: list[float] | None = None
    no_rope_layer_interval: Count | None = None

    def types(self, family: Family, path: object) -> list[str]:
        listed = self.layer_types or self.hybrid_override_pattern or ""
        types = [family.synonyms.get(each, each) for each in listed]
        if others := sorted(set(types) - set(family.layer_types)):
            raise Refusal(
                f"{path}: layer_types has {others[0]!r}, but a {family.model_type} model has only "
                f"{' and '.join(family.layer_types)}. Use the config.json that was saved with it."
            )
        count = len(types) if family.one_block else self.num_hidden_layers
        if not count:
            raise Refusal(
                f"{path} has no `num_hidden_layers`, or no types for its layers. Mend it."
            )
        for name in ("layer_types", "no_rope_layers", "layer_rope_theta"):
            if len(getattr(self, name) or ()) not in (0, count):
                raise Refusal(
                    f"{path}: {name} does not have one entry for each layer. Use the config.json "
                    "that was saved with the model."
                )
        types = types or [
            self._implied(index, SLIDING in family.layer_types) for index in range(count)
        ]
        return [*types[:-1], FULL] if self.last_layer_is_full else types

    def has_rope(self, index: int) -> bool:
        if listed := self.no_rope_layers or self.layer_rope_theta:
            return bool(listed[index])
        return not self._is_every(self.no_rope_layer_interval, index)

    def _implied(self, index: int, may_slide: bool) -> str:
        if self.full_attn_idxs is not None and index not in self.full_attn_idxs:
            return CONV
        if not self._is_every(self.full_attention_interval, index):
            return LINEAR
        if self.no_rope_layer_interval and not self.sliding_window_pattern:  # SmolLM3
            return FULL if self.has_rope(index) else SLIDING
        is_full = self._is_every(self.sliding_window_pattern, index)
        return FULL if is_full or index < self.max_window_layers or not may_slide else SLIDING

    def _is_every(self, interval: int | None, index: int) -> bool:
        """Whether the layer is the last of each run of so many."""
        last = (self.num_hidden_layers or 0) if self.counts_from_last_layer else 0
        return interval is not None and (index + 1 - last) % interval == 0
