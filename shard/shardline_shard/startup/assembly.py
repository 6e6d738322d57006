"""From settings to an engine that has checked itself. Importing this module imports torch."""

import hashlib
import logging
import struct
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.host import return_freed_memory
from shardline_shard.base.phases import Phase
from shardline_shard.base.plan import Step
from shardline_shard.checkpoint.digest import WeightFiles
from shardline_shard.checkpoint.inspection import Checkpoint, inspect
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record, size_text
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.gpu.precision import lacks_bfloat16, without_bfloat16
from shardline_shard.model.spec import ModelSpec
from shardline_shard.sampling.answers import Answerer
from shardline_shard.sampling.detokenizer import Vocabulary
from shardline_shard.sampling.grammar import Grammars
from shardline_shard.startup.loaded import LoadedModel
from shardline_shard.startup.selfcheck.adapters import check_adapters
from shardline_shard.startup.selfcheck.verdict import Subject, Verdict, check

log = logging.getLogger(__name__)


def load_model(
    config: ShardConfig,
    enter: Callable[[Phase, str], None],
    group: Group,
    examine: Callable[[Subject], Verdict] = check,
) -> LoadedModel:
    """Call this on the thread that will step the engine. `enter` is told of each phase."""
    enter(Phase.DOWNLOADING, f"finding {config.model_id}")
    record = Record()
    checkpoint, reader, files, fingerprint = _find(config, group, record)
    for decision in record:
        log.log(logging.WARNING if decision.topic == "warning" else logging.INFO, "  %s", decision)

    enter(Phase.LOADING, f"{size_text(checkpoint.weight_bytes * config.num_parts)} of weights")
    text, tokenizer_json = checkpoint.text, checkpoint.text.tokenizer.to_str()
    grammars = Grammars(tokenizer_json, checkpoint.vocab_size, text.eos_ids)
    device = _load_device(config, checkpoint, reader, group, enter)
    files.require_unchanged()
    if config.speculate and not device.capabilities.checks_drafts:
        log.info("--speculate has nothing to do: this executor cannot take back a token.")
    limits, vocabulary = device.memory.limits, Vocabulary(text.tokenizer, text.eos_ids)
    engine = Engine(device.executor, device.capabilities, limits, vocabulary)

    kv_size = size_text(device.memory.state_bytes * config.num_parts)
    enter(
        Phase.CHECKING,
        f"on {device.name}, with KV for {limits.max_batch_total_tokens} tokens (up to {kv_size})",
    )
    subject = Subject(config, checkpoint, fingerprint, reader, engine)
    verdict = examine(subject)
    for name, own in check_adapters(subject):
        record.note("adapter check", f"{name} is {own.level.value}: {own.detail}", "the probes")
        log.info("  %s", record[-1])
        enter(Phase.CHECKING, "the adapters")  # so that each has the phase's whole deadline
    return_freed_memory()
    source = "--skip-self-check" if config.skip_self_check else "the probes"
    record.note("self-check", f"{verdict.level.value}: {verdict.detail}", source)
    log.info("  %s", record[-1])

    return LoadedModel(
        engine=engine,
        tokenizer_json=tokenizer_json.encode(),
        id=config.model_id,
        sha=checkpoint.folder.sha,
        pipeline_tag=checkpoint.folder.pipeline_tag,
        fingerprint=fingerprint,
        family=checkpoint.config["model_type"],
        dtype=checkpoint.dtype,
        device=device.name,
        vocab_size=checkpoint.vocab_size,
        chat_template=text.chat_template,
        special_tokens=text.special_tokens,
        decisions=record,
        self_check=verdict.level,
        grammars=grammars,
        sampling_defaults=text.sampling_defaults,
        adapters=[adapter.name for adapter in checkpoint.adapters],
    )


def load_share(config: ShardConfig, group: Group) -> Callable[[Step], None]:
    """What `load_model` is to rank 0, for each other rank. Returns what runs a step."""
    checkpoint, reader, files, _ = _find(config, group, Record())
    follow = _load_device(config, checkpoint, reader, group, lambda phase, detail: None).follow
    files.require_unchanged()
    assert follow is not None
    return follow


def _find(
    config: ShardConfig, group: Group, record: Record
) -> tuple[Checkpoint, Reader, WeightFiles, str]:
    """The checkpoint, a reader of it, its files and its fingerprint, which all ranks agree on."""
    needs_float16 = lacks_bfloat16(config, group)
    own_ranks = config.ranks_of(config.node_rank)
    downloads = group.share.rank == own_ranks[0]  # for its whole host, while the others wait
    if not downloads:
        group.exchange(0)
    checkpoint = inspect(config, record, download=True)
    if downloads:
        group.exchange(0)
    if needs_float16:
        checkpoint = without_bfloat16(checkpoint, record)

    reader = Reader(checkpoint.tensors, getattr(torch, checkpoint.dtype))
    adapters = sorted(checkpoint.adapters, key=lambda adapter: adapter.name)
    files = WeightFiles(checkpoint.tensors, *(adapter.stored for adapter in adapters))
    digest = files.digest(config.cache_dir) if downloads else bytes(16)
    halves = [group.exchange(half)[own_ranks[0]] for half in struct.unpack_from("<2q", digest)]
    fingerprint = _fingerprint(config, checkpoint, halves)
    group.require_agreement(int(fingerprint[:15], 16), "model, adapter, --dtype or --quantize")
    return checkpoint, reader, files, fingerprint


def _load_device(
    config: ShardConfig,
    checkpoint: Checkpoint,
    reader: Reader,
    group: Group,
    enter: Callable[[Phase, str], None],
) -> Device:
    config = replace(config, **checkpoint.defaults)
    is_ours = isinstance(checkpoint.model, ModelSpec)
    module = config.kind.module if is_ours else "foreign"
    load: Callable[[Loading], Device] = import_module(f"shardline_shard.executors.{module}").load
    text = checkpoint.text
    answerer = Answerer(checkpoint.vocab_size, text.tokenizer.get_vocab().values(), text.eos_ids)
    return load(Loading(config, checkpoint, reader, group, answerer, enter))


def _fingerprint(config: ShardConfig, checkpoint: Checkpoint, weights_digest: list[int]) -> str:
    model, text = checkpoint.model, checkpoint.text
    shape = model if isinstance(model, ModelSpec) else checkpoint.config
    adapters = sorted((each.name, each.options) for each in checkpoint.adapters)
    chat = text.chat_template, sorted(text.special_tokens.items()), text.sampling_defaults
    settings = (shape, checkpoint.dtype, config.int8, text.eos_ids, chat, adapters)
    content = repr((settings, weights_digest)) + text.tokenizer.to_str()
    return hashlib.sha256(content.encode()).hexdigest()[:32]
