"""What a user installs, in new environments away from the checkout: `make test-install`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.images import DOCKERFILE, read_image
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


def run_step(step, env, folder, arguments=()):
    """A RUN of the Dockerfile, with /src and /wheel in `folder`, and this host's package index."""
    arguments = {name: value for name, value in dict(arguments).items() if "INDEX" not in name}

    def moved(text):
        return re.sub(r"/(src|wheel)\b", rf"{folder}/\1", text)

    variables = {name: moved(value) for name, value in arguments.items()}
    variables |= {"PATH": f"{env}/bin:{os.environ['PATH']}", "PIP_COMPILE": "0"}
    run("sh", "-c", moved(step), env=os.environ | variables, cwd=folder)


@pytest.fixture(scope="module")
def wheel_stage(tmp_path_factory):
    """Built by way of the source package, less what the Dockerfile's ignore list leaves out."""
    folder = tmp_path_factory.mktemp("stage")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    run("tar", "--extract", "--file", next(folder.glob("*.tar.gz")), cwd=folder)
    source = next(folder.glob("*/setup.py")).parent
    shutil.copy(ROOT / "constraints.txt", source)
    for name in re.findall(r"\n!(.*)", Path(f"{DOCKERFILE}.dockerignore").read_text()):
        (folder / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(folder / "src" / name)
    for step in read_image("cpu", stage="wheel").steps:
        run_step(step, sys.prefix, folder)
    return folder


def install_image(name, wheel_stage, folder):
    image = read_image(name)
    run(sys.executable, "-m", "venv", folder / "env")
    for step in image.steps:
        run_step(step, folder / "env", wheel_stage, image.arguments)
    return {"command": [folder / "env/bin" / image.entrypoint[0]], "cwd": folder}


def test_the_cpu_images_steps_serve_with_the_kernels(wheel_stage, tmp_path, scripted_model):
    assert "avx" in served_device(install_image("cpu", wheel_stage, tmp_path), scripted_model)


def test_a_git_install_serves_even_without_a_compiler(tmp_path, scripted_model):
    requirement = f"shardline[shard] @ git+file://localhost{ROOT}"  # older pips need the host
    installed = install(tmp_path, requirement, env=os.environ | {"CC": "false"})
    assert "plain torch" in served_device(installed, scripted_model)


def test_the_router_images_steps_give_a_router_and_no_torch(wheel_stage, tmp_path, scripted_shard):
    installed = install_image("router", wheel_stage, tmp_path)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    with Http("router", "--shard", scripted_shard.address, **installed) as router:
        assert router.ready().generate(" red")["generated_text"] == " green blue"
    with Process("shard", "--model-id", "m", **installed) as shard:
        assert shard.wait_for_exit() == 1
        assert "`shard` extra" in shard.log
