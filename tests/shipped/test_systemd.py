"""The systemd unit, and the recipes for inf2.48xlarge."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shipped.sizes import fit_on_inf2
from tests.support.processes import Http, have_ended
from tests.support.tools import ROOT, deploy_tool

pytestmark = pytest.mark.deploy

FOLDER = ROOT / "deploy/systemd"
UNIT = (FOLDER / "shardline.service").read_text()
UNIT = UNIT.replace("/opt/shardline/bin", str(Path(sys.executable).parent))


def said(key, text=UNIT):
    return " ".join(re.findall(rf"^{key}=(.*)", text, re.MULTILINE)).split()


def recipe(name):
    text = (FOLDER / f"recipes/{name}.env").read_text()
    return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    (unit := tmp_path / "shardline.service").write_text(UNIT)
    done = subprocess.run([deploy_tool("systemd-analyze"), "verify", unit], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_unit_serves_stops_and_is_not_restarted_for_a_bad_setting(scripted_model, tmp_path):
    pairs = said("Environment", UNIT.replace("/var/lib/shardline", str(tmp_path)))
    env = dict(pair.split("=") for pair in pairs) | recipe("1x24")
    env["MODEL_ID"] = str(scripted_model)
    with Http(command=said("ExecStart"), env=env, cwd=tmp_path) as server:
        assert server.ready().generate(" red")["generated_text"] == " green blue"
        children = server.children()
        server.popen.terminate()
        assert server.wait_for_exit() == 0
        assert have_ended(children)
    with Http(command=said("ExecStart"), env=env | {"MAX_BATCH_SIZE": "many"}) as server:
        assert [str(server.wait_for_exit())] == said("RestartPreventExitStatus")


@pytest.mark.parametrize("name", ["1x24", "3x8", "24x1"])
def test_a_recipe_gives_its_layout_and_its_model_fits(name, tmp_path):
    fit = fit_on_inf2(tmp_path, recipe(name))
    assert f"{fit['replicas']}x{fit['num_shard']}" == name
