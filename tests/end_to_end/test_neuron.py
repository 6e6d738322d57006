"""`--device neuron` against the stand-in in tests/support/neuron, and both Neuron caches."""

import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from tests.end_to_end import test_updates
from tests.support import legacy_device
from tests.support.adapters import save_adapters
from tests.support.hosts import inferentia_host
from tests.support.models import save_tiny
from tests.support.processes import Http, Process, have_ended, wait_until
from tests.support.served import assert_agrees, assert_serves
from tests.support.static import MANY_EXPERTS
from tests.support.tools import ROOT

LIMITS = ("--max-batch-size", 2, "--max-total-tokens", 128)
SMALL = ("--device", "neuron", *LIMITS)
OURS = "--model-type=transformer --auto-cast=none"
# Makes a host of any size seem to have room for so many compilers.
HOSTS = """
from shardline_shard.base import host
from shardline_shard.executors.static.compilers import HOST_BYTES_PER_COMPILER
host.free_memory_bytes = lambda: {} * HOST_BYTES_PER_COMPILER
host.usable_cores = lambda visible: 8
"""


def stand_in(folder, device="neuron", compilers=1):
    library = ROOT / "tests/support/neuron" if device == "neuron" else legacy_device.STAND_IN
    for name in "site", "tmp":
        (folder / name).mkdir(exist_ok=True)
    (folder / "site/sitecustomize.py").write_text(HOSTS.format(compilers))
    return {
        "PYTHONPATH": os.pathsep.join([str(folder / "site"), str(library), *sys.path]),
        "SHARDLINE_CACHE_DIR": str(folder / "cache"),
        "STAND_IN_COMPILES": str(folder / "compiles"),
        "TMPDIR": str(folder / "tmp"),
    }


def compiles(folder):
    """The flags of each run of the compiler."""
    record = folder / "compiles"
    return sorted(record.read_text().splitlines()) if record.exists() else []


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def read_only(folder):
    """The command, with the folder mounted as a volume would be. Modes do not stop root."""
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    unshare = ("unshare", "--mount", *["--map-root-user"] * bool(os.getuid()))
    return (*unshare, "sh", "-c", script, folder, sys.executable, "-m", "shardline")


