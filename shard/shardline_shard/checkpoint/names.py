"""Give a checkpoint's tensors the names that transformers would, whatever tool saved them."""

import re
from collections.abc import Mapping

from shardline_shard.checkpoint.entries import Stored
from shardline_shard.checkpoint.fused_experts import as_module
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.wrappers import NOT_TEXT, RESPELLINGS
from shardline_shard.model.family import Family

# Left by torch.compile, parallel wrappers, TRL's value head, PEFT and activation checkpointing.
# PEFT nests one pair of factors in the base layer of another where they change the same module.
_TRAINING = re.compile(
    r"^(?:(?:_orig_mod|module|_forward_module|pretrained_model|base_model\.model)\.)+"
    r"|(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer(?!\.lora_))\."
)


def usual_name(name: str, family: Family | None) -> str:
    name = _TRAINING.sub("", name)
    if family is None:
        return name
    names = family.names
    for pattern, replacement in RESPELLINGS + names.respellings:
        name = re.sub(pattern, replacement, name)
    roots = (names.embedding, names.positions, names.layer.partition(".")[0], names.final_norm)
    return as_module(names.body + name if name.partition(".")[0] in roots else name)


def rename(
    stored: Mapping[str, Stored], family: Family | None, record: Record
) -> dict[str, Stored]:
    if wrapped := next((name for name in stored if _TRAINING.search(name)), None):
        example = f"{wrapped} is read as {usual_name(wrapped, family)}"
        record.note(
            "repair", f"a training wrapper is in the names: {example}", stored[wrapped].path.name
        )
    served = (name for name in stored if not (family and NOT_TEXT.search(name)))
    return {usual_name(name, family): stored[name] for name in served}
