"""New adapters and weights on a shard that is serving, against PEFT and transformers."""

import gc
import json
import os
import shutil
import weakref
from contextvars import copy_context

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_shard.base.errors import Refusal, RequestError
from shardline_shard.base.request import Request
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.executors.holdings import Holdings
from shardline_shard.executors.static import xla
from shardline_shard.model.lora.slots import Lora
from shardline_shard.ops.cpu.library import supported_sets
from shardline_shard.startup import versions
from tests.support import quantisers
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.breadth import mostly_slow
from tests.support.engines import (
    fake_continuation,
    fake_engine,
    finish_all,
    load,
    random_prompts,
    tokens_of,
)
from tests.support.models import FAMILIES, Reference, edit_json, edit_tensors, save_tiny
from tests.support.processes import wait_until
from tests.support.ranks import split_model
from tests.support.static import SETTINGS, Uncompiled
from tests.support.updating import ALL_LINEAR, assert_updates_match, stepping

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

[PROMPT] = random_prompts([70])
LAYOUTS = {
    "kernels": {"speculate": 2, "max_loras": 1},
    "plain": {"disable_custom_kernels": True},
    "split": {"num_shard": 3},
    "static": SETTINGS | {"device": "xla", "num_shard": 2, "max_loras": 2, "max_lora_rank": 4},
}


@pytest.fixture
def root(tiny_model, tmp_path):
    """The model in use, new weights and an adapter, to spoil."""
    shutil.copytree(tiny_model, (root := tmp_path / "root") / "old")
    save_tiny(root / "new", seed=1)
    save_adapters(tiny_model, root, lora=ATTENTION)
    return root


@pytest.fixture
def live(root, tmp_path):
    own = {"update_root": str(root), "skip_self_check": False, "cache_dir": str(tmp_path)}
    with stepping(load(root / "old", **own)) as live:
        yield live


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checked_updates_match_on_each_kind_of_device(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)
    old, new = (save_tiny(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    own = {"update_root": str(tmp_path), "skip_self_check": False, "cache_dir": str(tmp_path)}
    ranks = 3 if layout == "split" else 1
    with split_model(old, ranks, **own | LAYOUTS[layout]) as model:
        assert_updates_match(model, tmp_path, old, new)


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "qwen3_5_moe_text"))
def test_every_family_takes_new_weights_amid_a_request(tmp_path, family):
    old, new = (save_tiny(tmp_path / str(seed), family, seed=seed) for seed in (1, 2))
    with stepping(load(old, update_root=str(tmp_path))) as live:
        live.holds_back.add(running := live.submit(PROMPT, 40))
        wait_until(lambda: len(live.outputs[running]) >= 32)
        live.update(new)
        live.finish(live.submit(PROMPT), Reference(new))
        live.holds_back.clear()
        for _ in range(32):
            live.model.engine.confirm(running)
        live.finish(running, Reference(old))


@pytest.mark.parametrize("form", mostly_slow(["bfloat16", "int8", "int4", "gptq"], "bfloat16"))
def test_new_packed_weights_give_the_bits_that_a_start_gives(tmp_path, form):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    old, new = (save_tiny(tmp_path / str(n), seed=n, dtype=torch.bfloat16, **shape) for n in (1, 2))
    for folder in (old, new) if form == "gptq" else ():
        quantisers.gptq(folder)
    own = {"update_root": str(tmp_path), "quantize": form if form.startswith("int") else None}
    with stepping(load(old, **own)) as live, stepping(load(new, **own)) as started:
        live.finish(live.submit(PROMPT))
        live.update(new)
        ours, theirs = (tokens_of(each.finish(each.submit(PROMPT))) for each in (live, started))
        assert ours == theirs
        assert live.model.fingerprint == started.model.fingerprint


