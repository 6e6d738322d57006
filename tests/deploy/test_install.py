"""What a user installs, in new environments away from the checkout: `make test-install`."""

import os
import subprocess
import sys
import tarfile

import pytest

from tests.support.processes import Http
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


def test_the_source_package_holds_what_the_kernels_are_built_from(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as package:
        held = {name.partition("/")[2] for name in package.getnames()}
    kernels = {str(file.relative_to(ROOT)) for file in ROOT.glob("shard/**/kernels/*.[ch]")}
    assert kernels
    assert {"setup.py", "README.md", *kernels} <= held


def test_a_git_install_serves_even_without_a_compiler(tmp_path, scripted_model):
    requirement = f"shardline[shard] @ git+file://localhost{ROOT}"  # older pips need the host
    installed = install(tmp_path, requirement, env=os.environ | {"CC": "false"})
    assert "plain torch" in served_device(installed, scripted_model)
