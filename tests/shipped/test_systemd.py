"""The systemd unit, and the recipes for inf2.48xlarge."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import Http, Process, have_ended
from tests.support.tools import ROOT, deploy_tool

pytestmark = pytest.mark.deploy

FOLDER = ROOT / "deploy/systemd"
UNIT = (FOLDER / "shardline.service").read_text()
UNIT = UNIT.replace("/opt/shardline/bin", str(Path(sys.executable).parent))
SIZES = "num_hidden_layers hidden_size num_attention_heads intermediate_size".split()
SHAPES = {
    "meta-llama/Llama-3.3-70B-Instruct": (80, 8192, 64, 28672),
    "meta-llama/Llama-3.1-8B-Instruct": (32, 4096, 32, 14336),
    "meta-llama/Llama-3.2-3B-Instruct": (28, 3072, 24, 8192),
}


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
    env = recipe(name)
    config = dict(zip(SIZES, SHAPES[env.pop("MODEL_ID")], strict=True))
    config |= {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
    config |= {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Process("check", tmp_path, "--instance", "inf2.48xlarge", "--json", env=env) as check:
        assert check.wait_for_exit() == 0
        fit = json.loads(check.log[check.log.index("{\n") :])["fit"]
    assert f"{fit['replicas']}x{fit['num_shard']}" == name
