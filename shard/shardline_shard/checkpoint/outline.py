"""A model's shape from its config.json alone, for sizing it before any weights are at hand."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.limits import check_lengths
from shardline_shard.checkpoint import adapter, packings, schemes
from shardline_shard.checkpoint.export import announce, dtype_named, read_export, take_defaults
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.inspection import inspect, read_config, read_own
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.weight_files import has_weights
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
        return _inspected(config, record)  # which finds the adapter's base

    packings.check_device(config)
    if schemes.read_scheme(folder, raw := read_config(folder, config, record)):
        if has_weights(folder):
            return _inspected(config, record)
        value = "only the weights' headers show what is packed, so all are sized as if widened"
        record.note("warning", value, "config.json")
    if (spec := read_own(raw, folder, config, record)) is None:
        raise _unknown(raw)
    check_lengths(config, spec.context_length)
    if export := read_export(folder):
        announce(export, config, record)
        config = replace(config, **take_defaults(export, config, spec.context_length, record))
    if config.dtype is None:
        named = dtype_named(raw.get("dtype") or raw.get("torch_dtype"))
        config = replace(config, dtype=named or "float32")
        record.note("dtype", config.dtype, "config.json" if named else "assumed; give --dtype")
    return Outline(spec, config)


def _inspected(config: ShardConfig, record: Record) -> Outline:
    checkpoint = inspect(config, record, download=False)
    if not isinstance(checkpoint.model, ModelSpec):
        raise _unknown(checkpoint.config)
    return Outline(checkpoint.model, replace(config, dtype=checkpoint.dtype, **checkpoint.defaults))


def _unknown(raw: Mapping[str, Any]) -> Refusal:
    runs = "run on transformers" + ", if at all" * ("text_config" in raw)
    return Refusal(
        f"{raw['model_type']} models {runs}, unsplit and never on a TPU or Neuron, and their "
        "memory cannot be told from config.json. Leave out --instance to size the weights."
    )
