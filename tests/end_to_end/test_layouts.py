"""Replicas of a split model on Inferentia, and the commands that prepare a GPU."""

import pytest

from tests.support.fake_gpu import A100
from tests.support.hosts import gpu_host, inferentia_host, shard_environments
from tests.support.layouts import assert_each_replica_serves, compile_and_verify
from tests.support.models import save_tiny
from tests.support.processes import Http

pytestmark = pytest.mark.deployments


@pytest.mark.timeout(900)
def test_an_inf2_48xlarge_serves_three_replicas_of_eight_cores(tmp_path, tiny_model):
    flags = ("--model-id", tiny_model, "--replicas", 3, "--max-batch-size", 1)
    env = inferentia_host(tmp_path, "inf2.48xlarge")
    with Http("serve", *flags, "--max-total-tokens", 64, env=env) as server:
        assert_each_replica_serves(server, tiny_model, 3)
        assert "3 shards, each split 8 ways, with --device neuron on" in server.log
        shards = shard_environments(server)
    places = [
        (r["NEURON_RT_VISIBLE_CORES"], r["NEURON_PJRT_PROCESS_INDEX"]) for s in shards for r in s
    ]
    assert places == [(str(core), str(core % 8)) for core in range(24)]
    meetings = [{rank["NEURON_RT_ROOT_COMM_ID"] for rank in ranks} for ranks in shards]
    assert [len(each) for each in (*meetings, set.union(*meetings))] == [1, 1, 1, 3]


def test_compile_and_verify_run_on_a_gpu(tmp_path):
    model = save_tiny(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1)
    limits = ("--max-batch-size", 2, "--max-total-tokens", 32, "--cuda-graphs", 2)
    compiled, verified = compile_and_verify(
        "--model-id",
        model,
        *limits,
        "--cache-dir",
        tmp_path / "cache",
        env=gpu_host(tmp_path, A100, 1),
    )
    assert "nothing to compile ahead" in compiled  # Triton's interpreter keeps no kernel
    assert f"cuda ({A100.name}, Triton, graphs for batches of 2)" in verified
