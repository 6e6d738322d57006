"""Find the adapters of --lora-adapters, and work out what each changes in the base model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import msgspec

from shardline_shard.base.config import MOST_LORA_RANK, ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint import adapter, matching, names
from shardline_shard.checkpoint.adapter import Adapter, Options
from shardline_shard.checkpoint.entries import FLOAT_BYTES, Entry, Merged, Stored, Tensors
from shardline_shard.checkpoint.folder import Folder, user_path
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.record import Record, blaming, size_text, some
from shardline_shard.checkpoint.tokenizer import TextFormat, own_text_parts
from shardline_shard.checkpoint.weight_files import hint
from shardline_shard.model.layout import Form, Weight
from shardline_shard.model.lora.changes import (
    LOOKED_UP,
    Changes,
    Copy,
    Correction,
    Room,
    copies_bytes,
    room_bytes,
    set_aside,
    untied_table,
    widened,
)
from shardline_shard.model.spec import ModelSpec

FLAG = "--lora-adapters"
MERGE_INSTEAD = (
    "To serve an adapter merged, give it as --model-id, or merge it with PEFT's merge_and_unload."
)


@dataclass(frozen=True)
class Listed:
    """One item of the flag."""

    name: str
    location: str  # a Hub id or a folder
    revision: str | None = None


@dataclass(frozen=True)
class Choosable:
    """An adapter that a request may choose."""

    name: str
    options: Options  # without those that only say where its base is
    stored: Mapping[str, Stored]
    tensors: Tensors  # the whole model's, as if it were merged
    changes: Changes
    flag: str = FLAG  # that it came by


def blaming_adapter(name: str, flag: str = FLAG) -> AbstractContextManager[None]:
    return blaming(f"The adapter {name!r} of {flag}")


def parse(items: Sequence[str], model_id: str) -> list[Listed]:
    listed: dict[str, Listed] = {}
    for item in items:
        own = _parse_one(item)
        if own.name in (model_id, "tgi"):
            raise Refusal(
                f"{FLAG}: in a request, {own.name!r} means the base model. Give the adapter "
                "another name, as name=path."
            )
        if listed.setdefault(own.name, own) != own:
            raise Refusal(
                f"{FLAG} has two adapters named {own.name!r}. Name each, as name=path or "
                "name=id@revision."
            )
    return list(listed.values())


def _parse_one(item: str) -> Listed:
    def is_folder(text: str) -> bool:  # whose name may hold = or @, as a sweep's runs do
        try:
            return user_path(text).is_dir()
        except Refusal:
            return False

    is_named = "=" in item and not is_folder(item)
    name, rest = (part.strip() for part in item.split("=", 1)) if is_named else ("", item.strip())
    has_revision = "@" in rest and not is_folder(rest)
    location, revision = rest.rsplit("@", 1) if has_revision else (rest, None)
    if not location or revision == "" or (is_named and not name):
        raise Refusal(f"{FLAG} has {item!r}, which is not id, id@revision or name=path.")
    return Listed(name or location, location, revision)


def find(
    config: ShardConfig, text: TextFormat, record: Record, *, download: bool
) -> dict[str, Adapter]:
    """All that needs no weights, the base's least of all."""
    found = {}
    for each in parse(config.lora_adapters, config.model_id):
        with blaming_adapter(each.name):
            folder = locate(
                each.location, each.revision, config, record, download=download, is_adapter=True
            )
            found[each.name] = read(each.name, folder, text, record)
    return found


def read(name: str, folder: Folder, text: TextFormat, record: Record) -> Adapter:
    if adapter.CONFIG_FILE not in folder.names:
        remedy = hint(folder, "give an adapter that was saved with PEFT's save_pretrained")
        raise Refusal(f"{folder} has no {adapter.CONFIG_FILE}. {remedy}")
    found = Adapter.read(folder)
    if parts := own_text_parts(folder, text):
        value = f"the adapter {name} has its own {' and '.join(parts)}"
        record.note("warning", f"{value}, but the base model's serve for it", folder)
    return found


def fit(
    found: Mapping[str, Adapter],
    spec: ModelSpec,
    base: Tensors,
    config: ShardConfig,
    dtype: str,
    record: Record,
    flag: str = FLAG,
) -> Iterator[Choosable]:
    table = untied_table(spec, Share(0, config.num_parts))
    for name, lora in found.items():
        with blaming_adapter(name, flag):
            stored = {names.usual_name(n, spec.family): t for n, t in lora.stored().items()}
            tensors = adapter.merge(base, stored, lora.options, Record(), spec.family)
            changes = _changes(spec, table, base, tensors)
            _require_support(changes, table, config)
        size = own_bytes(changes, table, config, dtype)
        value = f"{name}: {_describe(changes, table)}; {size_text(size)}"
        if trained_on := lora.options.base_model_name_or_path:
            value += f"; trained on {trained_on}"
        sha = lora.folder.sha
        record.note("adapter", value, f"{lora.folder} at {sha}" if sha else lora.folder)
        options = msgspec.structs.replace(lora.options, base_model_name_or_path="", revision=None)
        yield Choosable(name, options, stored, tensors, changes, flag)


