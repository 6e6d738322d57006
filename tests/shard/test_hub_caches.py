"""The Hub and its cache: what is not downloaded, a Hub that fails, and interrupted downloads."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import hub as hub_module
from shardline_shard.checkpoint import partials, retries
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.engines import assert_matches, load
from tests.support.hub import Hub, sha_of
from tests.support.models import save_tiny
from tests.support.processes import wait_until

MODEL = "team/model"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A mounted volume, with the cache that HF_HOME=/data gives."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "data/hub"))
    return tmp_path / "data"


@pytest.fixture
def hub(tiny_model, data, monkeypatch):
    with Hub({MODEL: {"main": tiny_model}}) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


def weights_asked_of(hub):
    return {c.rpartition("/")[2] for c in hub.calls if c.endswith((".safetensors", ".bin"))}


@pytest.mark.parametrize("is_offline", [False, True], ids=["online", "offline"])
@pytest.mark.parametrize("setting", ["HF_HOME", "HUGGINGFACE_HUB_CACHE"])
@pytest.mark.parametrize(("held", "other"), [(".", "hub"), ("hub", ".")])
def test_a_volume_of_either_layout_is_not_downloaded_again(
    hub, data, tiny_model, monkeypatch, held, other, setting, is_offline
):
    snapshot_download(MODEL, cache_dir=data / held)
    snapshot_download(MODEL, cache_dir=data / other, allow_patterns="*.json")  # as `check` leaves
    hub.calls.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    cache = None if setting == "HF_HOME" else str(data)
    assert load(MODEL, huggingface_hub_cache=cache).sha == sha_of(tiny_model)
    assert not (hub.calls if is_offline else weights_asked_of(hub))


def test_what_neither_layout_has_goes_to_the_cache_that_was_named(hub, data):
    (data / "models--team--other").mkdir(parents=True)
    load(MODEL)
    assert weights_asked_of(hub) == {"model.safetensors"}
    assert [
        path.parent for path in data.rglob("models--team--model") if "lock" not in str(path)
    ] == [data / "hub"]


def test_a_cache_that_is_a_file_is_refused_by_name(hub, tiny_model):
    with pytest.raises(Refusal, match=r"is a file\. Give --huggingface-hub-cache a folder"):
        load(MODEL, huggingface_hub_cache=str(tiny_model / "config.json"))


@pytest.mark.parametrize("is_installed", [False, True])
def test_hf_transfer_stays_on_only_if_it_is_installed(hub, monkeypatch, is_installed):
    """huggingface_hub before 1.0 has this constant, and fails each download that cannot obey it."""
    monkeypatch.setattr(constants, "HF_HUB_ENABLE_HF_TRANSFER", True, raising=False)
    monkeypatch.setattr(hub_module, "find_spec", lambda name: is_installed)
    load(MODEL)
    assert constants.HF_HUB_ENABLE_HF_TRANSFER is is_installed


def test_sharded_bin_files_are_fetched_and_match(hub, folder, tiny_model):
    tensors = load_file(tiny_model / "model.safetensors")
    file_of = {n: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, n in enumerate(tensors)}
    for file in set(file_of.values()):
        torch.save({n: t for n, t in tensors.items() if file_of[n] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": file_of}))
    (folder / "model.safetensors").rename(folder / "training_args.bin")
    hub.repositories[MODEL]["main"] = folder
    assert_matches(tiny_model, load(MODEL).engine, [(5, 6, 7)])
    assert weights_asked_of(hub) == set(file_of.values())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_come_from_the_hub_at_their_revision_and_then_from_the_cache(
    hub, tiny_model, tmp_path, monkeypatch
):
    save_adapters(tiny_model, tmp_path, main=ATTENTION, v2=ATTENTION)
    hub.repositories["team/lora"] = {name: tmp_path / name for name in ("main", "v2")}
    local = load(MODEL, lora_adapters=(f"team/lora={tmp_path / 'v2'}", f"new={tmp_path / 'main'}"))
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        model = load(MODEL, lora_adapters=("team/lora@v2", "new=team/lora"))
        assert (model.adapters, model.fingerprint) == (["team/lora", "new"], local.fingerprint)


def test_the_override_gives_the_weights_and_the_hub_the_rest(hub, tmp_path):
    other, held = save_tiny(tmp_path / "other", seed=1), tmp_path / "held"
    held.mkdir()
    shutil.copy(other / "model.safetensors", held)
    assert_matches(other, load(MODEL, weights_cache_override=str(held)).engine, [(5, 6, 7)])
    assert not weights_asked_of(hub)


def test_a_local_folder_takes_the_override_only_if_it_has_no_weights(folder, tiny_model, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1)
    model = load(folder, weights_cache_override=str(other))
    assert model.fingerprint == load(tiny_model).fingerprint
    assert [d.source for d in model.decisions if d.topic == "warning"] == [
        "--weights-cache-override"
    ]
    (folder / "model.safetensors").unlink()
    assert load(folder, weights_cache_override=str(other)).fingerprint == load(other).fingerprint


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.gguf", "model.gguf is a file"),
        ("absent", "absent does not exist"),
        (".", "has no model.safetensors .* GGUF is not read"),
    ],
)
def test_a_wrong_kind_of_override_is_refused_by_name(hub, tmp_path, name, cause):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(Refusal, match=f"^--weights-cache-override cannot be used.*{cause}"):
        load(MODEL, weights_cache_override=str(tmp_path / name))
    assert not weights_asked_of(hub)


def start():
    return inspect(ShardConfig(MODEL), Record(), download=True).folder.sha


def check():
    return inspect(ShardConfig(MODEL), Record(), download=False).folder.sha


@pytest.fixture
def waits(monkeypatch):
    """The seconds that it would have slept."""
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    return waits


@pytest.mark.parametrize(
    ("run", "call", "status"),
    [
        (start, "GET /api/models", 429),
        (start, "GET /api/models", 500),
        (start, "GET .*/config.json", 502),
        (start, "GET .*safetensors", 503),
        (check, "POST .*paths-info|GET .*/tree/", 520),
        (check, "GET .*safetensors", 522),
    ],
)
def test_a_call_that_fails_is_made_again(hub, tiny_model, waits, caplog, run, call, status):
    hub.faults = [(call, status, {})] * 2
    assert run() == sha_of(tiny_model)
    assert (hub.faults, len(waits)) == ([], 2)
    assert f"The Hub answered {status} for " in caplog.text


@pytest.mark.parametrize(
    ("header", "value", "asked_s"),
    [
        ("Retry-After", lambda: "90", 90),
        ("Retry-After", lambda: formatdate(time.time() + 92, usegmt=True), 90),
        ("RateLimit", lambda: '"api";r=0;t=290', 290),
        ("RateLimit", lambda: '"api";r=40;t=290', 1),
        ("Retry-After", lambda: "soon", 1),
    ],
)
def test_the_wait_is_as_long_as_the_hub_asks(hub, waits, header, value, asked_s):
    hub.faults = [("/api/", 429, {header: value()})]
    start()
    [wait_s] = waits
    assert asked_s - 10 * ("GMT" in value()) <= wait_s < asked_s + 3


@pytest.mark.parametrize(
    ("headers", "num_waits", "message"),
    [
        ({}, 7, r"answered 429 for team/model, and still did after 1\d\d s"),
        ({"Retry-After": "250"}, 2, "asks for a wait of 250 s"),
        ({"Retry-After": "86400"}, 0, "asks for a wait of 86400 s"),
    ],
)
def test_the_waiting_is_bounded(hub, waits, headers, num_waits, message):
    check()  # which leaves a snapshot that is no use to a start
    hub.faults = [("/api/", 429, headers)] * 100
    with pytest.raises(Refusal, match=message):
        start()
    assert len(waits) == num_waits


def test_neither_a_whole_cache_nor_a_wrong_name_waits(hub, waits):
    sha = start()
    hub.faults = [("/api/", 503, {})]
    assert start() == sha
    with pytest.raises(Refusal, match="no such model"):
        inspect(ShardConfig("team/absent"), Record(), download=True)
    assert (hub.faults, waits) == ([], [])


def test_an_offline_start_finds_the_last_commit_that_was_downloaded_whole(
    hub, tiny_model, folder, monkeypatch
):
    def offline_start():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return start()

    start()
    hub.repositories[MODEL]["main"] = folder
    assert check() == sha_of(folder)
    assert offline_start() == sha_of(tiny_model)
    hub.faults = [("GET .*safetensors", 403, {})]
    with pytest.raises(Refusal, match="could not be fetched"):
        start()
    assert offline_start() == sha_of(tiny_model)
    assert start() == offline_start() == sha_of(folder)


def partial_files(data):
    return list(data.rglob("*.incomplete"))


@contextmanager
def other_download(hub, data):
    """Another program that uses the Hub's client, half-way through the weights."""
    hub.flowing.clear()
    code = f"import huggingface_hub as hub; hub.hf_hub_download('{MODEL}', 'model.safetensors')"
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(data / "hub"), "HF_HOME": str(data)}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as process:
        try:
            wait_until(lambda: partial_files(data))
            yield process
        finally:
            process.kill()
            hub.flowing.set()


def test_a_start_removes_what_a_killed_download_left_but_not_a_running_ones(
    hub, data, folder, monkeypatch
):
    monkeypatch.setattr(partials, "QUIET_S", 0)
    hub.repositories[MODEL]["other"] = folder
    config = ShardConfig(MODEL, revision="other", weights_cache_override=str(folder))
    with other_download(hub, data):
        inspect(config, Record(), download=True)
        assert len(partial_files(data)) == 1
    start()
    assert partial_files(data) == []


def test_a_partial_file_stays_if_it_grows_with_no_lock_or_can_be_resumed(tmp_path, monkeypatch):
    (blobs := tmp_path / "blobs").mkdir()
    kept = {"a.0f.incomplete", "b.incomplete", "c"}
    for name in (*kept, "c.incomplete", "d.0f.incomplete"):
        (blobs / name).touch()
    clock = SimpleNamespace(
        time=time.time, sleep=lambda _: os.utime(blobs / "a.0f.incomplete", (1, 1))
    )
    monkeypatch.setattr(partials, "time", clock)
    partials.remove_abandoned(tmp_path)
    assert {path.name for path in blobs.iterdir()} == kept
