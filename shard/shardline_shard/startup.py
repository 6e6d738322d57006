"""From settings to an engine that has checked itself. Importing this module imports torch."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardline_shard.checkpoint.foreign import ForeignModel
from shardline_shard.checkpoint.inspection import Checkpoint, inspect
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record, size_text
from shardline_shard.config import ShardConfig
from shardline_shard.devices import transformers_executor
from shardline_shard.devices.executor import DecoderExecutor
from shardline_shard.devices.host import free_memory_bytes, return_freed_memory
from shardline_shard.devices.select import select_ops, set_threads
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.limits import Limits, derive_limits
from shardline_shard.engine.plan import Capabilities, Executor
from shardline_shard.errors import Refusal
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.spec import ModelSpec
from shardline_shard.model.weights import Weights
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
    executor: Executor
    capabilities: Capabilities
    limits: Limits
    block_bytes: int
    decoder: Decoder[Any, Any, Any] | None = None


def load_model(config: ShardConfig, enter: Callable[[Phase, str], None]) -> LoadedModel:
    """Call this on the thread that will step the engine. `enter` is told of each phase."""
    enter(Phase.DOWNLOADING, f"finding {config.model_id}")
    record = Record()
    checkpoint = inspect(config, record, download=True)
    for decision in record:
        log.log(logging.WARNING if decision.topic == "warning" else logging.INFO, "  %s", decision)

    size, text = size_text(checkpoint.weight_bytes), checkpoint.text
    enter(Phase.LOADING, f"{size} of weights")
    if checkpoint.weight_bytes > (free := free_memory_bytes()):
        raise Refusal(
            f"The weights need {size}, but {size_text(free)} of memory is free. Give the shard "
            "more memory, or use a smaller --dtype or --quantize int8."
        )
    threads = set_threads()
    reader = Reader(checkpoint.tensors, getattr(torch, checkpoint.dtype))
    answerer = Answerer(checkpoint.vocab_size, text.tokenizer.get_vocab().values())
    if isinstance(model := checkpoint.model, ModelSpec):
        device = _load_decoder(config, model, reader, answerer)
    else:
        device = _load_foreign(config, model, reader, answerer)
    limits, device_name = device.limits, f"cpu ({device.name}, {threads} threads)"
    vocabulary = Vocabulary(text.tokenizer, text.eos_ids)
    engine = Engine(device.executor, device.capabilities, limits, vocabulary)

    kv_size = size_text(limits.num_blocks * device.block_bytes)
    enter(
        Phase.CHECKING,
        f"on {device_name}, with KV for {limits.max_batch_total_tokens} tokens (up to {kv_size})",
    )
    tokenizer_json = text.tokenizer.to_str().encode()
    fingerprint = _fingerprint(config, checkpoint, reader.digest() + tokenizer_json)
    verdict = check(Subject(config, checkpoint, fingerprint, reader, engine, device.decoder))
    return_freed_memory()
    source = "--skip-self-check" if config.skip_self_check else "the probes"
    record.note("self-check", f"{verdict.level.value}: {verdict.detail}", source)
    log.info("  %s", record[-1])

    return LoadedModel(
        engine=engine,
        tokenizer_json=tokenizer_json,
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


def _load_decoder(
    config: ShardConfig, spec: ModelSpec, reader: Reader, answerer: Answerer
) -> _Device:
    if not spec.tied_head and reader.are_equal(*end_names(spec)):
        spec = replace(spec, tied_head=True)  # stored twice, but held once
    ops = select_ops(config, reader.dtype)
    weights = Weights(spec, ops, reader)
    reader.close()
    block_bytes = sum(ops.block_bytes(layer.attention) for layer in spec.layers)
    limits = _limits(config, spec.context_length, ops.block_size, block_bytes)
    decoder = Decoder(spec, ops, weights, limits.num_blocks)
    capabilities = Capabilities(
        config.prefill_chunking, config.prefix_caching, ops.batch_invariant, spec.kv_variant
    )
    executor = DecoderExecutor(decoder, answerer)
    return _Device(ops.name, executor, capabilities, limits, block_bytes, decoder)


def _load_foreign(
    config: ShardConfig, model: ForeignModel, reader: Reader, answerer: Answerer
) -> _Device:
    loaded = model.load(reader.tensors, lambda name: reader.whole(name, reader.dtype), reader.dtype)
    reader.close()
    executor = transformers_executor.TransformersExecutor(loaded, answerer)
    block_bytes = executor.block_bytes()
    limits = _limits(config, model.context_length, transformers_executor.BLOCK_SIZE, block_bytes)
    return _Device(
        "transformers", executor, transformers_executor.CAPABILITIES, limits, block_bytes
    )


def _limits(config: ShardConfig, context_length: int, block_size: int, block_bytes: int) -> Limits:
    """Called once the weights are in memory, when what is left is known."""
    return_freed_memory()
    affordable = int(free_memory_bytes() * KV_SHARE_OF_FREE_MEMORY) // block_bytes
    return derive_limits(config, context_length, block_size, affordable)


def _fingerprint(config: ShardConfig, checkpoint: Checkpoint, content: bytes) -> str:
    model, text = checkpoint.model, checkpoint.text
    shape = model if isinstance(model, ModelSpec) else checkpoint.config
    settings = (shape, checkpoint.dtype, bool(config.quantize), text.eos_ids, text.chat_template)
    return hashlib.sha256(repr(settings).encode() + content).hexdigest()[:32]