def test_what_is_broken_is_refused_with_its_cause_and_the_old_version_goes_on(live, root, tmp_path):
    def spoilt(source, change):
        shutil.rmtree(root / "bad", ignore_errors=True)
        change(folder := shutil.copytree(root / source, root / "bad"))
        return folder

    def weights_of(folder):
        return next(folder.glob("*.safetensors"))

    def halve(folder):
        weights_of(folder).write_bytes(weights_of(folder).read_bytes()[:-100])

    def diverge(folder):
        edit_tensors(weights_of(folder), lambda t: t[max(t)][0].fill_(torch.nan))

    def link_out(folder):
        shutil.copy(file := weights_of(folder), tmp_path)
        file.unlink()
        file.symlink_to(tmp_path / file.name)

    def swap_two_tokens(folder):
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
        edit_json(folder / "tokenizer.json", model=model)

    def refused(path, name, cause):
        with pytest.raises(Refusal, match=cause):
            live.update(path, name)

    (root / "door").symlink_to(shutil.copytree(root / "lora", tmp_path / "outside"))
    save_adapters(save_tiny(root / "wide", hidden_size=96), root, other=ATTENTION)
    for source, name in ("new", None), ("lora", "x"):
        refused(spoilt(source, halve), name, "bytes, but should have")
        refused(spoilt(source, diverge), name, "holds NaN")
        refused(spoilt(source, link_out), name, "outside --update-root")
        for path in "../outside", tmp_path / "outside", "door", "/absent":
            refused(path, name, "outside --update-root")
        refused("absent", name, "not a folder")
        refused("a\0b", name, "cannot be reached")
    refused("wide", None, "hidden_size is 96, not 48")
    refused("lora", None, "only an adapter")
    refused(spoilt("new", lambda f: (f / "chat_template.jinja").write_text("x")), None, "template")
    refused(spoilt("new", lambda f: edit_json(f / "config.json", rms_norm_eps=1)), None, "eps is 1")
    ends = spoilt("new", lambda f: edit_json(f / "generation_config.json", eos_token_id=[77]))
    refused(ends, None, r"end tokens \[77\]")
    refused(spoilt("new", swap_two_tokens), None, "vocabulary")
    refused("other", "x", r"\[\d+, 96\]|\[96, \d+\]")
    refused("new", "x", "no adapter_config.json")
    assert live.model.versions.catalog.number == 0
    live.finish(live.submit(PROMPT), Reference(root / "old"))


def test_an_update_that_the_device_gets_wrong_is_refused(live, root, monkeypatch):
    monkeypatch.setattr("shardline_shard.executors.holdings.exchange", lambda *_: None)
    monkeypatch.setattr(Lora, "_fill", lambda *_: None)
    for path, name in ("new", None), ("lora", "x"):
        with pytest.raises(Refusal, match="differs from transformers"):
            live.update(path, name)
    live.finish(live.submit(PROMPT), Reference(root / "old"))


def test_a_folder_that_changes_as_it_loads_or_has_changed_since_is_refused(live, root, monkeypatch):
    real = Holdings.add_weights
    monkeypatch.setattr(
        Holdings, "add_weights", lambda *args: real(*args) or save_tiny(root / "new", seed=2)
    )
    with pytest.raises(Refusal, match="changed while it was being loaded"):
        live.update("new")
    with pytest.raises(Refusal, match="has been overwritten"):
        copy_context().run(live.model.updater.stage, "lora", True, "0" * 16)
    save_tiny(root / "old", seed=3)
    with pytest.raises(Refusal, match="changed since the shard loaded it"):
        live.update("lora", "x")
    live.update(save_tiny(root / "final"))  # the weights in use, in other files
    live.update("lora", "x")


def test_a_file_that_is_cut_short_as_it_is_read_is_refused_and_kills_nothing(
    live, root, monkeypatch
):
    real = Reader._check

    def check(*args):
        os.truncate(root / "new/model.safetensors", 0)
        real(*args)

    monkeypatch.setattr(Reader, "_check", check)
    with pytest.raises(Refusal, match="cut short"):
        live.update("new")


def test_a_refused_update_leaves_the_last_version_for_requests_that_still_name_it(live, root):
    old_id = live.model.versions.served.weights
    live.update("new")
    save_tiny(root / "bad", seed=2, spread=float("inf"))
    with pytest.raises(Refusal, match="NaN"):
        live.update("bad")
    assert live.model.versions.choose("", old_id, "")[0].id == old_id


def test_a_slow_reader_of_the_old_weights_does_not_get_a_swap_for_each_token():
    (engine, device), swaps = fake_engine(num_blocks=200, max_outputs_ahead=1), []
    device.during_step = lambda: swaps.append(engine.is_swapping)
    slow, _ = (engine.submit(Request((7,), 300, ignore_eos=True, weights=w)) for w in ("", "new"))
    for _ in range(280):
        if slow.num_uncollected and slow not in engine.last_plan:
            engine.confirm(slow)
        for sequence, _ in engine.step():
            if sequence is not slow:
                engine.confirm(sequence)
    assert (sum(swaps), slow.length) == (3, 3)


