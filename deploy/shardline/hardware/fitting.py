"""Whether a model fits an instance with these settings and, if it does not, what would."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from shardline.arguments import UsageError
from shardline.hardware.discovery import kind_of
from shardline.hardware.footprint import Compiling, Footprint, footprint
from shardline.hardware.instances import INSTANCES, Instance
from shardline.hardware.splitting import describe, group_sizes, split
from shardline.hardware.visibility import Visible, visible
from shardline.layout import exported_cores
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.outline import outline
from shardline_shard.checkpoint.record import Decision, Record, size_text
from shardline_shard.model.spec import ModelSpec


@dataclass(frozen=True)
class Fit:
    instance: str
    device: str
    replicas: int
    num_shard: int
    footprint: Footprint | None = None  # if it fits
    shortfall: str | None = None  # if it does not
    would_fit: list[str] = field(default_factory=list)  # each is one change that is enough


def fit(
    config: ShardConfig, instance: Instance, environment: Mapping[str, str], record: Record
) -> Fit:
    kind = instance.hardware.kind
    if config.device != "auto" and kind_of(config.device) != kind:
        raise UsageError(f"{instance.name} needs --device {kind}, and not {config.device}.")
    config = replace(config, device=kind if config.device == "auto" else config.device)
    if not (devices := visible(instance.hardware, environment)).ids:
        raise UsageError(f"{devices.source} hides every device of {instance.name}. Unset it.")
    model = outline(config, record)
    dtype = _dtype(config.dtype, model.config.dtype, instance, record)
    config = split(replace(model.config, dtype=dtype), devices, exported_cores(config, devices))
    record.note("layout", describe(config, devices), instance.name)

    found = Fit(instance.name, config.device, config.replicas, config.num_parts)
    try:
        taken = footprint(config, model.spec, instance)
    except Refusal as refusal:
        changes = [*_changes(config, model.spec, instance, devices)]
        changes += _other_instance(config, model.spec, instance)
        return replace(found, shortfall=str(refusal), would_fit=changes)
    _note(taken, config, instance, record)
    return replace(found, footprint=taken)


def _dtype(asked: str | None, found: str | None, instance: Instance, record: Record) -> str | None:
    if found != "bfloat16" or instance.has_bfloat16:
        return found
    if asked:
        raise Refusal(
            f"--dtype is bfloat16, which {instance.name} does not have: that takes compute "
            "capability 8.0. Use --dtype float16, or float32 for a model that overflows in float16."
        )
    decision = Decision("dtype", "float16", "the weights are bfloat16, which the GPU does not have")
    record[:] = [decision if each.topic == "dtype" else each for each in record]
    return "float16"


def _note(taken: Footprint, config: ShardConfig, instance: Instance, record: Record) -> None:
    weights, kv = size_text(taken.weight_bytes), size_text(taken.kv_bytes)
    of_host = f", of {size_text(instance.host_bytes)}" if instance.host_bytes else ""
    graphs = "compiled before ready" if config.kind.static_shapes else "captured at each start"
    for topic, value in {
        "each device": f"{weights} of weights and {kv} of KV, of {size_text(taken.device_bytes)}",
        "host": f"about {size_text(taken.host_bytes)}{of_host}, to serve",
        "KV capacity": (
            f"{taken.kv_tokens} tokens in each shard, for up to {taken.max_batch_size} request(s) "
            f"of up to {taken.max_total_tokens} tokens"
        ),
        "graphs": f"{taken.num_graphs}, {graphs}",
    }.items():
        record.note(topic, value, instance.name)
    if taken.compiling:
        _note_compiling(taken.compiling, instance, record)


def _note_compiling(needs: Compiling, instance: Instance, record: Record) -> None:
    tracing = f"{size_text(needs.tracer_bytes)} to trace, and then " * bool(needs.tracer_bytes)
    record.note(
        "compiling",
        f"about {size_text(needs.host_bytes)} of the host in all: {tracing}"
        f"{needs.num_compilers} compiler(s) of {size_text(needs.compiler_bytes)}",
        instance.name,
    )
    if needs.host_bytes > (instance.host_bytes or 0):
        record.note(
            "warning",
            "The host may be too small to compile on. Fill --cache-dir with `shardline compile` on "
            "a larger one with the same accelerator.",
            instance.name,
        )


def _changes(
    config: ShardConfig, spec: ModelSpec, instance: Instance, devices: Visible
) -> Iterator[str]:
    """For each setting, the least change that is enough."""
    length, count = config.max_total_tokens or 0, len(devices.ids)
    sizes = [size for size in group_sizes(devices) if size * config.num_nodes > config.num_parts]
    lengths = (2**power for power in reversed(range(4, max(0, length - 1).bit_length())))
    prefill = config.max_batch_prefill_tokens or config.kind.default_prefill_tokens
    prefills = (2**power for power in reversed(range(8, (prefill - 1).bit_length())))
    ladders: list[list[dict[str, Any]]] = [
        [{"dtype": "bfloat16" if instance.has_bfloat16 else "float16"}]
        * (config.dtype == "float32"),
        [{"quantize": "int8"}, {"quantize": "int4"}],
        [{"max_batch_prefill_tokens": n} for n in prefills],
        [{"cuda_memory_fraction": tenths / 10} for tenths in range(1, 11)],
        [
            {"num_shard": size * config.num_nodes, "replicas": min(config.replicas, count // size)}
            for size in sizes
        ],
        [{"replicas": fewer} for fewer in range(config.replicas - 1, 0, -1)],
        [
            {"max_batch_size": fewer}
            for fewer in range((config.max_batch_size or 0) - 1, 0, -1)[-256:]
        ],
        [
            {
                "max_total_tokens": n,
                "max_input_tokens": min(config.max_input_tokens or 0, n - 1) or None,
            }
            for n in lengths
        ],
    ]
    for ladder in ladders:
        for change in ladder:
            if _fits(replace(config, **change), spec, instance):
                changed = {k: v for k, v in change.items() if v != getattr(config, k)}
                yield " ".join(f"--{k.replace('_', '-')} {v}" for k, v in changed.items())
                break


def _other_instance(config: ShardConfig, spec: ModelSpec, instance: Instance) -> list[str]:
    """The smallest of its kind, with each replica given its even part."""
    for other in INSTANCES:
        if other.hardware.kind == instance.hardware.kind and other != instance:
            with suppress(UsageError):
                own = split(replace(config, num_shard=None), visible(other.hardware, {}))
                if _fits(own, spec, other):
                    return [f"--instance {other.name} --num-shard {own.num_parts}"]
    return []


def _fits(config: ShardConfig, spec: ModelSpec, instance: Instance) -> bool:
    try:
        footprint(config, spec, instance)
    except Refusal:
        return False
    return True
