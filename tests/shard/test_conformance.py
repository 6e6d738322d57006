"""The checks of `shardline verify`: a sound device passes, and each check has a fault to find."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest

from shardline_shard.base import kinds
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.phases import SelfCheck
from shardline_shard.base.request import Sampling
from shardline_shard.sampling.narrowing import Narrowing
from shardline_shard.startup.assembly import load_model
from shardline_shard.startup.conformance import judge
from shardline_shard.startup.conformance.checks import Checks
from shardline_shard.startup.selfcheck.traffic import Probe, play
from shardline_shard.startup.selfcheck.verdict import Verdict
from tests.support import faults
from tests.support.engines import load
from tests.support.models import save_tiny


@pytest.fixture
def verify(tmp_path):
    def verify(model, **settings):
        def examine(subject):
            results.update((each.name, each) for each in Checks(subject, lambda _: None).run())
            return Verdict(SelfCheck.SKIPPED, "")

        results, settings = {}, {"max_batch_size": 12, "max_total_tokens": 160} | settings
        config = ShardConfig(str(model), cache_dir=str(tmp_path / "cache"), **settings)
        load_model(config, lambda phase, detail: None, Group(), examine)
        return results

    return verify


def failures(results):
    return {name: each.detail for name, each in results.items() if not each.passed}


def test_a_sound_device_passes_in_every_slot_and_shape(verify, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=2048)
    results = verify(model, max_total_tokens=1100, max_batch_size=70)
    assert failures(results) == {}
    assert results["every slot"].detail.startswith("70 slots, up to 70 in one step; 70 of 70")
    assert results["every bucket"].detail.startswith("14 of 14 shapes;")
    assert "the others against the same computed again" in results["every bucket"].detail
    assert "tokens/s for one request" in results["speed"].detail


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"max_total_tokens": 2}),
        ("llama", {"max_total_tokens": 64, "max_input_tokens": 4, "max_batch_size": 1}),
        ("llama", {"max_batch_total_tokens": 160, "prefill_chunking": False}),
        ("llama", {"max_batch_prefill_tokens": 1, "prefix_caching": False}),
        pytest.param("gemma2", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("mixtral", {"quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {}, marks=pytest.mark.slow),
        ("gpt_neox", {"max_total_tokens": 24, "max_batch_size": 2}),
    ],
)
def test_the_checks_fit_any_model_and_limits(verify, tmp_path, family, settings):
    extra = {"intermediate_size": 64} if family == "gpt_neox" else {}
    assert failures(verify(save_tiny(tmp_path, family, **extra), **settings)) == {}


def test_a_device_that_is_planned_for_a_step_ahead_passes(verify, tiny_model, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "cpu", replace(kinds.KINDS["cpu"], is_asynchronous=True))
    results = verify(tiny_model)
    assert failures(results) == {}
    assert "no request reached" not in results["every bucket"].detail


def test_every_token_of_a_draft_is_counted(scripted_model):
    client = Probe("it", (90,) * 8, num_tokens=20, sampling=Sampling(), sees_logits=False)
    steps = play(load(scripted_model, speculate=3).engine, [client])
    assert len(steps) < len(client.generated_ids) == 20


def wrong_choice():
    """As a device's own sampler might be: wrong only at a high temperature."""
    temper = Narrowing.temper
    return patch.object(
        Narrowing,
        "temper",
        lambda self, floor, scale: temper(self, floor, scale if scale > 0.6 else -scale),
    )


def is_decoding(chunk):
    return chunk.end - chunk.start == 1 and chunk.start > 0


# Only the first of these could be found by the check before ready.
@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        (
            faults.transposed_weight,
            {"reference", "every slot", "every bucket", "joining and leaving"},
            "differs from transformers",
        ),
        (wrong_choice, {"sampling"}, "was given token"),
        (lambda: faults.wrong_input(lambda row, c: row == 9), {"every slot"}, "slot 10 differs"),
        (
            lambda: faults.wrong_input(lambda row, c: c.end - c.start > 128),
            {"every bucket"},
            "the long request of .* differs",
        ),
        (
            lambda: faults.wrong_input(lambda row, c: row > 0 and len(c.request.prompt_ids) == 1),
            {"joining and leaving"},
            "the one-token prompt differs",
        ),
    ],
)
def test_a_fault_fails_the_check_that_is_there_for_it(verify, tiny_model, fault, expected, message):
    with fault():
        found = failures(verify(tiny_model))
    assert found.keys() == expected
    for detail in found.values():
        assert re.search(message, detail)


def test_beyond_the_references_reach_decoding_must_agree_with_prefill(
    verify, tiny_model, monkeypatch
):
    monkeypatch.setattr(judge, "REFERENCE_TOKENS", 64)
    with faults.wrong_input(lambda row, chunk: is_decoding(chunk) and chunk.end > 140):
        found = failures(verify(tiny_model))
    assert found.keys() == {"every bucket"}
    assert "differs from the same computed again alone" in found["every bucket"]


def test_before_ready_a_device_of_static_shapes_is_checked_in_every_slot(tiny_model, tmp_path):
    settings = {"skip_self_check": False, "cache_dir": str(tmp_path), "max_batch_size": 20}
    static = replace(kinds.KINDS["cpu"], static_shapes=True)
    with faults.wrong_input(lambda row, chunk: row == 19):
        assert load(tiny_model, **settings).self_check is SelfCheck.VERIFIED
        with patch.dict(kinds.KINDS, cpu=static), pytest.raises(Refusal, match="in slot 20 of"):
            load(tiny_model, **settings)