def test_one_core_serves_and_a_second_fine_tune_compiles_only_what_is_damaged(tmp_path):
    env = stand_in(tmp_path)
    first, second = (save_tiny(tmp_path / str(seed), "mixtral", seed=seed) for seed in (1, 2))
    with Http("serve", "--model-id", first, *SMALL, env=env) as server:
        assert_serves(server.ready(), first)
        assert "Compiling: graph 2 of 12, decode 2 x 256" in server.log
    files = sorted((tmp_path / "cache/graphs").glob("*/*/*.neff"))
    assert (compiles(tmp_path), len(files)) == ([f"-O1 {OURS}"] + [f"-O2 {OURS}"] * 11, 12)
    assert max(f.stat().st_size for f in files) < (first / "model.safetensors").stat().st_size / 2

    files[0].write_bytes(files[0].read_bytes()[:100])
    with Http("serve", "--model-id", second, *SMALL, env=env) as server:
        assert_serves(server.ready(), second)
        assert "Compiled 1 graphs, and found 11 in the cache" in server.log
    assert len(compiles(tmp_path)) == 13


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "more", "tolerance"),
    [
        ("qwen3_5_moe_text", MANY_EXPERTS, ("--num-shard", 2), 2e-3),
        ("qwen3_5_text", {}, (), 2e-3),
        # The reference is not rounded, so a few tokens go to other experts.
        ("qwen3_5_moe_text", MANY_EXPERTS | {"spread": 0.05}, ("--quantize", "int8"), 0.1),
        ("gemma3_text", {}, (), 2e-3),
    ],
)
def test_every_kind_of_state_serves_with_drafts_scores_and_a_cached_prefix(
    tmp_path, family, shape, more, tolerance
):
    model, env = save_tiny(tmp_path / "model", family, **shape), stand_in(tmp_path)
    if "--num-shard" in more:
        host = inferentia_host(tmp_path, "inf2.xlarge")
        env = host | env | {"PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], host["PYTHONPATH"]])}
    limits = ("--max-batch-size", 4, "--max-total-tokens", 256, "--speculate", 3)
    flags = ("--model-id", model, "--device", "neuron", *limits, *more)
    with Http("serve", *flags, env=env, self_check=True) as server:
        assert server.ready().get("/info").json()["self_check"] == "verified"
        assert_agrees(server, model, tolerance)
        request = {"prompt": "It was late, and nobody came. " * 6, "max_tokens": 24}
        request |= {"temperature": 0, "logit_bias": {"300": 50, "301": 48}, "ignore_eos": True}
        first, again = (server.post("/v1/completions", request).json() for _ in range(2))
        assert first["choices"] == again["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
        assert re.search(r"skipped_tokens_sum [1-9]", server.get("/metrics").text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "warning"),
    [("neuron", "The cache lacks graphs"), ("neuron-legacy", "compiled graphs are not kept")],
)
def test_a_cache_serves_from_an_archive_and_read_only_and_a_miss_compiles_elsewhere(
    tmp_path, tiny_model, device, warning
):
    flags, env = ("--device", device, *LIMITS), stand_in(tmp_path, device)
    model = shutil.copytree(tiny_model, tmp_path / "built")
    own = {"SHARDLINE_CACHE_DIR": str(model / "cache"), "NEURON_CC_FLAGS": "--cache_dir=/one"}
    with Process("compile", "--model-id", model, *flags, env=env | own) as process:
        assert process.wait_for_exit() == 0
    shipped = {path.name for path in files_in(model / "cache") if path.suffix != ".neff"}
    assert shipped <= {"manifest.json", "graph.metaneff", "weights.json"}
    assert not [*model.glob("cache/**/.*")]

    shutil.unpack_archive(shutil.make_archive(model, "zip", model), moved := tmp_path / "moved")
    shutil.rmtree(model)
    for graph in [*moved.rglob("*.neff")]:
        graph.with_name(f"._{graph.name}").write_text("as tar adds on macOS")
    env["SHARDLINE_CACHE_DIR"] = str(moved / "cache")
    serve = ("serve", "--model-id", moved, *flags)
    with Http(*serve, env=env, command=read_only(moved), self_check=True) as server:
        assert_serves(server.ready(), moved)
        assert warning not in server.log
        assert "compiled, the last" not in server.log
        assert "Compiling: 2 graphs" not in server.log

    env["NEURON_CC_FLAGS"] = "-O3 --enable-fast-loading-neuron-binaries --retry_failed_compilation"
    with Http(*serve, env=env, command=read_only(moved)) as server:
        assert_serves(server.ready(), moved)
        assert warning in server.log
    if device == "neuron":
        assert compiles(tmp_path)[12:] == [f"-O3 {OURS} --enable-fast-loading-neuron-binaries"] * 12


@pytest.mark.slow
def test_replicas_of_a_split_model_compile_each_graph_once_and_all_at_once(tmp_path, tiny_model):
    env = stand_in(tmp_path, compilers=3) | {"STAND_IN_GATE": str(tmp_path / "gate")}
    host = inferentia_host(tmp_path, "inf2.24xlarge") | {"NEURON_RT_NUM_CORES": "4"}
    env = host | env | {"PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], host["PYTHONPATH"]])}
    with Http("serve", "--model-id", tiny_model, "--replicas", 2, *LIMITS, env=env) as server:
        server.wait_for_log(r"waiting for another shard, with 12 graph\(s\), 3 at once")
        wait_until(lambda: len(compiles(tmp_path)) == 3)
        compiler = server.children()["--auto-cast=none"]
        assert set(compiler.cpu_affinity()) == os.sched_getaffinity(0)
        (tmp_path / "gate").touch()
        wait_until(lambda: server.log.count("Ready: serving") == 2, 180)
        assert_serves(server, tiny_model)
        assert "Compiling: 12 of 12 compiled" in server.log
    assert len(compiles(tmp_path)) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "ending"),
    [("neuron", signal.SIGKILL), ("neuron", "fail"), ("neuron-legacy", signal.SIGKILL)],
)
def test_a_compile_that_is_cut_short_leaves_no_file_and_no_process(
    tmp_path, tiny_model, device, ending
):
    env = stand_in(tmp_path, device) | {"STAND_IN_GATE": str(tmp_path / "gate")}
    flags = ("--model-id", tiny_model, "--device", device, *LIMITS)
    with Process("compile", *flags, env=env, cwd=tmp_path / "tmp") as process:
        process.wait_for_log(r"Compiling: (12 graph\(s\), 1 at once|1 graph\(s\) compiled)")
        wait_until(lambda: device != "neuron" or compiles(tmp_path))
        started = dict(enumerate(psutil.Process(process.popen.pid).children(recursive=True)))
        assert len(started) >= 2
        if ending == "fail":
            (tmp_path / "fail").write_text("fail")
            (tmp_path / "fail").rename(tmp_path / "gate")
            assert process.wait_for_exit() == 1
            last = process.log.splitlines()[-1]
            assert "decode 1 x 128: it exited with status 70. [ERROR] The graph has too" in last
        else:
            process.popen.send_signal(ending)
        wait_until(lambda: have_ended(started))
    assert files_in(tmp_path / "cache") == []
    assert [*tmp_path.glob("tmp/shardline-compile-*"), *tmp_path.glob("tmp/*.txt")] == []


