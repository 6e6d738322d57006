"""Decide everything about a checkpoint from its configs and tensor headers, or refuse it.

`shardline check` prints the result and a shard loads it, so the two cannot disagree.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.limits import check_lengths
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint import (
    adapter,
    choosable,
    fused_experts,
    matching,
    names,
    packings,
    quantised,
    schemes,
)
from shardline_shard.checkpoint.adapter import Adapter
from shardline_shard.checkpoint.choosable import MERGE_INSTEAD, Choosable
from shardline_shard.checkpoint.entries import FLOAT_BYTES, Stored, Tensors
from shardline_shard.checkpoint.export import find_weights, read_export, take_defaults
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.foreign import ForeignModel
from shardline_shard.checkpoint.generation import read_defaults
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.legacy_support import require_support
from shardline_shard.checkpoint.model_config import find_family, read_spec, text_config
from shardline_shard.checkpoint.record import Record, size_text, some
from shardline_shard.checkpoint.rope_config import with_rope_flags
from shardline_shard.checkpoint.tokenizer import TextFormat, other_tokens, read_text_format
from shardline_shard.checkpoint.weight_files import has_weights, hint, read_overridden, read_stored
from shardline_shard.model.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder  # the one that was asked for: with an adapter, the adapter's
    config: Mapping[str, Any]  # config.json of the text model, with any flags written in
    defaults: Mapping[str, Any]  # for settings that were not given, from an export
    model: ModelSpec | ForeignModel
    tensors: Tensors
    text: TextFormat
    vocab_size: int
    dtype: str
    weight_bytes: int  # on each rank, once loaded, with the adapters
    adapters: tuple[Choosable, ...] = ()


def inspect(config: ShardConfig, record: Record, *, download: bool) -> Checkpoint:
    """All that can be refused without the weights is refused before they are downloaded."""
    if config.num_lora_slots and config.kind.fixed_slots:
        flag = "--lora-adapters" if config.lora_adapters else "--update-root"
        raise Refusal(
            f"--device {config.device} compiles one model, and cannot take {flag}. Use --device "
            f"neuron. {MERGE_INSTEAD}"
        )
    if (config.max_loras or config.max_lora_rank) and not config.num_lora_slots:
        raise Refusal("--max-loras and --max-lora-rank need --lora-adapters or --update-root.")
    packings.check_device(config)
    folder = locate(config.model_id, config.revision, config, record, download=download)
    if folder.sha:
        record.note("revision", folder.sha, "--revision" if config.revision else "the main branch")
    base, lora = _find_base(folder, config, record, download)
    if export := read_export(base):
        base = find_weights(export, base, config, record, download=download)
    if "config.json" not in base.names:
        remedy = hint(base, "give a model that was saved with save_pretrained")
        raise Refusal(f"{base} has no config.json. {remedy}")
    raw = read_config(base, config, record)
    scheme = schemes.read_scheme(base, raw)
    schemes.check_flag(config.quantize, scheme, base, record)
    model = read_own(raw, base, config, record) or _read_foreign(raw, base, config, record)
    defaults = take_defaults(export, config, model.context_length, record)
    config = replace(config, **defaults)
    check_lengths(config, model.context_length)
    if config.device == "neuron-legacy" and isinstance(model, ModelSpec):
        require_support(config, model)
    text = read_text_format(
        [folder, base],
        raw,
        config.trust_remote_code,
        record,
        config.tokenizer_config_path,
        config.chat_template,
    )
    found = choosable.find(config, text, record, download=download)

    override = config.weights_cache_override
    stored = read_overridden(base, override, record) if override else read_stored(base, record)
    tensors = _read_tensors(stored, folder, lora, scheme, model, record)
    adapters: tuple[Choosable, ...] = ()
    if isinstance(model, ModelSpec):
        model, tensors = matching.match(tensors, model, base, record)
        dtype, vocab_size = _choose_dtype(config, tensors, record), model.vocab_size
        model, tensors = packings.plan(model, tensors, config, record)
        weights = model.weights(Share(0, config.num_parts)).values()
        weight_bytes = sum(w.loaded_bytes(FLOAT_BYTES[dtype], config.int8) for w in weights)
        adapters = tuple(choosable.fit(found, model, tensors, config, dtype, record))
        weight_bytes += choosable.loaded_bytes(adapters, model, config, dtype)
    else:
        if config.dtype or config.device in ("cuda", "xpu"):
            dtype = _choose_dtype(config, tensors, record)
        else:
            record.note("dtype", dtype := "float32", "the fastest for transformers on a CPU")
        if scheme:
            record.note("quantisation", "transformers needs them all widened", "config.json")
        if lora:
            model.follow_embedding(tensors)
        vocab_size, num_values = model.outline(tensors, base, record)
        weight_bytes = num_values * FLOAT_BYTES[dtype]
    if config.int8:
        is_named = config.quantize in ("int8", *packings.BY_FLAG)
        others = "the other " * bool(scheme or config.quantize in packings.BY_FLAG)
        value = f"{others}weights are held as int8" + f", in place of {config.quantize}" * (
            not is_named
        )
        record.note("quantisation", value, "--quantize")
    where = f" on each of {config.num_parts} ranks" * (config.num_parts > 1)
    size = f"{size_text(weight_bytes)} of weights once loaded{where}"
    size += ", adapters included" * bool(config.num_lora_slots)
    record.note("size", size, "the tensors' shapes")
    if isinstance(model, ModelSpec) and config.num_parts > 1:
        record.note("split", _describe_split(model, config.num_parts), "--num-shard")
    _compare_vocabularies(text, vocab_size, record)
    return Checkpoint(
        folder, raw, defaults, model, tensors, text, vocab_size, dtype, weight_bytes, adapters
    )


def inspect_successor(
    folder: Folder, old: Checkpoint, config: ShardConfig, record: Record
) -> Checkpoint:
    """New weights for a model that is being served. Only their values may differ."""
    if adapter.CONFIG_FILE in folder.names and not has_weights(folder):
        raise Refusal(f"{folder} holds only an adapter. Load it as one.")
    if "config.json" not in folder.names:
        remedy = hint(folder, "give a model that was saved with save_pretrained")
        raise Refusal(f"{folder} has no config.json. {remedy}")
    remedy = "To serve it, start new shards."
    raw = read_config(folder, config, record)
    overridden = ["chat template"] * bool(config.chat_template or config.tokenizer_config_path)
    if parts := [part for part in other_tokens(folder, raw, old.text) if part not in overridden]:
        raise Refusal(f"{folder} has its own {' and '.join(parts)}. {remedy}")
    if (defaults := read_defaults([folder], Record())) not in ({}, old.text.sampling_defaults):
        record.note("warning", f"its sampling defaults, {defaults}, are not taken", folder)
    scheme = schemes.read_scheme(folder, raw)
    if model := read_own(raw, folder, config, record):
        tensors = _read_tensors(read_stored(folder, record), folder, None, scheme, model, record)
        model, tensors = matching.match(tensors, model, folder, record)
        model, tensors = packings.plan(model, tensors, config, record)
    if model is None or model != old.model:
        keys = sorted(raw.keys() & old.config.keys() - {"transformers_version", "_name_or_path"})
        changed = [f"{k} is {raw[k]}, not {old.config[k]}" for k in keys if raw[k] != old.config[k]]
        causes = some(changed) or "its layers, vocabulary or tied weights differ"
        raise Refusal(f"{folder} is not built like the model in use: {causes}. {remedy}")
    return replace(old, folder=folder, config=raw, model=model, tensors=tensors)


def read_config(folder: Folder, config: ShardConfig, record: Record) -> dict[str, Any]:
    """config.json of the text model, with any flags written in."""
    raw = text_config(folder.read_json("config.json"), folder.path / "config.json", record)
    return with_rope_flags(raw, config)


def read_own(
    raw: Mapping[str, Any], folder: Folder, config: ShardConfig, record: Record
) -> ModelSpec | None:
    """None for a model that our decoder does not run."""
    if (family := find_family(raw)) is None:
        return None
    record.note("family", family.model_type, "config.json")
    source = "--rope-scaling, --rope-factor" if config.has_rope_flags else "config.json"
    spec = read_spec(raw, family, folder.path / "config.json", record, source)
    if config.has_rope_flags and not spec.ropes:
        raise Refusal(
            f"--rope-scaling and --rope-factor need rope, and {family.model_type} has none."
        )
    return spec


def _find_base(
    folder: Folder, config: ShardConfig, record: Record, download: bool
) -> tuple[Folder, Adapter | None]:
    if adapter.CONFIG_FILE not in folder.names or (
        has_weights(folder) and "config.json" in folder.names
    ):
        return folder, None
    lora = Adapter.read(folder)
    name, revision = lora.options.base_model_name_or_path, lora.options.revision
    if name and (beside := folder.path / name).is_dir():
        name = str(beside)
    try:
        if not name:
            raise Refusal("It names none.")
        base = locate(name, revision, config, record, download=download)
        schemes.read_scheme(base, base.read_json("config.json"))
    except Refusal as refusal:
        raise Refusal(
            f"{folder} holds only an adapter, and needs its base model. {refusal} For another, "
            f"set base_model_name_or_path in {adapter.CONFIG_FILE}."
        ) from None
    record.note("base model", name + (f" at {base.sha}" if base.sha else ""), adapter.CONFIG_FILE)
    return base, lora


def _read_foreign(
    raw: Mapping[str, Any], folder: Folder, config: ShardConfig, record: Record
) -> ForeignModel:
    model = ForeignModel.find(raw, folder, config.trust_remote_code)
    for flag, is_set in (
        (f"--quantize {config.quantize}", config.int8),
        ("--kv-cache-dtype", config.kv_cache_dtype),
        (f"--device {config.device}", config.kind.static_shapes),
        ("a --num-shard above 1; use --replicas", config.num_parts > 1),
        ("--rope-scaling or --rope-factor", config.has_rope_flags),
        ("--update-root", config.update_root),
        (f"--lora-adapters. {MERGE_INSTEAD.removesuffix('.')}", config.lora_adapters),
    ):
        if is_set:
            raise Refusal(
                f"{raw['model_type']} models run on transformers, which cannot take {flag}."
            )
    record.note("family", f"{raw['model_type']}, run by transformers", "config.json")
    record.note(
        "warning",
        "transformers is slower than our decoder: it computes one request at a time, with no "
        "vector kernels, chunked prefill or prefix cache",
        "config.json",
    )
    return model


def _read_tensors(
    stored: Mapping[str, Stored],
    folder: Folder,
    lora: Adapter | None,
    scheme: schemes.Scheme | None,
    model: ModelSpec | ForeignModel,
    record: Record,
) -> Tensors:
    family = model.family if isinstance(model, ModelSpec) else None
    stored = names.rename(stored, family, record)
    own = {names.usual_name(n, family): t for n, t in lora.stored().items()} if lora else {}

    # A trainer's full state holds the base and the adapter side by side, still unmerged.
    if mixed_in := [n for n in stored if adapter.is_lora_tensor(n) or ".modules_to_save." in n]:
        if lora or adapter.CONFIG_FILE not in folder.names:
            raise Refusal(
                f"{stored[mixed_in[0]].path} holds unmerged LoRA tensors, such as {mixed_in[0]}, "
                f"without their {adapter.CONFIG_FILE}. Add that file. Or: {adapter.REMEDY}"
            )
        lora, own = Adapter.read(folder), {name: stored.pop(name) for name in mixed_in}
        stored = {name.replace(".original_module.", "."): each for name, each in stored.items()}
    elif not lora and adapter.CONFIG_FILE in folder.names:
        value = "the adapter is not applied: the full weights beside it are taken to be merged"
        record.note("warning", value, adapter.CONFIG_FILE)

    is_transposed = bool(family and family.transposed)
    tensors = quantised.gather(stored, scheme, model.stored_shapes, is_transposed, record)
    if isinstance(model, ModelSpec):
        tensors = fused_experts.split(tensors, model.family.interleaves_experts)
        tensors = matching.complete_tie(tensors, model, record)
    elif lora and getattr(model.config, "tie_word_embeddings", False):
        own = adapter.keep_tied(own, lora.options)
    if lora:
        tensors = adapter.merge(tensors, own, lora.options, record, family)
    return tensors


def _choose_dtype(config: ShardConfig, tensors: Tensors, record: Record) -> str:
    sizes: Counter[str] = Counter()
    for entry in tensors.values():
        if entry.origin.dtype in FLOAT_BYTES:
            sizes[entry.origin.dtype] += math.prod(entry.shape)
    dtype = config.dtype or max(sizes, key=sizes.__getitem__, default="float32")
    record.note("dtype", dtype, "--dtype" if config.dtype else "as most of the weights are stored")
    return dtype


def _describe_split(spec: ModelSpec, num_ranks: int) -> str:
    share, vocab_size = Share(0, num_ranks), spec.vocab_size
    blocks = (block for layer in spec.layers for _, block in layer.blocks)
    parts = ", ".join(filter(None, dict.fromkeys(block.describe(share) for block in blocks)))
    tokens = f"{share.of(vocab_size).size} of {vocab_size} tokens"
    return f"each rank has {parts} and {tokens}, with padding"


def _compare_vocabularies(text: TextFormat, vocab_size: int, record: Record) -> None:
    token_ids = text.tokenizer.get_vocab().values()
    if beyond := sum(token_id >= vocab_size for token_id in token_ids):
        value = f"{beyond} tokens lie beyond the {vocab_size} embeddings"
        record.note("warning", f"{value}; a prompt with one is refused", "the tokenizer")
    if (spare := vocab_size - (len(token_ids) - beyond)) > 0:
        value = f"{spare} embeddings have no token, and are never chosen"
        record.note("repair", value, "the tokenizer")
