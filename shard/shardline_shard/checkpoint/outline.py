"""A model's shape from its config.json alone, for sizing it before any weights are at hand."""

from dataclasses import dataclass, replace

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.limits import check_lengths
from shardline_shard.checkpoint import adapter, quantised
from shardline_shard.checkpoint.export import announce, dtype_named, read_export, take_defaults
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.model_config import find_family, read_spec, text_config
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.rope_config import with_rope_flags
from shardline_shard.model.spec import ModelSpec


@dataclass(frozen=True)
class Outline:
    spec: ModelSpec
    config: ShardConfig  # with its dtype filled in, and an export's defaults


def outline(config: ShardConfig, record: Record) -> Outline:
    folder = locate(config.model_id, config.revision, config, record, download=False)
    if "config.json" not in folder.names:
        if adapter.CONFIG_FILE not in folder.names:
            raise Refusal(f"{folder} has no config.json. Give a folder or a Hub id that has one.")
        checkpoint = inspect(config, record, download=False)  # which finds the adapter's base
        if not isinstance(checkpoint.model, ModelSpec):
            raise _unknown(checkpoint.config["model_type"])
        return Outline(checkpoint.model, replace(config, dtype=checkpoint.dtype))

    whole, path = folder.read_json("config.json"), folder.path / "config.json"
    raw = with_rope_flags(text_config(whole, path, record), config)
    quantised.read_scheme(folder, whole)
    if (family := find_family(raw)) is None:
        raise _unknown(raw["model_type"])
    record.note("family", family.model_type, "config.json")
    source = "--rope-scaling, --rope-factor" if config.has_rope_flags else "config.json"
    spec = read_spec(raw, family, path, record, source)
    check_lengths(config, spec.context_length)
    if export := read_export(folder):
        announce(export, config, record)
        config = replace(config, **take_defaults(export, config, spec.context_length, record))
    if config.dtype is None:
        named = dtype_named(whole.get("dtype") or whole.get("torch_dtype"))
        config = replace(config, dtype=named or "float32")
        record.note("dtype", config.dtype, "config.json" if named else "assumed; give --dtype")
    return Outline(spec, config)


def _unknown(model_type: str) -> Refusal:
    return Refusal(
        f"{model_type} models run on transformers, unsplit and never on a TPU or Neuron, and their "
        "memory cannot be told from config.json. Leave out --instance to size the weights."
    )