def first_room(adapters: Sequence[Choosable], spec: ModelSpec, config: ShardConfig) -> Room:
    """What the slots hold at the start. With static shapes it is all that they ever will."""
    kind, table = config.kind, untied_table(spec, Share(0, config.num_parts))
    rank = config.update_root and kind.lora_rank and (config.max_lora_rank or kind.lora_rank)
    room = set_aside(table, rank or 0, has_gains=kind.static_shapes)
    return widened(room, (each.changes for each in adapters))


def loaded_bytes(
    adapters: Sequence[Choosable], spec: ModelSpec, config: ShardConfig, dtype: str
) -> int:
    """On each device."""
    if not config.num_lora_slots:
        return 0
    table, size = untied_table(spec, Share(0, config.num_parts)), FLOAT_BYTES[dtype]
    slots = room_bytes(first_room(adapters, spec, config), config.num_lora_slots, table, size)
    return slots + sum(copies_bytes(each.changes, table, size, config.int8) for each in adapters)


def own_bytes(
    changes: Changes, table: Mapping[str, Weight], config: ShardConfig, dtype: str
) -> int:
    """Of one adapter alone, on each rank."""
    size = FLOAT_BYTES[dtype]
    factors = room_bytes(widened({}, [changes]), 1, table, size)
    return factors + copies_bytes(changes, table, size, config.int8)


def _require_support(changes: Changes, table: Mapping[str, Weight], config: ShardConfig) -> None:
    for name, change in changes.items():
        module = next(iter(table[name].modules))
        if config.kind.static_shapes and (isinstance(change, Copy) or table[name].stacked):
            what = "its own copy of" if isinstance(change, Copy) else "LoRA on experts, such as"
            raise Refusal(
                f"It has {what} {module}, which the graphs of --device {config.device} cannot "
                f"choose for each request. {MERGE_INSTEAD}"
            )
        rank = max(change.lora_ranks.values(), default=0) if isinstance(change, Correction) else 0
        if rank > (most := config.max_lora_rank or MOST_LORA_RANK):
            raise Refusal(f"Its rank is {rank}, and --max-lora-rank is {most}. Raise that.")


def _changes(
    spec: ModelSpec, table: Mapping[str, Weight], base: Tensors, tensors: Tensors
) -> Changes:
    embedding, head = matching.end_names(spec)
    changes: dict[str, Copy | Correction] = {}
    for name, weight in table.items():
        changed = {key: tensors[key] for key, _ in weight.stored_shapes()}
        changed = {key: entry for key, entry in changed.items() if entry != base[key]}
        for key, entry in changed.items():
            _check(entry, base[key], is_end=key in (embedding, head))
        if not changed:
            continue
        # An op that mixes tokens applies these, to all of a step's rows alike.
        if weight.form in (Form.VECTOR, Form.WIDE_NORM) or name.endswith(
            ("query_norm", "key_norm")
        ):
            raise Refusal(
                f"Its modules_to_save changes {next(iter(changed))}, which cannot differ between "
                f"requests. {MERGE_INSTEAD}"
            )
        if name == "head" and tensors[head] == tensors[embedding]:
            changes[name] = Copy("embedding")
        elif name in LOOKED_UP or weight.by_head or weight.form is not Form.MATRIX:
            changes[name] = Copy(name)
        else:
            changes[name] = _correction(weight, changed, base) or Copy(name)
    return changes


def _check(entry: Entry, base: Entry, *, is_end: bool) -> None:
    if is_end and entry.shape != base.shape and entry.shape[1:] == base.shape[1:]:
        raise Refusal(
            f"It resizes the vocabulary from {base.shape[0]} to {entry.shape[0]} tokens, but all "
            f"requests share one. {MERGE_INSTEAD}"
        )
    matching.check_tensor(entry, base.shape)


def _correction(weight: Weight, changed: Mapping[str, Entry], base: Tensors) -> Correction | None:
    """None if some module's matrix is not the base's own plus LoRA."""
    lora_ranks, has_gain = {}, False
    for module in weight.modules:
        if entry := changed.get(key := f"{module}.weight"):
            if not isinstance(entry, Merged):
                return None
            if (entry.base, entry.transposed) != (base[key], weight.transposed):
                return None
            lora_ranks[module] = entry.down.shape[0]
            has_gain |= entry.magnitude is not None
    has_own_bias = len(changed) > len(lora_ranks)
    rank = max(sum(lora_ranks.get(module, 0) for module in dict(rows)) for rows in weight.entries)
    return Correction(lora_ranks, rank, has_gain, weight.has_bias and (has_gain or has_own_bias))


def _describe(changes: Changes, table: Mapping[str, Weight]) -> str:
    def short(modules: list[str]) -> str:
        return some(list(dict.fromkeys(module.rpartition(".")[2] for module in modules)), 8)

    corrections = [change for change in changes.values() if isinstance(change, Correction)]
    lora_ranks = {module: rank for each in corrections for module, rank in each.lora_ranks.items()}
    copies = [m for name, c in changes.items() if isinstance(c, Copy) for m in table[name].modules]
    parts = []
    if lora_ranks:
        method = "DoRA" if any(each.has_gain for each in corrections) else "LoRA"
        ranks = ", ".join(map(str, sorted(set(lora_ranks.values()))))
        parts.append(f"{method} of rank {ranks} on {short([*lora_ranks])}")
    if copies:
        parts.append(f"its own {short(copies)}")
    return "; ".join(parts) or ("its own biases" if changes else "it changes nothing for text")
