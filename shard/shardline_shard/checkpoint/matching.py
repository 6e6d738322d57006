"""Match a checkpoint's tensors to the weights that its family needs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import FLOAT_BYTES, Entry, Quantised, Stored, Tensors
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.model.spec import ModelSpec

# Buffers that older versions of transformers saved, and that hold nothing learned.
_BUFFERS = re.compile(r"\.(inv_freq|cos_cached|sin_cached|attn\.bias|masked_bias)$")


def end_names(spec: ModelSpec) -> tuple[str, str]:
    """The embedding's tensor, and the head's."""
    names = spec.family.names
    return f"{names.body}{names.embedding}.weight", f"{names.head}.weight"


def complete_tie(tensors: Mapping[str, Entry], spec: ModelSpec, record: Record) -> Tensors:
    """Have both ends of a tied model under their own names, though only one need be stored."""
    embedding, head = end_names(spec)
    if not spec.tied_head or not (one := tensors.get(embedding) or tensors.get(head)):
        return dict(tensors)
    if embedding not in tensors:
        record.note("repair", "only the head is stored, so it is the embedding too", "config.json")
    return {embedding: one, head: one, **tensors}


def match(
    tensors: Mapping[str, Entry], spec: ModelSpec, where: object, record: Record
) -> tuple[ModelSpec, Tensors]:
    """The spec as the tensors correct it, and just the tensors that it needs."""
    embedding, head = end_names(spec)
    if "score.weight" in tensors and tensors.get(head) in (None, tensors.get(embedding)):
        raise Refusal(
            f"{where} has a classifier's score.weight in place of {head}: it is a reward model "
            "or classifier, and does not generate text."
        )
    shape = tensors[embedding].shape if embedding in tensors else ()
    if len(shape) == 2 and (rows := shape[0]) not in (0, spec.vocab_size):
        value = f"vocab_size is {spec.vocab_size}, but the embedding has {rows} rows, which count"
        record.note("repair", value, "config.json")
        spec = replace(spec, vocab_size=rows)
    if spec.tied_head and tensors.get(head) != tensors.get(embedding):
        record.note("repair", f"{head} is stored although it is tied, and is used", "config.json")
        spec = replace(spec, tied_head=False)

    shapes = spec.stored_shapes()
    if missing := [name for name in shapes if name not in tensors]:
        remedy = "Export the model again, with the config.json that belongs to it."
        if missing == [head]:
            remedy = "If the head is the embedding, set tie_word_embeddings to true in config.json."
        raise Refusal(f"The weights in {where} lack the tensor {some(missing)}. {remedy}")
    for name, shape in shapes.items():
        check_tensor(tensors[name], shape)

    _account_for([n for n in tensors if n not in shapes and n != head], tensors, spec, record)
    return spec, {name: tensors[name] for name in (*shapes, head)}


def check_tensor(entry: Entry, shape: tuple[int, ...]) -> None:
    where = f"{entry.origin.path}: {entry.origin.name}"
    if 0 in entry.shape or len(entry.shape) < len(shape):
        raise Refusal(
            f"{where} has shape {list(entry.shape)}, so it was saved while split over devices. "
            "Gather the weights (zero_to_fp32.py, or FSDP's full state dict), and save them again."
        )
    if entry.shape != shape:
        raise Refusal(
            f"{where} has shape {list(entry.shape)}, but config.json implies {list(shape)}. "
            "Use the config.json that was saved with these weights."
        )
    stored = getattr(entry, "fused", entry)
    if isinstance(stored, Stored) and stored.dtype not in (*FLOAT_BYTES, "float64"):
        raise Refusal(
            f"{where} is stored as {stored.dtype}, and no quantization_config says how to read "
            "that. Use the config.json that was saved with these weights."
        )


def _account_for(
    unused: Iterable[str], tensors: Mapping[str, Entry], spec: ModelSpec, record: Record
) -> None:
    """A learned tensor among the layers was part of the model, and cannot be dropped."""
    names = spec.family.names
    layers = names.body + names.layer.partition("{")[0]
    passed_over = []
    for name in unused:
        # Older quantisers gave every matrix a bias of zeros.
        is_filler = isinstance(tensors.get(name.removesuffix("bias") + "weight"), Quantised)
        is_spare = spec.spare and re.match(f"{re.escape(layers)}({spec.spare})", name)
        if _BUFFERS.search(name) or is_filler or is_spare:
            continue
        if name.startswith(layers) or name == f"{names.head}.bias":
            raise Refusal(
                f"{tensors[name].origin.path} has {name}, which the {spec.family.model_type} model "
                "of config.json has no place for. Use the config.json that was saved with it."
            )
        passed_over.append(name)
    if passed_over:
        value = f"not used: {some(sorted(passed_over))}"
        record.note("warning", value, tensors[passed_over[0]].origin.path.name)
