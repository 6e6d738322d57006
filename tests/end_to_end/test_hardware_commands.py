"""Real processes: the variables that each is started with, `verify` and `compile`."""

import re
import signal

import psutil
import pytest

from tests.support.hosts import fake_host, inferentia_host, shard_environments
from tests.support.processes import Http, Process, customised, wait_until

SMALL = ("--max-batch-size", 4, "--max-total-tokens", 64)
# The ranks stop short of importing torch, which is all that makes them dear.
WITHOUT_TORCH = """
import sys, time
class Wait:
    def find_spec(self, name, *rest):
        if name == "shardline_shard.ranks.group":
            time.sleep(300)
sys.meta_path.insert(0, Wait())
"""


def environments(folder, model, host, replicas, num_processes):
    customised(folder, WITHOUT_TORCH)
    env = fake_host(folder, host, path=[folder])
    with Http("serve", "--model-id", model, "--replicas", replicas, env=env) as server:
        wait_until(lambda: len(descendants(server)) == num_processes + 1, 120)
        try:
            return shard_environments(server)
        finally:
            for process in descendants(server):
                process.kill()


def descendants(server):
    """Those that have become what they were started as."""
    assert server.popen.poll() is None, server.log
    found = psutil.Process(server.popen.pid).children(recursive=True)
    return [p for p in found if re.fullmatch(r"router|(shard|rank)-\d+", "".join(p.cmdline()[-1:]))]


def test_the_ranks_of_a_gpu_replica_all_see_its_devices(tmp_path, tiny_model):
    shards = environments(tmp_path, tiny_model, "4xA100", 2, 4)
    seen = [[rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] for ranks in shards]
    assert seen == [["0,1", "0,1"], ["2,3", "2,3"]]


@pytest.mark.parametrize("command", ["serve", "shard", "compile", "verify"])
def test_each_command_refuses_a_placeholder_library(tmp_path, command):
    env = fake_host(
        tmp_path, "inf2.xlarge", {"torch-neuronx": "1.0", "transformers-neuronx": "0.1"}
    )
    with Process(command, "--model-id", tmp_path, env=env) as process:
        assert process.wait_for_exit() == 1
        assert "is only PyPI's placeholder" in process.log.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "num_graphs", "num_shapes"), [("neuron", 9, 3), ("neuron-legacy", 2, 2)]
)
def test_on_inferentia_verify_passes_every_graph_that_compile_has_cached(
    tmp_path, tiny_model, device, num_graphs, num_shapes
):
    env = inferentia_host(tmp_path, "inf2.xlarge", device)
    env |= {"HF_TOKEN": "hf_secret", "SHARDLINE_CACHE_DIR": str(tmp_path / "cache")}

    def run(command, *flags):
        with Process(command, "--model-id", tiny_model, *SMALL, *flags, env=env) as process:
            assert process.wait_for_exit() == 0
            assert "hf_secret" not in process.log
            return " ".join(process.log.split())

    foreseen = run("check", "--instance", "inf2.xlarge", "--device", device)
    assert f"graphs {num_graphs}, compiled before ready" in foreseen
    assert re.search(rf"Wrote \d+ file.* split 2 ways, with --device {device} on", run("compile"))
    report = run("verify").split("```")[1]
    assert report.count(" pass ") == 6
    for fact in (
        "PASSED",
        "torch 2.",
        "4 slots, up to 4 in",
        f"{num_shapes} of {num_shapes} shapes",
    ):
        assert fact in report
    if device == "neuron":
        assert "Nothing had to be compiled" in run("compile")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("crossed_kv_slots()", r"FAIL every slot +slot [12] differs.*Verification failed: ref"),
        (
            "wrong_input(lambda row, chunk: chunk.end > 58 and 1 / 0)",
            r"pass every slot.*FAIL +while checking \(bucket 1 of .*ZeroDivisionError",
        ),
    ],
)
def test_verify_fails_a_faulty_device_and_still_reports(tmp_path, tiny_model, fault, expected):
    env = customised(tmp_path, f"from tests.support import faults; faults.{fault}.start()")
    with Process("verify", "--model-id", tiny_model, *SMALL, env=env) as process:
        assert process.wait_for_exit() == 1
        assert "shardline verify: FAILED" in process.log
        assert re.search(expected, process.log, re.DOTALL)


@pytest.mark.parametrize(
    ("number", "after", "flags"),
    [
        (signal.SIGINT, "Starting", ()),
        pytest.param(
            signal.SIGTERM, "Checking: sampling", ("--num-shard", 2), marks=pytest.mark.slow
        ),
    ],
)
def test_an_interrupted_verify_has_neither_passed_nor_failed(tiny_model, number, after, flags):
    with Process("verify", tiny_model, *SMALL, *flags, "--max-concurrent-requests", 9) as process:
        process.wait_for_log(after)
        process.popen.send_signal(number)
        assert process.wait_for_exit() == 1
        assert "shardline verify: INTERRUPTED" in process.log
        assert not re.search("FAIL|Traceback", process.log)


def test_compile_says_when_a_device_has_nothing_to_compile(tiny_model):
    with Process("compile", "--model-id", tiny_model) as process:
        assert process.wait_for_exit() == 0
        assert "--device cpu has nothing to compile ahead." in process.log


def test_compile_refuses_a_cache_that_cannot_be_written(tiny_model):
    flags = ("--device", "xla", "--cache-dir", "/proc/cache")
    with Process("compile", "--model-id", tiny_model, *flags) as process:
        assert process.wait_for_exit() == 1
        assert "cannot be written to" in process.log
