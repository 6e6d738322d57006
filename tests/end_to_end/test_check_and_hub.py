"""`shardline check`, and the Hub: revisions, tokens, refusals, and caches that are all there is."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.hub import TOKEN, Hub, sha_of
from tests.support.models import SMOLLM2, edit_json, save_tiny
from tests.support.processes import Http, Process, Shard, wait_until

COMMAND = (sys.executable, "-m", "shardline")
# Root may write anywhere, unless it gives up that power.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override") * (os.geteuid() == 0) + COMMAND


def check(*args, **options):
    with Process("check", *args, "--json", **options) as process:
        status, log = process.wait_for_exit(), process.log
    assert "Traceback" not in log
    assert TOKEN not in log
    report = json.loads(log[log.index("{\n") :])
    assert (status, report["ok"]) == ((1, False) if report["refusal"] else (0, True))
    return report


def topics(report):
    return {decision["topic"]: decision["value"] for decision in report["decisions"]}


@pytest.fixture(scope="module")
def revisions(tmp_path_factory, scripted_model):
    wide = save_tiny(tmp_path_factory.mktemp("wide"), "qwen2", vocab_size=50_000)
    old = shutil.copytree(wide, tmp_path_factory.mktemp("old") / "bin")
    torch.save(load_file(wide / "model.safetensors"), old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    return {"main": scripted_model, "v2": wide, "old": old}


@pytest.fixture
def hub(revisions):
    with Hub(dict.fromkeys(["team/open", "team/gated", "team/private"], revisions)) as hub:
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN": "",
    }


def test_check_the_log_describe_and_info_show_one_record(tiny, tiny_model):
    decisions, info = check(tiny_model)["decisions"], tiny.get("/info").json()
    assert topics({"decisions": decisions}).keys() >= {
        "weights",
        "end tokens",
        "chat template",
        "tool calls",
        "rope",
        "dtype",
        "size",
    }
    assert [each for each in info["decisions"] if each["topic"] != "self-check"] == decisions
    assert (info["self_check"], len(info["decisions"])) == ("verified", len(decisions) + 1)
    for decision in info["decisions"]:
        assert "{topic}: {value} [{source}]".format(**decision) in tiny.log


def test_check_refuses_in_the_words_that_serve_does(folder):
    edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    refusal = check(folder)["refusal"]
    for command in (["check"], ["serve", "--hostname", "localhost", "--port", 0, "--model-id"]):
        with Process(*command, folder) as process:
            assert process.wait_for_exit() == 1
            assert process.log.splitlines()[-1].endswith(refusal)


def test_check_takes_the_settings_into_account(tiny_model):
    assert "context is 512" in check(tiny_model, "--max-total-tokens", 600)["refusal"]
    sizes = [check(SMOLLM2, *flags)["weight_bytes"] for flags in ([], ["--quantize", "int8"])]
    assert sizes[1] / sizes[0] <= 0.55


def test_check_needs_neither_torch_nor_transformers(tiny_model):
    command = [sys.executable, "-X", "importtime", "-m", "shardline", "check", tiny_model]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split()[-1] for line in log.splitlines()}
    assert modules & {"tokenizers", "torch", "transformers"} == {"tokenizers"}


@pytest.mark.parametrize("revision", ["v2", "old"])
def test_check_reads_only_headers_from_the_hub(hub, env, revisions, revision):
    report = check("team/open", "--revision", revision, env=env)
    assert (topics(report)["family"], topics(report)["revision"]) == (
        "qwen2",
        sha_of(revisions[revision]),
    )
    assert hub.bytes_sent < report["weight_bytes"] / 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["team/absent"], "the Hub has no such model"),
        (["team/private"], "for a private model, set HF_TOKEN"),
        (["team/gated"], "is gated. Accept its terms"),
        (["team/open", "--revision", "v9"], "has no revision 'v9'"),
        (["./absent"], "neither a folder nor a Hub id"),
    ],
)
def test_what_the_hub_will_not_give_is_one_clear_message(env, args, message):
    assert message in check(*args, env=env)["refusal"]


@pytest.mark.parametrize(
    ("name", "variable"), [("gated", "HF_TOKEN"), ("private", "HUGGING_FACE_HUB_TOKEN")]
)
def test_a_token_opens_it(env, name, variable):
    assert check(f"team/{name}", env=env | {variable: TOKEN})["ok"]


@pytest.mark.slow
def test_only_the_needed_weights_are_fetched_and_the_cache_then_serves_alone(hub, env, tmp_path):
    flags = ("team/open", "--revision", "old")
    with Shard(*flags, env=env) as shard:
        fingerprint = shard.ready().describe().model.fingerprint
        assert "Downloading pytorch_model.bin" in shard.log

    hub.calls.clear()
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    with Shard(*flags, env=env | {"HF_HUB_OFFLINE": "1"}, command=UNPRIVILEGED) as shard:
        assert shard.ready().describe().model.fingerprint == fingerprint
    assert hub.calls == []
    assert check(*flags, env=env, command=UNPRIVILEGED)["ok"]
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        report = check(
            *flags, env=env | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        )
    assert report["ok"]
    assert any("using the cached copy" in each["value"] for each in report["decisions"])


def test_with_a_read_only_cache_downloads_go_elsewhere(env, tmp_path):
    tmp_path.chmod(0o555)
    with Http("serve", "--model-id", "team/open", env=env, command=UNPRIVILEGED) as server:
        assert server.ready().generate(" red")["generated_text"] == " green blue"
        assert "the cache is read-only" in server.log
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_read_only_model_folder_serves(folder):
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    with Shard(folder, "--cache-dir", folder, command=UNPRIVILEGED, self_check=True) as shard:
        assert shard.ready().describe().model.decisions[-1].value.startswith("verified")


def test_sigterm_during_a_download_leaves_no_partial_file(hub, env, tmp_path):
    hub.flowing.clear()
    with Http("serve", "--model-id", "team/open", env=env) as server:
        server.wait_for_log("Downloading model.safetensors")
        wait_until(lambda: list(tmp_path.rglob("*.incomplete")))
        server.popen.terminate()
        assert server.wait_for_exit() == 0
    assert list(tmp_path.rglob("*.incomplete")) == []
