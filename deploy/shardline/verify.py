"""`shardline verify`: run the conformance checks on this host's devices, and print a report."""

import asyncio
import os
import platform
import textwrap
from dataclasses import fields
from typing import TYPE_CHECKING

from shardline.hardware.libraries import installed_version
from shardline.layout import Layout
from shardline.report import LIBRARIES
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.phases import Phase, SelfCheck
from shardline_shard.service.errand import Interrupted, run_errand
from shardline_shard.service.lifecycle import Enter
from shardline_shard.startup.loaded import LoadedModel

if TYPE_CHECKING:
    from shardline_shard.base.group import Group
    from shardline_shard.startup.conformance.checks import Result

# They say where things are, which helps nobody else, and an address may hold a password.
UNREPORTED = ("model_id", "cache_dir", "huggingface_hub_cache", "master_addr", "otlp_endpoint")


async def verify(layout: Layout, stop: asyncio.Event) -> None:
    """The report is printed whatever happens. Raises if anything failed."""
    report = Report(layout, stop)
    try:
        await run_errand(layout.config, stop, report.fill)
    except BaseException as error:
        report.error = error
        raise
    finally:
        print(report, flush=True)
    if failed := [result.name for result in report.results if not result.passed]:
        raise Refusal(f"Verification failed: {', '.join(failed)}.")


class Report:
    def __init__(self, layout: Layout, stop: asyncio.Event) -> None:
        config = layout.config
        versions = (f"{name} {v}" for name in LIBRARIES if (v := installed_version(name)))
        changed = (
            f"{field.name}={value}"
            for field in fields(config)
            if field.repr and field.name not in UNREPORTED
            if (value := getattr(config, field.name)) != field.default
        )
        cpus = len(os.sched_getaffinity(0))
        self.facts = {
            "host": f"{platform.platform()}, {cpus} CPUs, Python {platform.python_version()}",
            "libraries": ", ".join(versions),
            "layout": layout.summary,
            "variables": " ".join(map("=".join, layout.variables[0].items())),
            "settings": " ".join(changed),
            "model": config.model_id,
        }
        self.results: list[Result] = []
        self.error: BaseException | None = None
        self._stop = stop
        self._last_step = "starting"

    def fill(self, config: ShardConfig, enter: Enter, group: "Group") -> LoadedModel:
        """Load the model, with the checks in place of the self-check."""
        from shardline_shard.startup.assembly import load_model
        from shardline_shard.startup.conformance.checks import Checks
        from shardline_shard.startup.selfcheck.verdict import Subject, Verdict

        def note(phase: Phase, detail: str) -> None:
            if phase is Phase.CHECKING:
                self.facts.setdefault("device", detail.removeprefix("on "))
            self._last_step = f"{phase.name.lower()} ({detail})"
            enter(phase, detail)

        def examine(subject: Subject) -> Verdict:
            checkpoint, limits = subject.checkpoint, subject.engine.limits
            revision = f" at {checkpoint.folder.sha}" * bool(checkpoint.folder.sha)
            self.facts["model"] += (
                f"{revision}, {checkpoint.config['model_type']}, {checkpoint.dtype}"
            )
            self.facts["limits"] = " ".join(f"{k}={v}" for k, v in vars(limits).items())
            for result in Checks(subject, lambda detail: note(Phase.CHECKING, detail)).run():
                if self._stop.is_set():  # the ranks are being ended under the checks
                    raise Interrupted
                self.results.append(result)  # one by one, since the next may lose the device
            return Verdict(SelfCheck.SKIPPED, "the conformance checks ran in its place")

        return load_model(config, note, group, examine)

    def __str__(self) -> str:
        rows = [(name, fact) for name, fact in self.facts.items() if fact]
        rows += [(f"{'pass' if r.passed else 'FAIL'} {r.name}", r.detail) for r in self.results]
        outcome = "PASSED"
        if isinstance(self.error, Interrupted):
            outcome = "INTERRUPTED"
            rows.append(("stopped", f"while {self._last_step}. The other checks did not run."))
        elif self.error is not None:
            cause = str(self.error) if isinstance(self.error, Refusal) else repr(self.error)
            rows.append(("FAIL", f"while {self._last_step}: {cause}"))
        if any(name.startswith("FAIL") for name, _ in rows):
            outcome = "FAILED"
        lines = (
            textwrap.fill(
                text,
                100,
                initial_indent=f"{name:<25}",
                subsequent_indent=" " * 25,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for name, text in rows
        )
        return "\n".join(["```text", f"shardline verify: {outcome}", *lines, "```"])
