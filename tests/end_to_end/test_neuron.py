"""`--device neuron`, against the stand-in for torch-neuronx in tests/support/neuron."""

import os
import sys

from tests.support.models import save_tiny
from tests.support.processes import Http, Process
from tests.support.served import assert_serves
from tests.support.tools import ROOT

SMALL = ("--device", "neuron", "--max-batch-size", 2, "--max-total-tokens", 128)


def stand_in(folder):
    return {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/support/neuron"), *sys.path]),
        "SHARDLINE_CACHE_DIR": str(folder / "cache"),
        "STAND_IN_COMPILES": str(folder / "compiles"),
    }


def test_one_core_serves_and_a_second_fine_tune_compiles_only_what_is_damaged(tmp_path):
    env, compiles = stand_in(tmp_path), tmp_path / "compiles"
    first, second = (save_tiny(tmp_path / str(seed), "mixtral", seed=seed) for seed in (1, 2))
    with Http("serve", "--model-id", first, *SMALL, env=env) as server:
        assert_serves(server.ready(), first)
        assert "Compiling: graph 3 of 3, decode 2 x 128" in server.log
    files = sorted((tmp_path / "cache/graphs").glob("*/*.pt"))
    assert (compiles.read_text(), len(files)) == ("...", 3)
    assert max(f.stat().st_size for f in files) < (first / "model.safetensors").stat().st_size / 2

    files[0].write_bytes(files[0].read_bytes()[:100])
    with Http("serve", "--model-id", second, *SMALL, env=env) as server:
        assert_serves(server.ready(), second)
        assert "Compiled 1 graphs, and found 2 in the cache" in server.log
    assert compiles.read_text() == "...."


def test_a_placeholder_for_the_library_is_refused(tmp_path, tiny_model):
    (tmp_path / "torch_neuronx.py").write_text("raise ImportError('wrong package')")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with Process(
        "shard", "--model-id", tiny_model, "--listen", "127.0.0.1:0", *SMALL, env=env
    ) as s:
        assert s.wait_for_exit() != 0
        assert "placeholder" in s.log.splitlines()[-1]
