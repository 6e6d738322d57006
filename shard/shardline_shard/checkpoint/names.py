"""Give a checkpoint's tensors the names that transformers would, whatever tool saved them."""

import re
from collections.abc import Mapping

from shardline_shard.checkpoint.entries import Entry, Expert, Stored, Tensors
from shardline_shard.checkpoint.record import Record
from shardline_shard.model.families import Family

# Left by torch.compile, parallel wrappers, TRL's value head, PEFT and activation checkpointing.
_WRAPPERS = re.compile(
    r"^(?:(?:_orig_mod|module|_forward_module|pretrained_model|base_model\.model)\.)+"
    r"|(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\."
)


def usual_name(name: str, family: Family | None) -> str:
    name = _WRAPPERS.sub("", name)
    if family is None:
        return name
    names = family.names
    for pattern, replacement in names.respellings:
        name = re.sub(pattern, replacement, name)
    roots = (names.embedding, names.positions, names.layer.partition(".")[0], names.final_norm)
    return names.body + name if name.partition(".")[0] in roots else name


def rename(
    stored: Mapping[str, Stored], family: Family | None, record: Record
) -> dict[str, Stored]:
    if wrapped := next((name for name in stored if _WRAPPERS.search(name)), None):
        example = f"{wrapped} is read as {usual_name(wrapped, family)}"
        record.note(
            "repair", f"a training wrapper is in the names: {example}", stored[wrapped].path.name
        )
    return {usual_name(name, family): tensor for name, tensor in stored.items()}


def split_experts(tensors: Mapping[str, Entry]) -> Tensors:
    """transformers 5 can save all of a layer's experts as two tensors."""
    split: Tensors = {}
    for name, entry in tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if not (match and isinstance(entry, Stored) and len(entry.shape) == 3):
            split[name] = entry
            continue
        roles = match[2].split("_")
        count, rows, inputs = entry.shape[0], entry.shape[1] // len(roles), entry.shape[2]
        for index in range(count):
            for place, role in enumerate(roles):
                own = Expert(entry, index, place * rows, (rows, inputs))
                split[f"{match[1]}.{index}.{role}_proj.weight"] = own
    return split
