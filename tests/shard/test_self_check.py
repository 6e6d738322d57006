"""The check before ready: each fault blocks it, and no healthy model does."""

from functools import partial

import pytest
import torch
import transformers

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from shardline_shard.model.weights import Loader
from shardline_shard.sampling.narrowing import Narrowing
from shardline_shard.startup.selfcheck import probes, reference, verdict
from shardline_shard.startup.selfcheck.texts import SENTENCES
from tests.support import faults, recurrent_faults
from tests.support.engines import load
from tests.support.models import SMOLLM2, edit_json, edit_tensors, save_tiny
from tests.support.sampler_faults import SAMPLER_FAULTS

PRECISIONS = [
    {"dtype": "float32"},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"quantize": "int8"},
]


@pytest.fixture
def start(tmp_path):
    def start(model, **settings):
        settings = {"skip_self_check": False, "cache_dir": str(tmp_path / "cache")} | settings
        return load(model, **settings)

    return start


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (faults.wrong_rope_base, {}, r"rope differs from transformers' .* frequency 1 is"),
        (faults.crossed_kv_slots, {}, r"in slot [12] of a batch differs .* Alone, all agree"),
        (faults.adjacent_blocks, {}, r"scattered blocks\) differs .* Short ones agree"),
        (faults.second_block_unread, {}, r"scattered blocks\) differs .* Short ones agree"),
        (faults.lost_end_of_chunk, {}, r"in chunks .* differs .* Short ones agree"),
        (faults.wrong_cached_block, {}, r"from the prefix cache differs .* Uncached, all agree"),
        (faults.transposed_weight, {}, r"probe .* differs from transformers by a mean KL"),
        (
            faults.corrupt_scales,
            {"quantize": "int8"},
            r"differs from transformers .* leave out --quantize",
        ),
    ],
)
@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "SmolLM2"]
)
def test_a_fault_blocks_readiness_and_says_what_differed(
    start, tiny_model, real, fault, settings, message
):
    with fault(), pytest.raises(Refusal, match=f"The self-check failed: .*{message}"):
        start(SMOLLM2 if real else tiny_model, **settings)


@pytest.mark.parametrize(
    ("factor", "where"), [(3e4, "failed on probe 1 alone"), (1e6, "v_proj.weight holds")]
)
def test_a_float16_overflow_suggests_bfloat16(start, folder, factor, where):
    name = "model.layers.1.self_attn.v_proj.weight"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[name].mul_(factor))
    with pytest.raises(Refusal, match=f"{where}.*--dtype bfloat16"):
        start(folder, dtype="float16")
    assert start(folder, dtype="bfloat16").self_check.value == "verified"


def test_the_second_start_uses_cached_scores_and_still_catches_a_fault(start, tiny_model):
    assert "(computed)" in start(tiny_model).decisions[-1].value
    assert "(cached)" in start(tiny_model).decisions[-1].value
    with faults.wrong_rope_base(), pytest.raises(Refusal):
        start(tiny_model)


def test_stale_or_damaged_scores_are_rebuilt_and_convict_nobody(start, folder, tmp_path):
    fingerprint = start(folder).fingerprint
    # A change too small to alter the probes' tokens.
    edit_tensors(folder / "model.safetensors", lambda t: t["lm_head.weight"][1:150].mul_(0.99))
    model = start(folder)
    assert model.fingerprint != fingerprint
    assert "(computed)" in model.decisions[-1].value
    for path in (tmp_path / "cache/self-check").iterdir():
        path.write_bytes(b"junk")
    assert "(computed)" in start(folder).decisions[-1].value


def test_a_cache_that_cannot_be_written_only_costs_time(start, tiny_model):
    assert start(tiny_model, cache_dir="/dev/null/cache").self_check.value == "verified"


def test_without_a_reference_a_batch_must_still_agree_with_its_probes_alone(
    start, tiny_model, monkeypatch
):
    monkeypatch.setattr(verdict, "Reference", None)
    assert start(tiny_model).self_check.value == "consistent"
    for fault in (faults.crossed_kv_slots, faults.lost_end_of_chunk, faults.wrong_cached_block):
        with fault(), pytest.raises(Refusal, match="differs from the same alone"):
            start(tiny_model)


@pytest.mark.parametrize(("fault", "message"), SAMPLER_FAULTS)
def test_a_wrong_sampler_blocks_readiness(start, tiny_model, fault, message):
    with fault(Narrowing), pytest.raises(Refusal, match=f"the sampler is wrong: {message}"):
        start(tiny_model)


def test_the_probes_leave_nothing_behind(start, tiny_model):
    engine = start(tiny_model, max_batch_prefill_tokens=100).engine
    engine.submit(Request(tuple(engine.vocabulary.tokenizer.encode(SENTENCES[0] * 2).ids), 1))
    engine.step()
    [chunk] = engine.last_plan.values()
    assert (chunk.start, chunk.end, chunk.tables[0][:3]) == (0, 100, [0, 1, 2])


