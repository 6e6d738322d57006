"""Check the adapters that a request may choose, against transformers on their merged weights."""

from dataclasses import replace

from shardline_shard.checkpoint.choosable import Choosable, blaming_adapter
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.model.lora.changes import Correction
from shardline_shard.startup.selfcheck.verdict import Subject, Verdict, check


class AdapterChecks:
    """A comparison reads the whole model again, so one adapter stands for all that are built like
    it. The others need only give one finite token."""

    def __init__(self) -> None:
        self._builds: set[frozenset[object]] = set()

    def check(self, base: Subject, adapter: Choosable, key: str) -> Verdict | None:
        """None unless it was compared. Raises Refusal."""
        is_skipped = base.config.skip_self_check or _build(adapter) in self._builds
        subject = replace(
            base,
            config=replace(base.config, skip_self_check=is_skipped),
            checkpoint=replace(base.checkpoint, tensors=adapter.tensors),
            fingerprint=f"{base.fingerprint} {adapter.name}",
            reader=Reader(adapter.tensors, base.reader.dtype),
            adapter=key,
        )
        with blaming_adapter(adapter.name, adapter.flag):
            verdict = check(subject)
        self._builds.add(_build(adapter))
        return None if is_skipped else verdict


def _build(adapter: Choosable) -> frozenset[object]:
    """What decides the code that runs: which roles change and how, in any layer, at any rank."""
    return frozenset(
        (name.rpartition(".")[2], isinstance(c, Correction) and (c.has_gain, c.has_offset))
        for name, c in adapter.changes.items()
    )
