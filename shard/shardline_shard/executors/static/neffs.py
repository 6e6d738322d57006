"""Find each bucket's compiled graph, a NEFF, in the cache, and build those that it lacks."""

import logging
import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path

from shardline_shard.base.errors import Refusal
from shardline_shard.base.host import free_memory_bytes, usable_cores
from shardline_shard.base.phases import Phase
from shardline_shard.checkpoint.record import size_text
from shardline_shard.executors.backend import Loading
from shardline_shard.executors.static import compilers, tracer
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.cache import Entry, can_keep, spare_folder, taking_turns
from shardline_shard.executors.static.compilers import POLL_S, Job, flags_for
from shardline_shard.executors.static.graph import Graph
from shardline_shard.executors.static.workspace import Workspace

log = logging.getLogger(__name__)

NEFF = "graph.neff"
PROGRESS = "progress"  # among the drafts, for the replicas that wait


class Neffs:
    def __init__(self, loading: Loading, graph: Graph, folder: Path) -> None:
        """`folder` is for this graph's shapes and these libraries alone."""
        self._loading, self._graph, self._folder = loading, graph, folder
        self._reported = ""

    def find(self, bucket: Bucket) -> Path | None:
        entry = _entry(self._folder, bucket)
        if not entry.is_sound() and not (entry := _entry(self._writable, bucket)).is_sound():
            return None
        return entry.folder

    def build_missing(self, buckets: Sequence[Bucket]) -> list[Bucket]:
        """Returns those that it built. One replica builds for all, with the whole host."""
        if not (missing := [bucket for bucket in buckets if not self.find(bucket)]):
            return []
        with taking_turns(self._writable, self._watch_another):
            if missing := [bucket for bucket in missing if not self.find(bucket)]:
                with Workspace(self._writable) as workspace:
                    self._build(workspace, missing)
        return missing

    @cached_property
    def _writable(self) -> Path:
        """Not looked for until a graph is missing."""
        if can_keep(self._folder):
            return self._folder
        spare = spare_folder(self._folder.name)
        log.warning(
            "The cache lacks graphs for these settings and versions, so they go to %s. To fill it, "
            "run `shardline compile` with the same settings.",
            spare,
        )
        return spare

    def _build(self, workspace: Workspace, buckets: Sequence[Bucket]) -> None:
        def report(detail: str) -> None:
            if self._report(detail):
                (workspace.drafts / PROGRESS).write_text(detail)

        workspace.drafts.mkdir()
        command_for = import_module("torch_neuronx.xla_impl.trace").get_compile_command
        jobs: dict[Job, Bucket] = {}
        folders: dict[Bucket, Path] = {}
        for bucket in sorted(buckets, key=lambda each: each.tokens):  # the slow level first
            folders[bucket] = folder = workspace.scratch / str(len(folders))
            folder.mkdir()
            command = command_for(str(folder / tracer.HLO), str(folder / NEFF), flags_for(bucket))
            jobs[Job(str(bucket), tuple(command), folder / "output")] = bucket
        self._trace(workspace, folders, report)

        with _whole_host(self._loading.config.replicas) as cores:
            at_once = compilers.num_compilers(len(jobs), free_memory_bytes(), cores)
            report(f"{len(jobs)} graph(s), {at_once} at once")
            for count, job in enumerate(compilers.run_jobs(workspace, [*jobs], at_once), 1):
                save = partial(_copy_results, job.log.parent)
                _entry(self._writable, jobs[job]).store(save, workspace.drafts)
                shutil.rmtree(job.log.parent, ignore_errors=True)
                report(f"{count} of {len(jobs)} compiled, the last {job.name}")

    def _trace(
        self, workspace: Workspace, folders: Mapping[Bucket, Path], report: Callable[[str], None]
    ) -> None:
        store = self._graph.store
        needed = sum(handle.nbytes for handle in (*store.weights, *store.caches))
        if needed > (free := free_memory_bytes()):
            raise Refusal(
                f"Tracing needs {size_text(needed)} of host memory, for one core's weights and KV, "
                f"and {size_text(free)} is free. Lower --max-batch-total-tokens, or fill "
                "--cache-dir with `shardline compile` on a larger host."
            )
        (orders := workspace.scratch / "orders").write_bytes(pickle.dumps((self._graph, folders)))
        command = sys.executable, "-m", tracer.__name__, str(orders)
        job = Job("the tracer", command, workspace.scratch / "output")
        process = workspace.start(job.command, job.log, tracer.tracer_environment())
        while process.poll() is None:
            count = sum((folder / tracer.WEIGHTS).exists() for folder in folders.values())
            report(f"{count} of {len(folders)} traced")
            time.sleep(POLL_S)
        workspace.finish(process)
        if process.returncode:
            raise compilers.failure(job, process.returncode)

    def _watch_another(self) -> None:
        time.sleep(10 * POLL_S)
        with suppress(OSError, ValueError):  # it has not begun, or has just ended
            newest = max(self._writable.glob(f".*/{PROGRESS}"), key=os.path.getmtime)
            if detail := newest.read_text():
                self._report(f"waiting for another shard, with {detail}")

    def _report(self, detail: str) -> bool:
        """Only news restarts the deadline."""
        if is_news := detail != self._reported:
            self._loading.enter(Phase.COMPILING, detail)
        self._reported = detail
        return is_news


def _entry(parent: Path, bucket: Bucket) -> Entry:
    return Entry(parent, {"graph": str(bucket), "flags": flags_for(bucket)})


def _copy_results(source: Path, destination: str) -> None:
    for name in (NEFF, tracer.INTERFACE, tracer.WEIGHTS):
        shutil.copyfile(source / name, Path(destination, name))


@contextmanager
def _whole_host(replicas: int) -> Iterator[int]:
    """Lends what this thread starts the cores of the other replicas, and says how many there are.

    Those wait meanwhile. `serve`, their parent, has all the cores that it divided between them.
    """
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | os.sched_getaffinity(os.getppid()) if replicas > 1 else own)
    try:
        yield usable_cores(len(os.sched_getaffinity(0)))
    finally:
        os.sched_setaffinity(0, own)