def test_a_reference_that_gives_nan_verifies_nothing(start, tiny_model, monkeypatch):
    monkeypatch.setattr(reference._Head, "forward", lambda _, states: states * torch.nan)
    assert start(tiny_model).self_check.value == "consistent"


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_one_wrong_expert_is_caught_in_float32(start, tmp_path, monkeypatch, family):
    def one_transposed(self, weight):
        values = torch.cat([*rows(self, weight)])
        if "model.layers.0.mlp.experts.1.down_proj" in weight.modules:
            expert = values.chunk(weight.stacked)[1]
            expert.copy_(expert.T.reshape(expert.shape))
        yield values

    save_tiny(tmp_path, family)
    rows = Loader._rows
    monkeypatch.setattr(Loader, "_rows", one_transposed)
    with pytest.raises(Refusal, match="median KL"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"pad_token_id": 32000}),
        ("gemma2", {"final_logit_softcapping": 30}),
        ("mistral", {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 0, "layer_types": None}),
    ],
)
def test_harmless_oddities_in_a_config_are_still_verified(start, tmp_path, family, fields):
    edit_json(save_tiny(tmp_path, family) / "config.json", **fields)
    assert start(tmp_path).self_check.value == "verified"


def test_skipping_says_so(start, tiny_model):
    with faults.transposed_weight():
        assert start(tiny_model, skip_self_check=True).self_check.value == "skipped"


@pytest.mark.parametrize(
    "limits",
    [
        {"max_total_tokens": 2},
        {"max_total_tokens": 64, "max_input_tokens": 4, "max_batch_size": 1},
        {"max_batch_total_tokens": 32},
    ],
)
def test_the_probes_fit_any_limits(start, tiny_model, limits):
    assert start(tiny_model, **limits).self_check.value == "verified"


def test_the_reference_leaves_torch_as_it_found_it(start, tiny_model):
    start(tiny_model)
    assert not torch.nn.Linear(1, 1).weight.is_meta


HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
RECURRENT_FAULTS = {
    "state not carried": (recurrent_faults.state_not_carried, r"in chunks .* Short ones agree"),
    "cached state": (recurrent_faults.wrong_cached_state, r"prefix cache .* Uncached, all agree"),
    "crossed slots": (recurrent_faults.crossed_slots, r"of a batch differs .* Alone, all agree"),
    "history not carried": (
        partial(recurrent_faults.state_not_carried, ndim=3),
        r"in chunks .* Short ones agree",
    ),
    "attention's gate": (partial(recurrent_faults.dropped_gate, 96), "alone differs"),
    "delta net's gate": (partial(recurrent_faults.dropped_gate, 120), "alone differs"),
    "shared expert's gate": (partial(recurrent_faults.dropped_gate, 1), "alone differs"),
}


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    return {family: save_tiny(tmp_path_factory.mktemp(family), family) for family in HYBRIDS}


@pytest.mark.parametrize(
    ("family", "name", "precision"),
    [
        pytest.param(
            family,
            name,
            precision,
            marks=() if index < 3 and (family, own) == (HYBRIDS[0], 0) else pytest.mark.slow,
        )
        for family in HYBRIDS
        for index, name in enumerate(RECURRENT_FAULTS)
        for own, precision in enumerate(PRECISIONS[:2])
        if "expert" not in name or family != HYBRIDS[0]
    ],
    ids=str,
)
def test_a_fault_in_a_state_or_a_gate_blocks_readiness(start, hybrids, family, name, precision):
    fault, message = RECURRENT_FAULTS[name]
    with fault(), pytest.raises(Refusal, match=f"The self-check failed: .*{message}"):
        start(hybrids[family], disable_custom_kernels=True, **precision)


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in [*RECURRENT_FAULTS][:4])]
)
def test_a_family_that_transformers_is_too_old_for_is_checked_against_itself(
    start, hybrids, monkeypatch, name
):
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, HYBRIDS[0])
    if name is None:
        assert start(hybrids[HYBRIDS[0]]).self_check.value == "consistent"
    else:
        with RECURRENT_FAULTS[name][0](), pytest.raises(Refusal, match="from the same alone"):
            start(hybrids[HYBRIDS[0]], disable_custom_kernels=True)


@pytest.mark.parametrize(
    ("family", "limits"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"max_batch_size": 1}),
        ("qwen3_5_text", {"max_batch_size": 2}),
        ("gemma3_text", {}),
    ],
    ids=str,
)
def test_the_probe_from_the_prefix_cache_takes_two_blocks_from_it(tmp_path, family, limits):
    model = load(save_tiny(tmp_path, family), **limits)
    _, cached = probes.run_long(model.engine, model.vocab_size, "")
    assert cached.num_cached == 2 * model.engine.limits.block_size
