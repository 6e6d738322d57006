"""Discovery, the split and each process's variables, on hosts that are only files."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline.arguments import UsageError, make_config, parse
from shardline.hardware import libraries
from shardline.hardware.discovery import Hardware
from shardline.hardware.splitting import split
from shardline.hardware.visibility import visible
from shardline.layout import lay_out
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.ranks.variables import rank_variables
from tests.support.hosts import (
    OLDER_NEURON_IMAGE,
    fake_host,
    install_neuron,
    torch_version_file,
    write,
)


class Host:
    def __init__(self, folder, name, installed):
        self.root = folder / "root"
        self.variables = fake_host(folder, name, installed)
        self.model = folder / "model"
        write(self.model / "config.json", "{}")

    def lay_out(self, flags="", **variables):
        line = ["serve", "--model-id", str(self.model), *flags.split()]
        config = make_config(ShardConfig, parse(line, variables)[1])
        return lay_out(config, self.variables | variables)


@pytest.fixture
def host(tmp_path, monkeypatch):
    def host(name, installed=None):
        made = Host(tmp_path, name, installed)
        # Whatever vendors' libraries this environment really has are hidden.
        monkeypatch.setattr(
            sys, "path", [made.variables["PYTHONPATH"].split(os.pathsep)[0], *sys.path]
        )
        if installed is not None:
            monkeypatch.setattr(libraries, "installed_version", installed.get)
            monkeypatch.setattr(libraries, "find_spec", lambda name: None)
        return made

    return host


@pytest.mark.parametrize(
    ("name", "flags", "variables", "expected"),
    [
        ("inf2.xlarge", "", {}, ("neuron", 1, 2)),
        ("inf2.8xlarge", "--replicas 2", {}, ("neuron", 2, 1)),
        ("inf2.24xlarge", "", {}, ("neuron", 1, 12)),
        ("inf2.48xlarge", "", {}, ("neuron", 1, 24)),
        ("inf2.48xlarge", "--replicas 3", {}, ("neuron", 3, 8)),
        ("inf2.48xlarge", "--replicas 24", {}, ("neuron", 24, 1)),
        ("inf2.48xlarge", "--replicas 4", {}, ("neuron", 4, 4)),  # 6 cores make no group
        ("inf2.48xlarge", "--num-shard 8", {}, ("neuron", 1, 8)),
        ("inf2.48xlarge", "--sharded false", {}, ("neuron", 1, 1)),
        ("inf2.48xlarge", "", {"NEURON_RT_NUM_CORES": "8"}, ("neuron", 1, 8)),
        (
            "inf2.48xlarge",
            "",
            {"NEURON_RT_VISIBLE_CORES": "4-7", "NEURON_RT_NUM_CORES": "8"},
            ("neuron", 1, 4),
        ),
        ("trn1.2xlarge", "", {}, ("neuron", 1, 2)),
        ("trn1.32xlarge", "", {}, ("neuron", 1, 32)),
        ("trn1.32xlarge", "--replicas 8", {}, ("neuron", 8, 2)),
        ("v5e-1", "", {}, ("tpu", 1, 1)),
        ("v5e-8", "", {"PJRT_DEVICE": "TPU"}, ("tpu", 1, 8)),
        ("v5e-8", "--replicas 8", {}, ("tpu", 8, 1)),
        ("v5e-8", "", {"TPU_VISIBLE_CHIPS": "4,5,6,7"}, ("tpu", 1, 4)),
        ("v6e-4", "--replicas 2", {}, ("tpu", 2, 2)),
        ("v6e-8", "--device cpu", {}, ("cpu", 1, 1)),
        ("v6e-8", "--device xla --num-shard 2 --replicas 3", {}, ("xla", 3, 2)),
        ("4xA100", "--sharded true", {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, ("cuda", 1, 4)),
        ("4xA100", "", {"CUDA_VISIBLE_DEVICES": '"1, 3,"'}, ("cuda", 1, 2)),
        ("4xA100", "--num-nodes 2 --node-rank 1 --master-addr a", {}, ("cuda", 1, 8)),
        ("3xV100", "", {"NVIDIA_VISIBLE_DEVICES": "all"}, ("cuda", 1, 3)),
        ("1xXPU", "", {}, ("xpu", 1, 1)),
        ("4xXPU", "", {"ZE_AFFINITY_MASK": "2,3"}, ("xpu", 1, 2)),
    ],
)
def test_a_shard_takes_all_that_is_visible_and_replicas_divide_it(
    host, name, flags, variables, expected
):
    config = host(name).lay_out(flags, **variables).config
    assert (config.device, config.replicas, config.num_parts) == expected


@pytest.mark.parametrize(("replicas", "cores"), [(24, 1), (3, 8), (1, 24)])
def test_each_neuron_rank_has_its_own_core_and_each_replica_its_own_port(host, replicas, cores):
    layout = host("inf2.48xlarge").lay_out(f"--replicas {replicas}")
    meetings = {first["NEURON_RT_ROOT_COMM_ID"] for first in layout.variables}
    assert len(meetings) == replicas
    for replica, first in enumerate(layout.variables):
        assert first == first | rank_variables(layout.config, 0, first)
        for rank in range(cores):
            assert first | rank_variables(layout.config, rank, first) == {
                "PJRT_DEVICE": "NEURON",
                "NEURON_RT_ROOT_COMM_ID": first["NEURON_RT_ROOT_COMM_ID"],
                "NEURON_RT_VISIBLE_CORES": str(replica * cores + rank),
                "NEURON_PJRT_PROCESS_INDEX": str(rank),
                "NEURON_PJRT_PROCESSES_NUM_DEVICES": ",".join(["1"] * cores),
                "PJRT_LOCAL_PROCESS_RANK": str(rank),
                "PJRT_LOCAL_PROCESS_COUNT": str(cores),
            }


def test_neuron_hosts_of_one_shard_meet_at_node_0(host):
    layout = host("trn1.2xlarge").lay_out("--num-nodes 2 --node-rank 1 --master-addr node-0")
    last = layout.variables[0] | rank_variables(layout.config, 3, layout.variables[0])
    assert last == last | {
        "NEURON_RT_ROOT_COMM_ID": "node-0:29501",
        "NEURON_RT_VISIBLE_CORES": "1",
        "NEURON_PJRT_PROCESS_INDEX": "3",
        "PJRT_LOCAL_PROCESS_RANK": "1",
    }


@pytest.mark.parametrize(
    ("name", "flags", "variables", "variable", "expected"),
    [
        ("inf2.48xlarge", "--replicas 3", {}, "NEURON_RT_VISIBLE_CORES", ["0-7", "8-15", "16-23"]),
        ("inf2.xlarge", "--replicas 2", {}, "NEURON_RT_VISIBLE_CORES", ["0", "1"]),
        (
            "inf2.24xlarge",
            "",
            {"NEURON_RT_VISIBLE_CORES": "4,5,6-7"},
            "NEURON_RT_VISIBLE_CORES",
            ["4-7"],
        ),
        ("4xA100", "--replicas 2", {}, "CUDA_VISIBLE_DEVICES", ["0,1", "2,3"]),
        (
            "4xA100",
            "--replicas 2",
            {"CUDA_VISIBLE_DEVICES": "3,1"},
            "CUDA_VISIBLE_DEVICES",
            ["3", "1"],
        ),
        # The container runtime has renumbered them, unless the container sees them all.
        ("2xA100", "", {"NVIDIA_VISIBLE_DEVICES": "6,7"}, "CUDA_VISIBLE_DEVICES", ["0,1"]),
        ("8xA100", "", {"NVIDIA_VISIBLE_DEVICES": "6,7"}, "CUDA_VISIBLE_DEVICES", ["6,7"]),
        (
            "1xA100",
            "--replicas 2",
            {"NVIDIA_VISIBLE_DEVICES": "MIG-a1,MIG-b2"},
            "CUDA_VISIBLE_DEVICES",
            ["MIG-a1", "MIG-b2"],
        ),
        ("2xXPU", "--replicas 2", {}, "ZE_AFFINITY_MASK", ["0", "1"]),
        (
            "v5e-8",
            "",
            {"TPU_CHIPS_PER_HOST_BOUNDS": "4,2,1"},
            "TPU_CHIPS_PER_PROCESS_BOUNDS",
            ["4,2,1"],
        ),
        (
            "v6e-8",
            "--replicas 2",
            {"TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"},
            "TPU_CHIPS_PER_PROCESS_BOUNDS",
            ["2,2,1"] * 2,
        ),
    ],
)
def test_a_replica_sees_only_its_own_devices(host, name, flags, variables, variable, expected):
    layout = host(name, OLDER_NEURON_IMAGE if "inf2" in name else None).lay_out(flags, **variables)
    assert [each[variable] for each in layout.variables] == expected
    assert rank_variables(layout.config, 0, layout.variables[0]) == {}


@pytest.mark.parametrize(
    ("replicas", "chips", "bounds"),
    [(8, list("01234567"), "1,1,1"), (1, ["0,1,2,3,4,5,6,7"], "2,4,1")],
)
def test_each_tpu_replica_is_a_slice_of_its_own(host, replicas, chips, bounds):
    variables = host("v5e-8").lay_out(f"--replicas {replicas}").variables
    assert [each["TPU_VISIBLE_CHIPS"] for each in variables] == chips
    assert len({each["TPU_PROCESS_PORT"] for each in variables}) == replicas
    for each in variables:
        assert ("ALLOW_MULTIPLE_LIBTPU_LOAD" in each) == (replicas > 1)
        assert each == each | {
            "PJRT_DEVICE": "TPU",
            "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
            "TPU_PROCESS_BOUNDS": "1,1,1",
            "CLOUD_TPU_TASK_ID": "0",
            "TPU_PROCESS_ADDRESSES": f"localhost:{each['TPU_PROCESS_PORT']}",
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        }


@given(
    st.sampled_from([("neuron", "inf2"), ("neuron", "trn1"), ("tpu", "v5e"), ("cuda", "")]),
    st.integers(1, 32),
    st.integers(1, 32),
)
def test_replicas_never_take_more_than_there_is(kind, one, other):
    replicas, count = sorted((one, other))
    devices = visible(Hardware(kind[0], count, kind[1]), {})
    assert (
        1
        <= split(ShardConfig("m", device=kind[0], replicas=replicas), devices).num_shard
        <= count // replicas
    )


@pytest.mark.parametrize(
    ("name", "flags", "variables", "message"),
    [
        ("inf2.xlarge", "--num-shard 24", {}, r"need 24, but this host has 2 NeuronCores \(inf2\)"),
        ("inf2.xlarge", "--replicas 3", {}, "need 3, but"),
        ("inf2.48xlarge", "--num-shard 6", {}, "only of 1, 2, 4, 8, 12, 24"),
        ("inf2.xlarge", "", {"NEURON_RT_NUM_CORES": "4"}, "NEURON_RT_NUM_CORES is '4'"),
        ("inf2.xlarge", "", {"NEURON_RT_VISIBLE_CORES": "0-3"}, "names device 2"),
        ("inf2.24xlarge", "", {"NEURON_RT_VISIBLE_CORES": "0,2"}, "consecutive"),
        ("inf2.24xlarge", "", {"NEURON_RT_VISIBLE_CORES": "3-1"}, "consecutive"),
        ("v5e-8", "--num-shard 3", {}, "only of 1, 2, 4, 8"),
        ("v5e-4", "--num-nodes 2 --node-rank 0 --master-addr a", {}, "cannot span hosts"),
        ("v5e-4", "--device xla --num-nodes 2 --node-rank 0 --master-addr a", {}, "cannot span"),
        ("1xA100", "--sharded true", {}, "needs 2 or more .* has 1 NVIDIA GPU"),
        ("2xA100", "--sharded true --device cpu", {}, "on a CPU a --num-shard of 2"),
        ("2xA100", "", {"CUDA_VISIBLE_DEVICES": "0;1"}, "must be indices or UUIDs"),
        ("2xA100", "", {"CUDA_VISIBLE_DEVICES": "0,0"}, "twice"),
        ("2xA100", "--device cuda", {"CUDA_VISIBLE_DEVICES": ""}, "hides every device"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(host, name, flags, variables, message):
    with pytest.raises(UsageError, match=message):
        host(name).lay_out(flags, **variables)


@pytest.mark.parametrize(
    ("name", "installed", "flags", "message"),
    [
        ("inf2.xlarge", {}, "", "has 2 NeuronCores .*torch-neuronx is not installed.*--device cpu"),
        (
            "inf2.xlarge",
            {"torch-neuronx": "1.0", "transformers-neuronx": "0.1"},
            "",
            "torch-neuronx 1.0 is only PyPI's placeholder",
        ),
        (
            "inf2.xlarge",
            {"torch-neuronx": "2.9.0", "transformers-neuronx": "0.1"},
            "--device neuron-legacy",
            "transformers-neuronx 0.1 is only",
        ),
        ("v5e-8", {}, "", "torch-xla is not installed. Install Shardline's `tpu` extra"),
        ("v5e-8", {"torch-xla": "2.9.0"}, "", "libtpu is not installed"),
    ],
)
def test_hardware_without_its_library_is_refused(host, name, installed, flags, message):
    with pytest.raises(Refusal, match=message):
        host(name, installed).lay_out(flags)


def test_a_gpu_with_a_cpu_build_of_torch_is_refused(host):
    gpus = host("2xV100")
    write(torch_version_file(gpus.root), "cuda: Optional[str] = None\nxpu: Optional[str] = '1'\n")
    with pytest.raises(Refusal, match=r"2 NVIDIA GPUs, but torch .* was built without CUDA"):
        gpus.lay_out()


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (OLDER_NEURON_IMAGE, "neuron-legacy"),
        (OLDER_NEURON_IMAGE | {"torch-neuronx": "2.9.0"}, "neuron"),
        ({"torch-neuronx": "2.8.0", "transformers-neuronx": "0.1"}, "neuron"),
    ],
)
def test_auto_takes_the_neuron_library_that_the_image_was_made_for(host, installed, expected):
    assert host("inf2.xlarge", installed).lay_out().config.device == expected


@pytest.mark.parametrize(
    ("installed", "driver", "runtime", "way_out"),
    [
        (None, "2.29.0.0", "2.29.40.0", "SDK 2.31.*NEURON_BASE"),
        (None, "2.29.0.0", "2.32.31.0", "SDK 2.31.*NEURON_BASE"),
        (None, "2.19.64.0", "2.32.31.0", "SDK 2.29 or earlier.*NEURON_BASE"),
        (None, "2.26.10.0", "2.32.31.0", "SDK 2.29 or earlier.*NEURON_BASE"),
        (
            OLDER_NEURON_IMAGE,
            "2.29.0.0",
            "2.27.23.0",
            "driver 2.28 or earlier, .* `neuron` image",
        ),
    ],
)
def test_a_neuron_runtime_that_rejects_the_driver_is_refused(
    host, installed, driver, runtime, way_out
):
    inf2 = host("inf2.48xlarge", installed)
    install_neuron(inf2.root, driver, runtime)
    with pytest.raises(Refusal, match=f"runtime {runtime} .* driver {driver}.*{way_out}"):
        inf2.lay_out()
    assert inf2.lay_out("--device cpu").config.device == "cpu"


@pytest.mark.parametrize(
    ("driver", "runtime", "is_doubtful"),
    [
        ("2.19.64.0", "2.31.24.0", False),
        ("2.27.4.0", "2.32.31.0", False),
        ("2.28.0.0", "2.27.23.0", False),
        ("2.29.0.0", "2.33.10.0", False),
        ("2.30.2.0", "2.33.10.0", False),
        ("", "2.32.31.0", False),
        ("2.29.0.0", "unknown", False),
        ("2.30.2.0", "2.29.40.0", True),
        ("2.19.64.0", "2.33.10.0", True),
        ("2.10.11.0", "2.29.40.0", True),
    ],
)
def test_any_other_pair_is_tried_with_a_warning_if_it_is_in_doubt(
    host, caplog, driver, runtime, is_doubtful
):
    inf2 = host("inf2.xlarge")
    install_neuron(inf2.root, driver, runtime)
    assert inf2.lay_out().config.device == "neuron"
    assert (f"runtime {runtime} may not work" in caplog.text) == is_doubtful


def test_the_runtime_that_counts_is_the_one_that_would_be_loaded(host):
    inf2 = host("inf2.xlarge")
    install_neuron(inf2.root, "2.29.0.0", "2.33.10.0", "home/newer")
    assert inf2.lay_out(LD_LIBRARY_PATH="/none:/home/newer:").config.device == "neuron"
    with pytest.raises(Refusal, match=r"runtime 2\.29\.40"):
        inf2.lay_out()


@pytest.mark.parametrize(
    ("name", "has_files", "variables", "why"),
    [
        (
            "2xA100",
            True,
            {"CUDA_VISIBLE_DEVICES": "-1"},
            "CUDA_VISIBLE_DEVICES hides 2 NVIDIA GPUs",
        ),
        ("v5e-4", True, {"PJRT_DEVICE": "CPU"}, "PJRT_DEVICE=CPU hides 4 TPU chips"),
        ("2xA100", False, {}, "NVIDIA GPUs have no files in /dev"),
        ("inf2.xlarge", False, {}, "NeuronCores have no files in /dev"),
        ("v5e-4", False, {}, "TPU chips have no files in /dev"),
    ],
)
def test_the_cpu_is_never_chosen_over_an_accelerator_in_silence(
    host, caplog, name, has_files, variables, why
):
    made = host(name)
    if not has_files:
        shutil.rmtree(made.root / "dev")
    assert made.lay_out(**variables).config.device == "cpu"
    assert why in next(r.message for r in caplog.records if r.levelname == "WARNING")


def test_a_tpu_image_without_a_tpu_is_refused(host):
    with pytest.raises(Refusal, match="PJRT_DEVICE is TPU, but no accelerator was found"):
        host("1xT4").lay_out(PJRT_DEVICE="TPU")


def test_a_container_counts_only_the_chips_that_it_was_given(host):
    made = host("inf2.48xlarge")
    for index in (*range(4), *range(8, 12)):
        (made.root / f"dev/neuron{index}").unlink()
    assert made.lay_out().config.num_shard == 8


def test_a_chip_of_another_generation_is_refused_by_name(host):
    made = host("inf2.xlarge")
    write(made.root / "sys/devices/virtual/neuron_device/neuron0/core_count", "4\n")
    with pytest.raises(Refusal, match="chips of 4 cores, but Shardline runs on inf2 and trn1"):
        made.lay_out()


def test_an_integrated_gpu_is_used_only_when_named(host):
    made = host("1xXPU")
    card = made.root / "sys/class/drm/renderD128/device"
    card.symlink_to(Path(shutil.move(card, made.root / "sys/0000:00:02.0")))
    assert made.lay_out().config.device == "cpu"
    assert made.lay_out("--device xpu").variables == [{"ZE_AFFINITY_MASK": "0"}]


def test_a_named_device_that_is_not_in_dev_is_left_to_its_library(host, caplog):
    layout = host("1xT4").lay_out("--device neuron --num-shard 3 --replicas 2")
    assert [each["NEURON_RT_VISIBLE_CORES"] for each in layout.variables] == ["0", "3"]
    assert "No NeuronCore is in /dev" in caplog.text


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("inf2.48xlarge", "", 8),
        ("inf2.48xlarge", "--num-shard 2", 2),
        ("inf2.xlarge", "", 2),
        ("4xA100", "", 4),
    ],
)
def test_an_exports_cores_are_the_default_split_on_neuron_where_they_fit(
    host, name, flags, expected
):
    made = host(name)
    write(made.model / "config.json", '{"neuron": {"num_cores": 8}}')
    assert made.lay_out(flags).config.num_shard == expected
