"""From settings to an engine that has checked itself. Importing this module imports torch."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardline_shard.checkpoint.foreign import ForeignModel
from shardline_shard.checkpoint.inspection import Checkpoint, inspect
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record, size_text
from shardline_shard.config import ShardConfig
from shardline_shard.devices import transformers_executor
from shardline_shard.devices.executor import DecoderExecutor, follow
from shardline_shard.devices.host import free_memory_bytes, return_freed_memory
from shardline_shard.devices.select import select_ops, set_threads
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.limits import Limits, derive_limits
from shardline_shard.engine.plan import Capabilities, Executor
from shardline_shard.errors import Refusal
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Weights
from shardline_shard.ranks.group import Group
from shardline_shard.ranks.messages import Step
from shardline_shard.sampling.answers import Answerer
from shardline_shard.sampling.text import Vocabulary
from shardline_shard.selfcheck.verdict import Subject, check
from shardline_shard.state import LoadedModel, Phase

log = logging.getLogger(__name__)

# The rest is for activations, the router, and whatever else shares the host or the container.
KV_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class _Device:
    name: str
    capabilities: Capabilities
    limits: Limits
    block_bytes: int  # on each rank


def load_model(
    config: ShardConfig, enter: Callable[[Phase, str], None], group: Group
) -> LoadedModel:
    """Call this on the thread that will step the engine. `enter` is told of each phase."""
    enter(Phase.DOWNLOADING, f"finding {config.model_id}")
    record = Record()
    checkpoint, reader, fingerprint = _find(config, group, record)
    for decision in record:
        log.log(logging.WARNING if decision.topic == "warning" else logging.INFO, "  %s", decision)

    enter(Phase.LOADING, f"{size_text(checkpoint.weight_bytes * config.num_ranks)} of weights")
    threads, text = set_threads(config), checkpoint.text
    answerer = Answerer(checkpoint.vocab_size, text.tokenizer.get_vocab().values())
    if isinstance(model := checkpoint.model, ModelSpec):
        decoder, device = _load_decoder(config, model, reader, group)
        executor: Executor = DecoderExecutor(decoder, answerer)
    else:
        decoder, (executor, device) = None, _load_foreign(config, model, reader, answerer)
    ranks = f"{config.num_ranks} ranks of " * (config.num_ranks > 1)
    limits, device_name = device.limits, f"cpu ({device.name}, {ranks}{threads} threads)"
    engine = Engine(executor, device.capabilities, limits, Vocabulary(text.tokenizer, text.eos_ids))

    kv_size = size_text(limits.num_blocks * device.block_bytes * config.num_ranks)
    enter(
        Phase.CHECKING,
        f"on {device_name}, with KV for {limits.max_batch_total_tokens} tokens (up to {kv_size})",
    )
    verdict = check(Subject(config, checkpoint, fingerprint, reader, engine, decoder))
    return_freed_memory()
    source = "--skip-self-check" if config.skip_self_check else "the probes"
    record.note("self-check", f"{verdict.level.value}: {verdict.detail}", source)
    log.info("  %s", record[-1])

    return LoadedModel(
        engine=engine,
        tokenizer_json=text.tokenizer.to_str().encode(),
        id=config.model_id,
        sha=checkpoint.folder.sha,
        pipeline_tag=checkpoint.folder.pipeline_tag,
        fingerprint=fingerprint,
        family=checkpoint.config["model_type"],
        dtype=checkpoint.dtype,
        device=device_name,
        vocab_size=checkpoint.vocab_size,
        chat_template=text.chat_template,
        special_tokens=text.special_tokens,
        decisions=record,
        self_check=verdict.level,
    )


def load_share(config: ShardConfig, group: Group) -> Callable[[Step], None]:
    """What `load_model` is to rank 0, for each other rank. Returns what runs a step."""
    checkpoint, reader, _ = _find(config, group, Record())
    assert isinstance(checkpoint.model, ModelSpec)
    set_threads(config)
    return partial(follow, _load_decoder(config, checkpoint.model, reader, group)[0])


def _find(config: ShardConfig, group: Group, record: Record) -> tuple[Checkpoint, Reader, str]:
    """The checkpoint, a reader of it and its fingerprint, which all ranks agree on."""
    own_ranks = config.ranks_of(config.node_rank)
    downloads = group.share.rank == own_ranks[0]  # for its whole host, while the others wait
    if not downloads:
        group.exchange(0)
    checkpoint = inspect(config, record, download=True)
    if downloads:
        needed = checkpoint.weight_bytes * len(own_ranks)
        if needed > (free := free_memory_bytes()):
            raise Refusal(
                f"The weights need {size_text(needed)}, but {size_text(free)} of memory is free. "
                "Give the shard more memory, or use a smaller --dtype or --quantize int8."
            )
        group.exchange(0)

    reader = Reader(checkpoint.tensors, getattr(torch, checkpoint.dtype))
    tokenizer_json = checkpoint.text.tokenizer.to_str().encode()
    fingerprint = _fingerprint(config, checkpoint, reader.digest() + tokenizer_json)
    _require_agreement(group, int(fingerprint[:15], 16), "model, --dtype or --quantize")
    return checkpoint, reader, fingerprint


def _require_agreement(group: Group, number: int, what: str) -> None:
    first, *others = group.exchange(number)
    for rank, other in enumerate(others, 1):
        if other != first and group.share.rank == 0:
            raise Refusal(f"Rank {rank} has another {what} than rank 0. Make all hosts alike.")
    group.exchange(0)  # nobody goes on without rank 0's word


def _load_decoder(
    config: ShardConfig, spec: ModelSpec, reader: Reader, group: Group
) -> tuple[Decoder[Any, Any, Any], _Device]:
    share = group.share
    if not spec.tied_head and reader.are_equal(*end_names(spec), share.of(spec.vocab_size).stored):
        spec = replace(spec, tied_head=True)  # stored twice, but held once
    ops = select_ops(config, reader.dtype)
    _require_agreement(group, ops.block_size, "set of CPU kernels (see ATEN_CPU_CAPABILITY)")
    weights = Weights(spec, ops, reader, share)
    reader.close()
    block_bytes = sum(ops.block_bytes(share.attention(layer.attention)) for layer in spec.layers)
    affordable = _affordable_blocks(config, group, block_bytes)
    # Rank 0 hands out the blocks, so its settings decide how many there are.
    limits = derive_limits(config, spec.context_length, ops.block_size, affordable)
    decoder = Decoder(spec, ops, weights, group.exchange(limits.num_blocks)[0], group)
    capabilities = Capabilities(
        config.prefill_chunking, config.prefix_caching, ops.batch_invariant, spec.kv_variant
    )
    return decoder, _Device(ops.name, capabilities, limits, block_bytes)


def _load_foreign(
    config: ShardConfig, model: ForeignModel, reader: Reader, answerer: Answerer
) -> tuple[Executor, _Device]:
    loaded = model.load(reader.tensors, lambda name: reader.whole(name, reader.dtype), reader.dtype)
    reader.close()
    executor = transformers_executor.TransformersExecutor(loaded, answerer)
    block_size, block_bytes = transformers_executor.BLOCK_SIZE, executor.block_bytes()
    affordable = _affordable_blocks(config, Group(), block_bytes)
    limits = derive_limits(config, model.context_length, block_size, affordable)
    return executor, _Device(
        "transformers", transformers_executor.CAPABILITIES, limits, block_bytes
    )


def _affordable_blocks(config: ShardConfig, group: Group, block_bytes: int) -> int:
    return_freed_memory()
    group.exchange(0)  # what is left is known once all ranks hold their weights
    own_bytes = int(free_memory_bytes() * KV_SHARE_OF_FREE_MEMORY) // config.num_host_processes
    return min(group.exchange(own_bytes // block_bytes))


def _fingerprint(config: ShardConfig, checkpoint: Checkpoint, content: bytes) -> str:
    model, text = checkpoint.model, checkpoint.text
    shape = model if isinstance(model, ModelSpec) else checkpoint.config
    settings = (shape, checkpoint.dtype, bool(config.quantize), text.eos_ids, text.chat_template)
    return hashlib.sha256(repr(settings).encode() + content).hexdigest()[:32]