def test_an_adapter_that_was_computed_from_the_weights_keeps_them(live, root):
    _, references = save_adapters(root / "old", root, dora=ALL_LINEAR | {"use_dora": True})
    live.update("dora", "d")
    with pytest.raises(Refusal, match=r"adapters d .*Unload them"):
        live.update("new")
    live.finish(live.submit(PROMPT, name="d"), references["dora"])

    own, before = live.model.versions, live.model.versions.served
    own.publish(versions.Catalog(own.catalog.number + 1))
    live.update("new")
    live.update("dora", "d")
    with pytest.raises(RequestError, match="for other weights") as refusal:
        own.choose("d", before.weights, before.adapters["d"])
    assert not refusal.value.retryable


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
def test_adapters_leave_the_base_models_bits_and_cache_alone(live, root):
    before = live.finish(live.submit(PROMPT))
    for number, options in enumerate([ATTENTION, ALL_LINEAR | {"r": 9}]):
        save_adapters(root / "old", root, lora=options)
        live.update("lora", "x")
        tuned, base = live.submit(PROMPT, name="x"), live.submit(PROMPT)
        assert live.finish(tuned)[-1].end.cached_tokens == 0, number
        assert tokens_of(after := live.finish(base)) == tokens_of(before)
        assert after[-1].end.cached_tokens == 64
    live.model.engine.reset_prefix_cache()
    assert live.finish(live.submit(PROMPT))[-1].end.cached_tokens == 0


def test_a_version_is_freed_once_no_request_has_it(live, root, monkeypatch):
    monkeypatch.setattr(versions, "KEPT_S", -1)
    held, old_id = live.model.engine._executor.holdings, live.model.versions.served.weights
    memory = weakref.ref(held.weights["final_norm"].weight.untyped_storage())
    live.holds_back.add(running := live.submit(PROMPT, 40))
    live.update("new")
    live.finish(live.submit(PROMPT))
    live.model.updater.tidy()
    with pytest.raises(RequestError, match="does not hold"):
        live.model.versions.choose("", old_id, "")
    live.holds_back.clear()
    for _ in range(32):
        live.model.engine.confirm(running)
    live.finish(running, Reference(root / "old"))
    del running
    live.finish(live.submit(PROMPT), Reference(root / "new"))
    gc.collect()
    assert memory() is not None
    live.model.updater.tidy()
    gc.collect()
    assert memory() is None


def test_a_rank_beyond_a_static_devices_room_is_refused(root, monkeypatch):
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)
    save_adapters(root / "old", root, deep=ALL_LINEAR | {"r": 17})
    model = load(root / "old", update_root=str(root), device="xla", **SETTINGS)
    with pytest.raises(Refusal, match="higher --max-lora-rank"):
        copy_context().run(model.updater.stage, "deep", True, "")


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(*map(st.sampled_from, ("uv", ["", *"abc"], [-1, 0], range(1, 20)))), max_size=12
    ),
    st.booleans(),
    st.sampled_from([0, 20]),
)
def test_a_step_has_one_version_and_few_adapters_and_everyone_ends(arrivals, ahead, num_slots):
    engine, device = fake_engine(max_loras=2, ahead=ahead, num_slots=num_slots)
    waiting, sequences = [*arrivals], []

    def check():
        requests = [sequence.request for sequence in engine.running_plan]
        assert len({r.weights for r in requests}) == 1
        assert len({r.adapter for r in requests} - {""}) <= 2
        if waiting:
            weights, adapter, priority, length = waiting.pop()
            own = {"weights": weights, "adapter": adapter, "priority": priority}
            reply = engine.prepare(Request((7,) * length, 9, ignore_eos=True, **own))
            sequences.append(engine.admit(reply, waits=True))

    device.during_step = check
    engine.submit(Request((7,), 9, ignore_eos=True, weights="u"))
    outputs = finish_all(engine)
    for sequence in sequences:
        expected = fake_continuation(sequence.request.prompt_ids, 9)
        assert [t.id for t in tokens_of(outputs[sequence])] == expected
