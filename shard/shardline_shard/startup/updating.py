"""Rank 0's part in an update: have every rank load it, check it, and drop it in the end."""

import gc
import logging
import secrets
import weakref
from collections import deque
from dataclasses import replace

from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.host import free_memory_bytes, return_freed_memory
from shardline_shard.base.versions import Drop, Load, Version
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.model.lora.changes import leans_on_base
from shardline_shard.startup.selfcheck.adapters import AdapterChecks
from shardline_shard.startup.selfcheck.guest import as_guest
from shardline_shard.startup.selfcheck.verdict import Subject, check
from shardline_shard.startup.staging import Found, Stager
from shardline_shard.startup.versions import Versions

log = logging.getLogger(__name__)


class Updater:
    """One thread uses it, and not the one that steps."""

    def __init__(
        self,
        versions: Versions,
        stager: Stager,
        group: Group,
        subject: Subject,
        checks: AdapterChecks,
    ) -> None:
        self._versions, self._stager, self._group = versions, stager, group
        self._subject, self._checks = subject, checks
        self._unused = deque[str]()  # keys. The collector may add one in any thread
        for version in filter(None, map(versions.find, versions.usable)):
            weakref.finalize(version, self._unused.append, version.key)

    def stage(self, path: str, is_adapter: bool, expected_id: str) -> str:
        """Returns the version's id. Raises Refusal, and then all goes on as before."""
        versions, config, record = self._versions, self._subject.config, Record()
        [base] = versions.choose("", "", "")
        if self._held(expected_id, is_adapter):
            return expected_id
        order = Load(secrets.token_hex(8), path, is_adapter, base.key, expected_id)
        found = self._stager.find(order, record)
        if not (is_adapter or expected_id or found.id == base.id):
            self._require_none_leans()
        if held := self._held(found.id, is_adapter):
            if not is_adapter:  # adapters are checked against these files from now on
                self._load_everywhere(Load(held.key, path, False, base.key, found.id), found)
            return found.id
        if not is_adapter:
            # The KV cache of a CPU takes its memory only as it fills, so some of this is its.
            size = found.checkpoint.weight_bytes * config.num_parts * config.replicas
            versions.let_go(spare_weights=int(free_memory_bytes() > 4 * size))
            gc.collect()
            self.tidy()

        leans = found.adapter and leans_on_base(found.adapter.changes)
        version = Version(found.id, order.key, is_adapter, base.id if leans else None)
        weakref.finalize(version, self._unused.append, version.key)
        self._load_everywhere(order, found)
        verdict = self._check(found, (base, version) if is_adapter else (version,))
        found.files.require_unchanged()
        versions.add(version)
        for decision in record:
            log.log(
                logging.WARNING if decision.topic == "warning" else logging.DEBUG, "%s", decision
            )
        log.info("Staged %r as version %s: %s", path, version.id, verdict)
        return version.id

    def tidy(self) -> None:
        """A request keeps its versions alive until the device is done with it."""
        self._versions.let_go()
        if self._unused:
            while self._unused:
                self._group.announce(Drop(key := self._unused.popleft()))
                self._stager.drop(key)
            return_freed_memory()

    def _held(self, version_id: str, is_adapter: bool) -> Version | None:
        held = self._versions.find(version_id) if version_id in self._versions.usable else None
        return held if held and held.is_adapter == is_adapter else None

    def _require_none_leans(self) -> None:
        held = ((n, self._versions.find(own)) for n, own in self._versions.served.adapters.items())
        if names := [name for name, version in held if version and version.only_with]:
            raise Refusal(
                f"Parts of the adapters {some(names)} (DoRA, biases or whole modules) come from "
                "the weights in use. Unload them, update the weights, and load them again."
            )

    def _load_everywhere(self, order: Load, found: Found) -> None:
        self._group.announce(order)
        try:
            self._stager.load(order, found)
        finally:
            answers = self._group.answers_to(order)
        for answer in answers:
            if answer.refusal or answer.id not in ("", found.id):
                cause = answer.refusal or f"{order.path} holds other files than on rank 0."
                raise Refusal(f"On rank {answer.rank}: {cause}")

    def _check(self, found: Found, versions: tuple[Version, ...]) -> str:
        with as_guest(self._subject.engine, versions) as (engine, rest):
            subject = replace(
                self._subject,
                checkpoint=found.checkpoint,
                fingerprint=" ".join(each.id for each in versions),
                reader=found.reader(),
                engine=engine,
                after_probes=rest,
            )
            if found.adapter:
                verdict = self._checks.check(subject, found.adapter, versions[-1].key)
            else:
                verdict = check(subject)
        return f"{verdict.level.value}, {verdict.detail}" if verdict else "it gives finite logits"
