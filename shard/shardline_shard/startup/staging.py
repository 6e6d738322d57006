"""Load another version of the weights, or an adapter, on one rank of a shard that is serving."""

import hashlib
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.versions import ID_LENGTH, Load
from shardline_shard.checkpoint import adapter, choosable
from shardline_shard.checkpoint.choosable import Choosable, blaming_adapter
from shardline_shard.checkpoint.digest import WeightFiles
from shardline_shard.checkpoint.folder import ConfinedFolder, Folder
from shardline_shard.checkpoint.inspection import Checkpoint, inspect_successor
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.unmapped import MAY_MAP
from shardline_shard.executors.backend import Device
from shardline_shard.model.spec import ModelSpec

log = logging.getLogger(__name__)

FLAG = "--update-root"
BASE_CHANGED = (
    "has changed since the shard loaded it, and an adapter is checked against its base's files. "
    "Update the weights first."
)


@dataclass(frozen=True)
class Found:
    """With an adapter, `checkpoint` is its base."""

    checkpoint: Checkpoint
    files: WeightFiles
    id: str = ""  # on the first rank of a host
    adapter: Choosable | None = None

    def reader(self) -> Reader:
        return Reader(self.checkpoint.tensors, getattr(torch, self.checkpoint.dtype))


def weights_id(config: ShardConfig, checkpoint: Checkpoint, digest: bytes) -> str:
    model, text = checkpoint.model, checkpoint.text
    shape = model if isinstance(model, ModelSpec) else checkpoint.config
    chat = text.chat_template, sorted(text.special_tokens.items()), text.sampling_defaults
    dtypes = checkpoint.dtype + (config.kv_cache_dtype or "")
    settings = shape, dtypes, config.int8, text.eos_ids, chat
    return _id(repr((settings, digest[:16])) + text.tokenizer.to_str())


def adapter_id(config: ShardConfig, own: Choosable) -> str:
    return _id(repr((own.options, WeightFiles(own.stored).digest(config.cache_dir))))


class Stager:
    """One thread uses it."""

    def __init__(self, config: ShardConfig, rank: int, started: Found, device: Device) -> None:
        assert device.holdings
        self._config, self._holdings = config, device.holdings
        self._enter_thread = device.enter_thread
        self._is_hosts_first = rank == config.ranks_of(config.node_rank)[0]
        self._weights = {"": started}  # by key
        self._copies: dict[str, Path] = {}  # of adapters' files, by key

    def find(self, order: Load, record: Record) -> Found:
        """Reads no more than it takes to name it. Raises Refusal."""
        MAY_MAP.set(False)  # on this thread, from now on
        config, base = self._config, self._weights[order.base_key]
        if not config.update_root:
            raise Refusal(f"It was started without {FLAG}.")
        copy = self._place_for(order.expected_id) if order.is_adapter else None
        is_kept = copy and copy.is_dir()
        folder = (
            Folder(copy) if copy and is_kept else ConfinedFolder(order.path, config.update_root)
        )
        if order.is_adapter:
            found = self._find_adapter(order.path, folder, base, record)
        else:
            checkpoint = inspect_successor(folder, base.checkpoint, config, record)
            found = Found(checkpoint, files := WeightFiles(checkpoint.tensors))
            if self._is_hosts_first:
                digest = files.digest(config.cache_dir)
                found = replace(found, id=weights_id(config, checkpoint, digest))
        if found.id and order.expected_id not in ("", found.id):
            raise Refusal(
                f"{order.path} has been overwritten: it holds version {found.id}, and not "
                f"{order.expected_id}."
            )
        return found

    def load(self, order: Load, found: Found) -> None:
        self._enter_thread()
        if found.adapter:
            self._holdings.add_adapter(order.key, found.adapter, found.reader())
            if not order.expected_id:  # or the copy is what it was loaded from
                self._keep_copy(order.key, found.id, found.adapter)
        else:
            if order.key not in self._weights:  # otherwise it only has other files now
                self._holdings.add_weights(order.key, found.checkpoint, found.reader())
            self._weights[order.key] = found
        found.files.require_unchanged()

    def drop(self, key: str) -> None:
        self._holdings.drop(key)
        self._weights.pop(key, None)
        if (copy := self._copies.pop(key, None)) and copy not in self._copies.values():
            shutil.rmtree(copy, ignore_errors=True)

    def _find_adapter(self, name: str, folder: Folder, base: Found, record: Record) -> Found:
        config, checkpoint = self._config, base.checkpoint
        assert isinstance(checkpoint.model, ModelSpec)
        with blaming_adapter(name, FLAG):
            base.files.require_unchanged(BASE_CHANGED)
            read = {name: choosable.read(name, folder, checkpoint.text, record)}
        [own] = choosable.fit(
            read, checkpoint.model, checkpoint.tensors, config, checkpoint.dtype, record, FLAG
        )
        files = WeightFiles(own.stored)
        return Found(checkpoint, files, adapter_id(config, own) * self._is_hosts_first, own)

    def _place_for(self, version_id: str) -> Path | None:
        is_id = version_id.isalnum() and len(version_id) == ID_LENGTH
        return Path(own, version_id) if is_id and (own := self._config.keep_folder) else None

    def _keep_copy(self, key: str, version_id: str, own: Choosable) -> None:
        """So a shard that restarts has it, though training has overwritten the folder."""
        if not (copy := self._place_for(version_id)):
            return
        self._copies[key], part = copy, copy.with_suffix(f".{key}")
        try:
            if not copy.is_dir():
                part.mkdir(parents=True)
                weights = next(iter(own.stored.values())).path
                for file in (weights, weights.with_name(adapter.CONFIG_FILE)):
                    shutil.copyfile(file, part / file.name)
                part.rename(copy)
        except OSError as error:
            shutil.rmtree(part, ignore_errors=True)
            if not copy.is_dir():  # or another replica was quicker
                log.warning("No copy of %r is kept for a restart: %s", own.name, error)


def _id(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:ID_LENGTH]
