"""Check the adapters that a request may choose, against transformers on their merged weights."""

from collections.abc import Iterator
from dataclasses import replace

from shardline_shard.checkpoint.choosable import Choosable, blaming_adapter
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.model.lora.changes import Correction
from shardline_shard.startup.selfcheck.verdict import Subject, Verdict, check


def check_adapters(base: Subject) -> Iterator[tuple[str, Verdict]]:
    """The verdicts of those that are compared. The others need only give one finite token.

    A comparison reads the whole model again, so one adapter stands for all that are built like it.
    """
    builds = set()
    for adapter in base.checkpoint.adapters:
        is_skipped = base.config.skip_self_check or _build(adapter) in builds
        builds.add(_build(adapter))
        subject = replace(
            base,
            config=replace(base.config, skip_self_check=is_skipped),
            checkpoint=replace(base.checkpoint, tensors=adapter.tensors),
            fingerprint=f"{base.fingerprint} {adapter.name}",
            reader=Reader(adapter.tensors, base.reader.dtype),
            adapter=adapter.name,
        )
        with blaming_adapter(adapter.name):
            verdict = check(subject)
        if not is_skipped:
            yield adapter.name, verdict


def _build(adapter: Choosable) -> frozenset[object]:
    """What decides the code that runs: which roles change and how, in any layer, at any rank."""
    return frozenset(
        (name.rpartition(".")[2], isinstance(c, Correction) and (c.has_gain, c.has_offset))
        for name, c in adapter.changes.items()
    )
