"""The images that the Dockerfile really builds, run as user 65532 on a read-only root."""

import re
import shutil
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.builder import FULL, Builder
from tests.support.containers import Container

pytestmark = [pytest.mark.images, pytest.mark.timeout(1800)]

USER = 65532


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    with Builder(tmp_path_factory.mktemp("images")) as builder:
        yield builder


@pytest.fixture(scope="module")
def router(builder):
    return builder.build("router")


@pytest.fixture(scope="module")
def cpu(builder):
    return builder.build("cpu")


@pytest.fixture
def volumes(tmp_path, scripted_model):
    mounts = {f"/{name}": tmp_path / name for name in ("data", "tmp", "model")}
    shutil.copytree(scripted_model, mounts["/model"])
    for folder in mounts.values():
        folder.mkdir(exist_ok=True)
    subprocess.run(["chown", "--recursive", str(USER), *mounts.values()], check=True)
    return mounts


def assert_serves_unprivileged_and_stops(server, *others):
    server.wait_for_log("Ready: serving")
    server.assert_answers(3000)
    info = server.call(3000, "/info").json()
    assert (info["self_check"], "avx" in info["model_device_type"]) == ("verified", True)
    for container in server, *others:
        (first,) = psutil.Process(container.popen.pid).children()
        assert {*first.uids(), *first.gids()} == {USER}
        assert re.search(r"CapEff:\s+0+\n", Path(f"/proc/{first.pid}/status").read_text())
        assert container.passes(["grep", "-q", r"^\S* / \S* ro,", "/proc/mounts"])
        container.terminate()
        assert container.wait_for_exit() == 0


def test_the_router_has_no_torch_and_says_so_if_it_is_made_a_shard(host, router):
    assert not [*router.root.glob("usr/local/lib/*/site-packages/torch")]
    with Container(host, router, ["shard", "--model-id", "m"]) as shard:
        assert shard.wait_for_exit() == 1
        assert "`shard` extra" in shard.log


def test_the_cpu_image_serves_alone(host, cpu, volumes):
    flags = ["--model-id", "/model", "--port", "3000"]
    with Container(host, cpu, flags, mounts=volumes, user=USER) as server:
        assert_serves_unprivileged_and_stops(server)
    assert [*volumes["/data"].glob("shardline/self-check/*")]


def test_the_router_serves_from_a_cpu_shard_and_needs_no_volume(stack, hosts, router, cpu, volumes):
    address = f"{hosts[1].address}:50051"
    flags = ["shard", "--model-id", "/model", "--listen", address]
    shard = stack.enter_context(Container(hosts[1], cpu, flags, mounts=volumes, user=USER))
    front = stack.enter_context(Container(hosts[0], router, ["router", "--shard", address]))
    shard.wait_for_log("Ready: ")
    assert shard.passes(["shardline", "health", address])
    assert_serves_unprivileged_and_stops(front, shard)


def test_nothing_that_awss_base_images_set_is_inherited(cpu):
    assert cpu.config["Healthcheck"]["Test"] == ["NONE"]
    assert not cpu.config["Cmd"]
    assert (
        cpu.config["Labels"]["com.amazonaws.sagemaker.capabilities.accept-bind-to-port"] == "false"
    )
    assert cpu.env["TMPDIR"] == cpu.env["TEMP"] == "/tmp"


@pytest.mark.parametrize("name", ["neuron", "neuron-legacy"])
def test_a_neuron_images_base_is_an_argument(builder, name):
    argument = f"--build-arg={name.upper().replace('-', '_')}_BASE={FULL}"
    assert (builder.build(name, f"--target={name}", argument).root / "usr/bin/gcc").is_symlink()


def test_triton_builds_its_launcher_in_the_cuda_stage_with_the_driver_where_gke_puts_it(
    builder, host, volumes, tmp_path
):
    """The stage lacks only the last one's pip install. The driver's functions do nothing."""
    triton = Path(find_spec("triton").origin).parent
    header = (triton / "backends/nvidia/include/cuda.h").read_text()
    source = "".join(
        f"int {name}() {{ return 0; }}" for name in {*re.findall(r"\bcu[A-Z]\w+", header)}
    )
    (driver := tmp_path / "driver").mkdir()
    compiler = ["gcc", "-shared", "-xc", "-", "-o", driver / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)

    image = replace(builder.build("cuda", "--target=cuda"), entrypoint=["python", "-c"])
    code = "from triton.backends.nvidia.driver import CudaUtils; CudaUtils()"
    mounts = volumes | {"/usr/local/nvidia/lib64": driver, "/opt/ml/triton": triton}
    env = {"PYTHONPATH": "/opt/ml", "TRITON_CACHE_DIR": "/data/shardline/triton"}
    with Container(host, image, [code], env, mounts, USER) as python:
        assert python.wait_for_exit() == 0
    assert [*volumes["/data"].glob("shardline/triton/*/cuda_utils*.so")]
