"""What is not downloaded: weights in TGI's two cache layouts, or in --weights-cache-override."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from shardline_shard.checkpoint import hub as hub_module
from shardline_shard.errors import Refusal
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.engines import assert_matches, load
from tests.support.hub import Hub, sha_of
from tests.support.models import save_tiny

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
