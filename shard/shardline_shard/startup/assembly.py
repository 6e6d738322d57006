"""From settings to an engine that has checked itself. Importing this module imports torch."""

import logging
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.host import return_freed_memory
from shardline_shard.base.phases import Phase
from shardline_shard.base.plan import Step
from shardline_shard.base.versions import Drop, Load, Loaded, Version
from shardline_shard.checkpoint.digest import WeightFiles
from shardline_shard.checkpoint.inspection import Checkpoint, inspect
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record, size_text
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.backend import Device, Loading
from shardline_shard.executors.gpu.precision import lacks_bfloat16, without_bfloat16
from shardline_shard.model.lora.changes import leans_on_base
from shardline_shard.model.spec import ModelSpec
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.detokenizer import Vocabulary
from shardline_shard.sampling.grammar import Grammars
from shardline_shard.startup.loaded import LoadedModel
from shardline_shard.startup.selfcheck.adapters import AdapterChecks
from shardline_shard.startup.selfcheck.verdict import Subject, Verdict, check
from shardline_shard.startup.staging import Found, Stager, adapter_id, weights_id
from shardline_shard.startup.updating import Updater
from shardline_shard.startup.versions import Versions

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
    found, adapter_files, versions = _find(config, group, record)
    checkpoint, reader = found.checkpoint, found.reader()
    for decision in record:
        log.log(logging.WARNING if decision.topic == "warning" else logging.INFO, "  %s", decision)

    enter(Phase.LOADING, f"{size_text(checkpoint.weight_bytes * config.num_parts)} of weights")
    text, tokenizer_json = checkpoint.text, checkpoint.text.tokenizer.to_str()
    grammars = Grammars(tokenizer_json, checkpoint.vocab_size, text.eos_ids)
    device = _load_device(config, checkpoint, reader, group, enter)
    for files in (found.files, adapter_files):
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
    subject = Subject(config, checkpoint, versions.served.fingerprint, reader, engine)
    verdict, checks = examine(subject), AdapterChecks()
    for adapter in checkpoint.adapters:
        if own := checks.check(subject, adapter, adapter.name):
            value = f"{adapter.name} is {own.level.value}: {own.detail}"
            record.note("adapter check", value, "the probes")
            log.info("  %s", record[-1])
            enter(Phase.CHECKING, "the adapters")  # so that each has the phase's whole deadline
    return_freed_memory()
    source = "--skip-self-check" if config.skip_self_check else "the probes"
    record.note("self-check", f"{verdict.level.value}: {verdict.detail}", source)
    log.info("  %s", record[-1])
    log.info("  The weights are version %s", found.id)

    updater, model = None, checkpoint.model
    if config.update_root:
        stager = Stager(config, 0, found, device)
        updater = Updater(versions, stager, group, subject, checks)
    return LoadedModel(
        engine=engine,
        tokenizer_json=tokenizer_json.encode(),
        id=config.model_id,
        sha=checkpoint.folder.sha,
        pipeline_tag=checkpoint.folder.pipeline_tag,
        shape=f"{len(model.layers)} x {model.hidden_size}" if isinstance(model, ModelSpec) else "",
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
        versions=versions,
        updater=updater,
    )


def load_share(
    config: ShardConfig, group: Group, answer: Callable[[Loaded], object] = lambda _: None
) -> Callable[[Step | Load | Drop], object]:
    """What `load_model` is to rank 0, for each other rank. Returns what carries out an order."""
    found, adapter_files, _ = _find(config, group, Record())
    device = _load_device(config, found.checkpoint, found.reader(), group, lambda *_: None)
    for files in (found.files, adapter_files):
        files.require_unchanged()
    follow, rank, aside = device.follow, group.share.rank, ThreadPoolExecutor(1, "updates")
    assert follow is not None
    stager = Stager(config, rank, found, device)

    def update(order: Load | Drop) -> None:
        if isinstance(order, Drop):
            stager.drop(order.key)
            return_freed_memory()
            return
        try:
            stager.load(order, new := stager.find(order, Record()))
            answer(Loaded(order.key, rank, new.id))
        except Exception as error:
            answer(Loaded(order.key, rank, refusal=str(error) or repr(error)))

    return lambda order: follow(order) if isinstance(order, Step) else aside.submit(update, order)


def _find(config: ShardConfig, group: Group, record: Record) -> tuple[Found, WeightFiles, Versions]:
    """The checkpoint, its adapters' files, and the versions, which all ranks agree on."""
    if config.kind.module == "static.xla" and find_spec("torch_xla"):
        import_module("shardline_shard.executors.static.xla").set_variables(
            config.device, config.num_parts
        )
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

    files = WeightFiles(checkpoint.tensors)
    adapter_files = WeightFiles(*(adapter.stored for adapter in checkpoint.adapters))
    digest = files.digest(config.cache_dir) if downloads else bytes(16)
    halves = [group.exchange(half)[own_ranks[0]] for half in struct.unpack_from("<2q", digest)]
    weights = Version(weights_id(config, checkpoint, struct.pack("<2q", *halves)), "")
    adapters = {
        each.name: Version(
            adapter_id(config, each),
            each.name,
            is_adapter=True,
            only_with=weights.id if leans_on_base(each.changes) else None,
        )
        for each in checkpoint.adapters
    }
    versions = Versions(config.model_id, weights, adapters)
    number = int(versions.served.fingerprint[:15], 16)
    group.require_agreement(number, "model, adapter, --dtype or --quantize")
    return Found(checkpoint, files, weights.id), adapter_files, versions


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
    chooser = Chooser(checkpoint.vocab_size, text.tokenizer.get_vocab().values(), text.eos_ids)
    return load(Loading(config, checkpoint, reader, group, chooser, enter))
