"""What a user installs, in new environments away from the checkout: `make test-install`."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import Http, Process
from tests.support.tools import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def run(*command, **options):
    subprocess.run([*map(str, command)], check=True, **options)


def install(folder, requirement, **options):
    run(sys.executable, "-m", "venv", folder / "env")
    pip = folder / "env/bin/pip"
    run(
        pip,
        "install",
        "--quiet",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        requirement,
        **options,
    )
    return {"command": [folder / "env/bin/shardline"], "cwd": folder}


def served_device(installed, model):
    with Http("serve", "--model-id", model, self_check=True, **installed) as server:
        assert server.ready().generate(" red")["generated_text"] == " green blue"
        assert server.get("/info").json()["self_check"] == "verified"
        return server.get("/info").json()["model_device_type"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source package
    return next(folder.glob("*.whl"))


def test_the_wheel_serves_with_its_kernels(wheel, tmp_path, scripted_model):
    assert "avx" in served_device(install(tmp_path, f"{wheel}[shard]"), scripted_model)


def test_a_git_install_serves_even_without_a_compiler(tmp_path, scripted_model):
    requirement = f"shardline[shard] @ git+file://localhost{ROOT}"  # older pips need the host
    installed = install(tmp_path, requirement, env=os.environ | {"CC": "false"})
    assert "plain torch" in served_device(installed, scripted_model)


def test_without_extras_there_is_a_router_and_no_torch(wheel, tmp_path, scripted_shard):
    installed = install(tmp_path, wheel)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    with Http("router", "--shard", scripted_shard.address, **installed) as router:
        assert router.ready().generate(" red")["generated_text"] == " green blue"
    with Process("shard", "--model-id", "m", **installed) as shard:
        assert shard.wait_for_exit() == 1
        assert "`shard` extra" in shard.log
