"""Run neuronx-cc: with which flags, and how many at once. This imports no torch."""

import argparse
import logging
import os
import shlex
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from shardline_shard.base.errors import Refusal
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.workspace import Workspace
from shardline_shard.ranks.processes import explain_exit

log = logging.getLogger(__name__)

HOST_BYTES_PER_COMPILER = 16 * 2**30  # an allowance: AWS gives no figure
POLL_S = 0.05
REPORT_EVERY_S = 60
OUT_OF_MEMORY = "[F137]"  # how neuronx-cc says that one of its own programs was killed


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    log: Path


def user_flags() -> list[str]:
    """NEURON_CC_FLAGS, less those that AWS's own cache takes and the compiler would refuse."""
    parser = _parser()
    for flag in ("--cache_dir", "--log_level"):
        parser.add_argument(flag)
    parser.add_argument("--no_cache", "--retry_failed_compilation", action="store_true")
    return _parse(parser, os.environ.get("NEURON_CC_FLAGS", ""))[1]


def flags_for(bucket: Bucket) -> list[str]:
    """The user's take the place of ours. The levels are those of AWS's own models.

    Level 1 compiles a layer once and calls it, which is quick to build. A prefill hides the cost of
    those calls, and a decode step would not.
    """
    parser = _parser()
    parser.add_argument("-O", "--optlevel", default="2" if bucket.tokens == 1 else "1")
    parser.add_argument("--model-type", default="transformer")
    parser.add_argument("--auto-cast", default="none")  # or it computes in fewer bits than asked
    parser.add_argument("--target")
    own, others = _parse(parser, shlex.join(user_flags()))
    ours = f"-O{own.optlevel}", f"--model-type={own.model_type}", f"--auto-cast={own.auto_cast}"
    target = ["--target", own.target] if own.target else []  # the spelling that AWS looks for
    return [*ours, *target, *others]


def num_compilers(num_graphs: int, free_bytes: int, cores: int | None = None) -> int:
    """One is tried on any host, since a small model needs less than the allowance."""
    return max(1, min(num_graphs, cores or num_graphs, free_bytes // HOST_BYTES_PER_COMPILER))


def run_jobs(workspace: Workspace, jobs: Sequence[Job], most_at_once: int) -> Iterator[Job]:
    """Yields each as it succeeds. One that runs out of memory beside others is run again."""
    waiting, reported_at = deque(jobs), time.monotonic()
    running: dict[Popen[bytes], tuple[Job, int]] = {}  # with the limit that it started under
    while waiting or running:
        while waiting and len(running) < most_at_once:
            job = waiting.popleft()
            running[workspace.start(job.command, job.log)] = job, most_at_once
        time.sleep(POLL_S)
        for process in [each for each in running if each.poll() is not None]:
            (job, limit), status = running.pop(process), process.returncode
            workspace.finish(process)
            if status == 0:
                yield job
            elif limit > 1 and _ran_out_of_memory(job, status):
                most_at_once = min(most_at_once, limit // 2)
                log.warning("Memory ran out for %s. Now %d at once.", job.name, most_at_once)
                waiting.append(job)
            else:
                raise failure(job, status)
        if running and time.monotonic() - reported_at > REPORT_EVERY_S:
            log.info("Still compiling %s", ", ".join(job.name for job, _ in running.values()))
            reported_at = time.monotonic()


def failure(job: Job, status: int) -> Refusal:
    """The workspace is about to go, so the end of the job's log goes into ours."""
    lines = job.log.read_text(errors="replace").strip().splitlines()[-40:]
    log.error("The output for %s ends:\n%s", job.name, "\n".join(lines))
    said = next((line.strip() for line in reversed(lines) if "error" in line.lower()), "")
    remedy = (
        "Give the host more memory, or fill --cache-dir with `shardline compile` on a larger one."
        if _ran_out_of_memory(job, status)
        else "If a graph is too large, lower --max-total-tokens or --max-batch-size."
    )
    cause = explain_exit(status) + f" {said[:500].rstrip('.')}." * bool(said)
    return Refusal(f"Compiling failed for {job.name}: {cause} {remedy}")


def _ran_out_of_memory(job: Job, status: int) -> bool:
    return status == -signal.SIGKILL or OUT_OF_MEMORY in job.log.read_text(errors="replace")


def _parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)


def _parse(parser: argparse.ArgumentParser, text: str) -> tuple[argparse.Namespace, list[str]]:
    try:
        return parser.parse_known_args(shlex.split(text))
    except (ValueError, argparse.ArgumentError) as error:
        raise Refusal(f"NEURON_CC_FLAGS cannot be read: {error}.") from None
