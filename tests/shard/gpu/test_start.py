"""What a shard decides, or refuses, from the GPU that it finds."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import distributed as dist

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.kinds import KINDS
from shardline_shard.base.request import Request
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.gpu import launches
from shardline_shard.ops.gpu.runtime import open_gpu
from shardline_shard.ranks.group import GpuGroup
from shardline_shard.ranks.messages import Pulse
from tests.support.engines import generate, load
from tests.support.fake_gpu import A100, V100, XPU
from tests.support.fake_gpu.graphs import Graph
from tests.support.gpus import assert_greedy
from tests.support.models import save_tiny

PLAIN = {"device": "cuda", "disable_custom_kernels": True}
BLOCK_BYTES = 16 * 2 * 2 * 2 * 8 * 4  # tokens, layers, K and V, heads, head_dim, float32


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_torch_built_without_the_device_is_refused_before_the_model_is_sought(kind, monkeypatch):
    monkeypatch.setattr(torch.version, kind, None)
    with pytest.raises(Refusal, match=f"needs a build of torch for {kind.upper()}"):
        load("/no/such/model", device=kind)


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"fault": "driver"}, {}, "no usable GPU .*driver on your system is too old"),
        ({"count": 0}, {}, r"no usable GPU \(No GPUs are available\).*--gpus all"),
        ({"count": 2}, {"num_shard": 4}, "4 ranks for 2. Lower --num-shard"),
        ({"fault": "architecture"}, {}, r"V100.*no kernel image is available\).*for sm_80, sm_90"),
        ({}, {"dtype": "bfloat16"}, "V100-SXM2-16GB does not have.*--dtype float16"),
    ],
)
def test_a_gpu_that_will_not_do_is_refused_with_the_cause(plug_in, changes, settings, cause):
    plug_in(V100, **changes)
    with pytest.raises(Refusal, match=cause):
        load("/no/such/model", device="cuda", **settings)


def test_a_variable_that_hides_the_gpus_is_named(plug_in, monkeypatch):
    plug_in()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES is ''"):
        load("/no/such/model", device="cuda")


def test_a_rank_takes_the_gpu_of_its_place_on_its_own_host(plug_in):
    plug_in(count=4)
    config = ShardConfig("", device="cuda", num_shard=8, num_nodes=2, node_rank=1)
    assert open_gpu(config, 6).device == torch.device("cuda", 2)


@pytest.mark.parametrize(("machine", "dtype"), [(V100, "float16"), (A100, "bfloat16")])
def test_bfloat16_weights_become_float16_only_where_they_must(plug_in, tmp_path, machine, dtype):
    plug_in(machine)
    loaded = load(save_tiny(tmp_path, dtype=torch.bfloat16), device="cuda", cuda_graphs=(0,))
    [decision] = (each for each in loaded.decisions if each.topic == "dtype")
    assert loaded.dtype == decision.value == dtype
    assert ("GPU does not have" in decision.source) == (machine is V100)
    assert "graphs" not in loaded.device


@pytest.mark.parametrize(
    ("changes", "fraction", "cause"),
    [
        ({"total_bytes": 10**5}, 1, "room for 0.1 MB of its 0.1 MB.* --quantize int8, or split"),
        ({"total_bytes": 10**6}, 0.1, "0.1 allows 0.1 MB of its 1.0 MB.* raise --cuda-memory-fr"),
        ({"total_bytes": 10**6, "taken_bytes": 9 * 10**5}, 1, "stop the other processes"),
        ({"total_bytes": 10**8}, 1, "leave 100 MB .* a step needs about .*--max-batch-prefill"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_sizes(plug_in, tiny_model, changes, fraction, cause):
    plug_in(**changes)
    with pytest.raises(Refusal, match=cause):
        load(tiny_model, **PLAIN, cuda_memory_fraction=fraction)


@pytest.mark.parametrize(
    ("machine", "taken", "fraction", "usable"),
    [(A100, 0, 1, 40), (A100, 0, 0.6, 24), (A100, 30, 0.6, 10), (XPU, 0, 0.5, 20)],
)
def test_kv_takes_its_share_of_what_the_weights_leave(
    plug_in, tiny_model, monkeypatch, machine, taken, fraction, usable
):
    monkeypatch.setitem(KINDS, machine.kind, replace(KINDS[machine.kind], scratch_bytes=0))
    runtime = plug_in(machine, total_bytes=40 * 10**6, taken_bytes=taken * 10**6, processors=1)
    settings = {"max_batch_size": 500, "max_batch_prefill_tokens": 8, "cuda_graphs": ()}
    engine = load(tiny_model, device=machine.kind, cuda_memory_fraction=fraction, **settings).engine
    kv_bytes = (engine.limits.num_blocks + 1) * BLOCK_BYTES
    weight_bytes = runtime.used_bytes - kv_bytes - engine._executor.decoder.ops.tables.blocks.nbytes
    assert 2e5 < weight_bytes < 4e5
    assert kv_bytes == pytest.approx(0.8 * (usable * 10**6 - weight_bytes), abs=2 * BLOCK_BYTES)


def test_running_out_of_memory_in_a_step_names_the_way_out(plug_in, tiny_model):
    runtime = plug_in()
    engine = load(tiny_model, **PLAIN).engine
    runtime.limit_bytes = runtime.used_bytes
    with pytest.raises(Refusal, match=r"ran out of memory \(.*\).*--max-batch-prefill-tokens"):
        generate(engine, [Request((5, 6), 1)])


def test_use_flash_attention_false_keeps_the_other_kernels(plug_in, tiny_model, caplog):
    runtime = plug_in(V100)
    caplog.set_level(logging.INFO)
    assert_greedy(tiny_model, load(tiny_model, device="cuda", use_flash_attention=False).engine)
    assert set(runtime.launches) == {"linear", "add_norm", "choose"}
    assert "No CUDA graphs are captured: plain attention has no fixed shapes." in caplog.messages


def test_an_xpu_runs_the_kernels_without_graphs(plug_in, tiny_model):
    runtime = plug_in(XPU)
    loaded = load(tiny_model, device="xpu")
    assert loaded.device == f"xpu ({XPU.name}, Triton)"
    assert_greedy(tiny_model, loaded.engine, lengths=[3], counts=[2])
    assert "attend" in runtime.launches


def no_compiler(*args):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize("cause", ["import of triton halted", "C compiler", "should give 64"])
def test_without_a_working_triton_plain_torch_runs_with_one_log_line(
    plug_in, tiny_model, monkeypatch, caplog, cause
):
    plug_in()
    with monkeypatch.context() as broken:
        if "import" in cause:
            broken.delattr("shardline_shard.ops.gpu.kernels")
            for name in ("launches", "kernels"):
                broken.delitem(sys.modules, f"shardline_shard.ops.gpu.{name}")
            broken.setitem(sys.modules, "triton", None)
        else:
            product = no_compiler if "compiler" in cause else lambda self, x, matrix: x
            broken.setattr(launches.Kernels, "linear", product)
        loaded = load(tiny_model, device="cuda")
    assert loaded.device.endswith("plain torch)")
    assert sum("plain torch" in line and cause in line for line in caplog.messages) == 1
    assert_greedy(tiny_model, loaded.engine)


def test_a_capture_that_fails_names_the_flag(plug_in, tiny_model, monkeypatch):
    plug_in()
    monkeypatch.setattr(torch.cuda, "graph", None)
    with pytest.raises(Refusal, match="Try --cuda-graphs 0"):
        load(tiny_model, device="cuda", cuda_graphs=(1,))


@pytest.mark.parametrize(
    ("owner", "name", "flag"),
    [
        (launches.Kernels, "linear", "--disable-custom-kernels"),
        (Decoder, "logits", "--disable-custom-kernels"),
        (Graph, "replay", "--cuda-graphs 0"),
    ],
)
def test_a_fatal_error_at_start_names_the_flag_that_avoids_it(
    plug_in, tiny_model, monkeypatch, caplog, owner, name, flag
):
    runtime, sound = plug_in(processors=1), getattr(owner, name)

    def straying(*args):
        result = sound(*args)
        runtime.break_down("an illegal memory access was encountered")
        return result

    monkeypatch.setattr(owner, name, straying)
    with pytest.raises(Refusal, match=f"illegal memory access.*Try {flag}"):
        load(tiny_model, device="cuda", cuda_graphs=(1,))
    assert "Running plain torch" not in caplog.text


def test_triton_compiles_elsewhere_if_the_cache_folder_cannot_be_written(
    plug_in, tiny_model, monkeypatch, tmp_path
):
    plug_in(processors=1)
    (tmp_path / "file").touch()
    for folder, is_kept in ((tmp_path / "cache", True), (tmp_path / "file" / "cache", False)):
        monkeypatch.delenv("TRITON_CACHE_DIR")
        load(tiny_model, device="cuda", cuda_graphs=(), cache_dir=str(folder))
        chosen = Path(os.environ["TRITON_CACHE_DIR"])
        assert chosen.is_dir()
        assert (chosen == folder / "triton") == is_kept


def test_graphs_are_no_larger_than_a_batch(plug_in, tiny_model):
    plug_in(processors=1)
    loaded = load(tiny_model, device="cuda", max_batch_size=2, cuda_graphs=(1, 8, 16))
    assert loaded.device.endswith("batches of 1, 2)")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("shm", "shared memory segment. In a container"), ("no collectives", "needs NCCL")],
)
def test_gpus_that_cannot_be_connected_are_refused(plug_in, fault, cause):
    plug_in(fault=fault)
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with pytest.raises(Refusal, match=cause):
                GpuGroup(Pulse(0), 1, ()).connect(ShardConfig("", device="cuda"), "lo")
        finally:
            dist.destroy_process_group()
