"""Flags for neuronx-cc, and a pool of real processes in its place."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from shardline_shard.base.errors import Refusal
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.cache import spare_folder
from shardline_shard.executors.static.compilers import Job, flags_for, num_compilers, run_jobs
from shardline_shard.executors.static.tracer import require_interface
from shardline_shard.executors.static.workspace import Workspace
from tests.support.processes import have_ended, wait_until

DECODE, PREFILL = Bucket(4, 1, 8), Bucket(1, 128, 8)
OURS = ["--model-type=transformer", "--auto-cast=none"]


@pytest.mark.parametrize(
    ("given", "bucket", "expected"),
    [
        ("", DECODE, ["-O2", *OURS]),
        ("", PREFILL, ["-O1", *OURS]),
        ("--optlevel 3", PREFILL, ["-O3", *OURS]),
        ("-O1 --cache_dir /x --no_cache --log_level=INFO", DECODE, ["-O1", *OURS]),
        (
            "--auto-cast matmult --auto-cast-type bf16 --tensorizer-options='--a --b=$HOME'",
            DECODE,
            [
                *("-O2", OURS[0], "--auto-cast=matmult", "--auto-cast-type", "bf16"),
                "--tensorizer-options=--a --b=$HOME",
            ],
        ),
    ],
)
def test_the_users_flags_take_the_place_of_ours(monkeypatch, given, bucket, expected):
    monkeypatch.setenv("NEURON_CC_FLAGS", given)
    assert flags_for(bucket) == expected


@pytest.mark.parametrize("given", ["--a='b", "--optlevel"])
def test_flags_that_cannot_be_read_are_refused(monkeypatch, given):
    monkeypatch.setenv("NEURON_CC_FLAGS", given)
    with pytest.raises(Refusal, match="NEURON_CC_FLAGS cannot be read"):
        flags_for(DECODE)


@pytest.mark.parametrize(
    ("gib", "cores", "count"), [(700, 192, 15), (100, 32, 6), (100, 4, 4), (10, 4, 1)]
)
def test_compilers_are_as_many_as_graphs_memory_and_cores_allow(gib, cores, count):
    assert num_compilers(15, gib * 2**30, cores) == count


def run(folder, scripts, most_at_once):
    jobs = [Job(name, ["sh", "-c", text], folder / f"{name}.log") for name, text in scripts.items()]
    with Workspace(folder) as workspace:
        return [job.name for job in run_jobs(workspace, jobs, most_at_once)]


def after(file):
    return f"for _ in $(seq 3000); do test -s {file} && break; sleep 0.01; done; test -s {file}"


def test_jobs_run_side_by_side_and_no_more_than_were_allowed(tmp_path):
    scripts = {"a": after("b"), "b": f"echo >b; {after('c')}", "c": "test -s b && echo >c"}
    assert sorted(run(tmp_path, scripts, 2)) == ["a", "b", "c"]
    alone = "mkdir busy && sleep 0.1 && rmdir busy"
    assert run(tmp_path, dict.fromkeys("xyz", alone), 1) == [*"xyz"]


@pytest.mark.parametrize("death", ["kill -KILL $$", "echo '[F137] forcibly killed'; exit 70"])
def test_a_job_that_runs_out_of_memory_is_tried_with_fewer_and_alone_is_refused(tmp_path, death):
    scripts = {"a": f"test -e tried && exit; touch tried; {death}", "b": "true"}
    assert run(tmp_path, scripts, 2) == ["b", "a"]
    with pytest.raises(Refusal, match=r"failed for a: .*Give the host more memory"):
        run(tmp_path, {"a": death}, 4)


def test_one_failure_ends_the_other_jobs_and_what_they_started(tmp_path):
    scripts = {"slow": "sleep 60 & echo $! >id; wait", "bad": f"{after('id')}; echo Error 9; false"}
    with pytest.raises(Refusal, match=r"failed for bad: it exited with status 1\. Error 9\."):
        run(tmp_path, scripts, 2)
    number = int((tmp_path / "id").read_text())
    left = {each.pid: each for each in psutil.process_iter() if each.pid == number}
    wait_until(lambda: have_ended(left))


# A pool of forks sends SIGTERM to the rest when one has died. The shard's loop must not hear it.
TERMINATES_A_FORK = """
import asyncio, multiprocessing, pathlib, signal, sys, time
from shardline_shard.executors.static.workspace import Workspace

def compile_in_a_fork():
    forks = multiprocessing.get_context("fork")
    started = forks.Event()
    with Workspace(pathlib.Path(sys.argv[1])) as workspace:
        workspace.adopt_forks()
        (fork := forks.Process(target=lambda: (started.set(), time.sleep(60)))).start()
        started.wait()
        fork.terminate()
        fork.join(10)
        return fork.exitcode

async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print, "the shard stops")
    print(await asyncio.to_thread(compile_in_a_fork))

asyncio.run(main())
"""


def test_sigterm_to_a_compiling_fork_ends_it_and_not_the_shard(tmp_path):
    command = [sys.executable, "-c", TERMINATES_A_FORK, tmp_path]
    assert subprocess.check_output(command, text=True, timeout=60) == f"{-signal.SIGTERM}\n"


@pytest.mark.parametrize(
    ("shapes", "aliases", "complaint"),
    [
        ([[3], [4, 2], [4, 2], [5]], {2: 1, 3: 2}, "other arguments"),
        ([[3], [1], [5], [4, 2], [4, 2]], {2: 3, 3: 4}, "other arguments"),
        ([[3], [1], [4, 2], [4, 2], [5]], {2: 2}, "KV cache in place"),
    ],
)
def test_a_trace_that_could_not_be_called_is_not_compiled(shapes, aliases, complaint):
    arguments = [torch.empty(shape) for shape in (3, 1, (4, 2), (4, 2), 5)]
    inputs = [SimpleNamespace(shape=shape) for shape in shapes]
    traced = SimpleNamespace(input_tensors=inputs, output_aliases_to=aliases)
    with pytest.raises(RuntimeError, match=complaint):
        require_interface(traced, arguments, num_inputs=2, num_caches=2)


def test_a_spare_folder_that_others_can_write_to_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spare_folder("graphs").parent.chmod(0o777)
    with pytest.raises(Refusal, match="Another user could put graphs"):
        spare_folder("graphs")
