"""Any changed weight changes the fingerprint, and a warm start reads no weight to learn that."""

import os
import random
import time

import pytest
import torch
from safetensors.torch import load_file

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import digest, reader
from shardline_shard.startup import assembly as startup
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.engines import load
from tests.support.models import edit_tensors, save_tiny

WEIGHTS = "model.safetensors"


def nudge(path, name, rng):
    """One value of one tensor becomes the next float."""

    def change(tensors):
        values = tensors[name].view(-1).view(torch.int32)
        values[rng.randrange(len(values))] ^= 1

    edit_tensors(path, change)


@pytest.fixture
def hashed(monkeypatch):
    """The tensors that have been hashed. Even small files' hashes are kept."""
    names, real = [], digest._hash
    monkeypatch.setattr(digest, "MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(digest, "_hash", lambda t, rows: names.append(t.name) or real(t, rows))
    return names


def test_other_weights_or_precision_give_another_fingerprint(tmp_path, tiny_model):
    models = [
        load(tiny_model),
        load(tiny_model, dtype="float16"),
        load(tiny_model, quantize="int8"),
        load(save_tiny(tmp_path, seed=1)),
    ]
    assert len({model.fingerprint for model in models}) == 4


def test_the_last_bit_of_any_one_weight_changes_it(folder, monkeypatch):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1000)
    rng, names, seen = random.Random(0), load_file(folder / WEIGHTS), {load(folder).fingerprint}
    for name in names:
        nudge(folder / WEIGHTS, name, rng)
        seen.add(load(folder).fingerprint)
    assert len(seen) == len(names) + 1


@pytest.mark.parametrize("is_merged", [False, True])
def test_so_does_one_of_an_adapters(tiny_model, tmp_path, is_merged):
    items, _ = save_adapters(tiny_model, tmp_path, own=ATTENTION)
    path = tmp_path / "own/adapter_model.safetensors"

    def fingerprint():
        model = load(path.parent) if is_merged else load(tiny_model, lora_adapters=items)
        return model.fingerprint

    before = fingerprint()
    nudge(path, min(load_file(path)), random.Random(0))
    assert fingerprint() != before


def test_a_warm_start_hashes_nothing_until_a_file_is_written(folder, tmp_path, hashed):
    def start():
        time.sleep(2 * digest.FINE_TICK_S)
        hashed.clear()
        return load(folder, cache_dir=str(tmp_path / "cache")).fingerprint, len(hashed)

    first, count = start()
    assert count == len(load_file(folder / WEIGHTS))
    assert start() == (first, 0)

    # In place, and with its size and mtime as they were, as `rsync --inplace -t` may leave it.
    status = (folder / WEIGHTS).stat()
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(bytes(4))
    os.utime(folder / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start()[0] != first


def test_the_hashes_of_a_file_that_was_only_just_written_are_not_kept(
    folder, tmp_path, hashed, monkeypatch
):
    monkeypatch.setattr(digest, "FINE_TICK_S", 3600)
    load(folder, cache_dir=str(tmp_path / "cache"))
    assert hashed
    assert not (tmp_path / "cache").exists()


def test_weights_that_change_during_a_start_are_refused(folder, monkeypatch):
    real = startup._load_device

    def overwritten(*arguments):
        nudge(folder / WEIGHTS, "lm_head.weight", random.Random(0))
        return real(*arguments)

    monkeypatch.setattr(startup, "_load_device", overwritten)
    with pytest.raises(Refusal, match=r"model\.safetensors changed while it was being loaded"):
        load(folder)