@pytest.mark.slow
def test_a_host_that_hides_its_instance_type_needs_a_target(tmp_path, tiny_model):
    env = stand_in(tmp_path) | {"STAND_IN_NO_INSTANCE": "1"}
    command = ("compile", "--model-id", tiny_model, *SMALL)
    with Process(*command, env=env) as process:
        assert process.wait_for_exit() == 1
        assert "Add `--target inf2`" in process.log.splitlines()[-1]
    with Process(*command, env=env | {"NEURON_CC_FLAGS": "--target=inf2"}) as process:
        assert process.wait_for_exit() == 0


def test_a_placeholder_for_the_library_is_refused(tmp_path, tiny_model):
    (tmp_path / "torch_neuronx.py").write_text("raise ImportError('wrong package')")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with Process(
        "shard", "--model-id", tiny_model, "--listen", "127.0.0.1:0", *SMALL, env=env
    ) as s:
        assert s.wait_for_exit() != 0
        assert "placeholder" in s.log.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_cores_take_an_adapter_and_new_weights_and_compile_nothing(tmp_path):
    old, new = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (1, 2))
    _, references = save_adapters(old, tmp_path, a={"target_modules": "all-linear"})
    flags = *SMALL, "--num-shard", 2, "--update-root", tmp_path, "--max-loras", 2
    with Http("serve", old, *flags, env=stand_in(tmp_path), self_check=True) as server:
        before = server.ready() and compiles(tmp_path)
        assert test_updates.load(server, "a", "a").ok
        test_updates.ask(server, references["a"], model="a")
        assert test_updates.update(server, new).ok
        assert_serves(server, new)
        assert compiles(tmp_path) == before


@pytest.mark.slow
def test_graphs_for_another_batch_size_are_not_taken_from_the_cache(tmp_path):
    env, model = stand_in(tmp_path), save_tiny(tmp_path / "model", num_hidden_layers=1)
    same_kv = ("--max-total-tokens", 128, "--max-batch-total-tokens", 128, "--device", "neuron")
    for size in (4, 5):
        with Http("serve", model, *same_kv, "--max-batch-size", size, env=env) as server:
            assert server.ready().generate("a", max_new_tokens=2)["generated_text"]
            assert "and found 0 in the cache" in server.log
