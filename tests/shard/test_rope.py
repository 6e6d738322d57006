"""Every rope type, in every spelling, against transformers' `generate`."""

import json

import pytest
import torch

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from tests.support.breadth import mostly_slow
from tests.support.engines import assert_matches, generate, load, random_prompts
from tests.support.models import GROWING, Reference, edit_json, save_tiny

TRAINED = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 3.0, 5.0, 9.0]}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"factor": 8.0, **TRAINED},
    "yarn with options": {
        "factor": 8.0,
        "beta_fast": 8,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
        **TRAINED,
    },
    "longrope": {"factor": 8.0, **FACTORS, **TRAINED},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}


def checked(folder, tmp_path, **settings):
    """With the self-check on, which also compares the frequencies directly."""
    model = load(folder, skip_self_check=False, cache_dir=str(tmp_path / "cache"), **settings)
    assert model.self_check.value == "verified"
    return model.engine


def assert_generates_as(reference, engine, lengths, count=24):
    """The prompts begin alike, so that sharing KV between unlike lengths would show."""
    [text] = random_prompts([max(lengths)])
    requests = [Request(text[:length], count, ignore_eos=True) for length in lengths]
    for request, tokens in zip(requests, generate(engine, requests), strict=True):
        expected = Reference(reference).model.generate(
            torch.tensor([request.prompt_ids]),
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(expected.logits).log_softmax(1).max(1)
        assert [token.id for token in tokens] == best.indices.tolist()
        assert [token.logprob for token in tokens] == pytest.approx(best.values.tolist(), abs=2e-3)


@pytest.mark.parametrize("spelling", mostly_slow(["rope_parameters", "rope_type", "type"], "type"))
@pytest.mark.parametrize("name", ROPES)
def test_each_type_matches_in_each_spelling(tmp_path, name, spelling):
    kind, parameters = name.split()[0], ROPES[name]
    save_tiny(tmp_path, rope_parameters={"rope_type": kind, "rope_theta": 500.0, **parameters})
    reference = Reference(tmp_path).model
    if spelling != "rope_parameters":
        scaling = {spelling: kind, **parameters} if parameters else None
        edit_json(
            tmp_path / "config.json",
            without=["rope_parameters"],
            rope_theta=500,
            rope_scaling=scaling,
        )
    assert_matches(reference, checked(tmp_path, tmp_path), random_prompts([20, 150]))


def test_dynamic_rope_stretches_as_a_sequence_grows(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}
    save_tiny(tmp_path, rope_parameters=rope, max_position_embeddings=64)
    engine = checked(tmp_path, tmp_path, max_batch_prefill_tokens=30)
    assert engine.limits.max_total_tokens == 256
    assert_generates_as(tmp_path, engine, [50, 100, 150])


@pytest.mark.parametrize("kind", ["longrope", "su"])
def test_phi3_is_rebuilt_with_its_long_factors_when_it_outgrows_the_short(tmp_path, kind):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **FACTORS}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, partial_rotary_factor=1.0, **TRAINED)
    reference = Reference(tmp_path)
    edit_json(
        tmp_path / "config.json",
        without=["rope_parameters"],
        rope_theta=500,
        rope_scaling={"type": kind, **FACTORS},
    )
    [text] = random_prompts([100])
    requests = [Request(text[:length], 24, ignore_eos=True) for length in (20, 50, 100)]
    for request, tokens in zip(
        requests, generate(checked(tmp_path, tmp_path), requests), strict=True
    ):
        ids = list(request.prompt_ids)
        for token in tokens:
            logprob, token_id = reference.logprobs(ids)[-1].max(0)
            assert (token.id, token.logprob) == (token_id, pytest.approx(logprob.item(), abs=2e-3))
            ids.append(token.id)


def test_gemma3_has_two_ropes_in_its_older_spelling_too(tmp_path):
    config = save_tiny(tmp_path, "gemma3_text") / "config.json"
    older = {
        "rope_theta": 900,
        "rope_local_base_freq": 30,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    edit_json(config, without=["rope_parameters", "layer_types"], sliding_window_pattern=3, **older)
    assert_matches(tmp_path, checked(tmp_path, tmp_path), random_prompts([100]))


@pytest.mark.parametrize("scaling", [None, "linear", "dynamic"])
def test_the_flags_scale_rope_and_the_context(tmp_path, scaling):
    save_tiny(
        tmp_path,
        max_position_embeddings=64,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    )
    engine = checked(tmp_path, tmp_path, rope_scaling=scaling, rope_factor=3.0)
    assert engine.limits.max_total_tokens == 192
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    edit_json(
        tmp_path / "config.json",
        rope_parameters=rope | {"rope_type": scaling or "linear", "factor": 3.0},
    )
    assert_generates_as(tmp_path, engine, [120])


def test_the_flags_are_refused_for_a_model_without_rope(tmp_path):
    with pytest.raises(Refusal, match="gpt2 has none"):
        load(save_tiny(tmp_path, "gpt2"), rope_factor=2.0)


def test_scaling_added_by_hand_to_a_newer_config_keeps_the_base(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, **ROPES["yarn"]}
    reference = Reference(save_tiny(tmp_path, rope_parameters=rope)).model
    by_hand = {"rope_scaling": {"type": "yarn", **ROPES["yarn"]}}
    edit_json(tmp_path / "config.json", rope_parameters={"rope_theta": 500.0}, **by_hand)
    assert_matches(reference, checked(tmp_path, tmp_path))


def test_the_flags_leave_ministrals_queries_growing(tmp_path):
    save_tiny(tmp_path, "ministral3")
    engine = checked(tmp_path, tmp_path, rope_factor=2.0)
    edit_json(
        tmp_path / "config.json", rope_parameters=GROWING | {"rope_type": "linear", "factor": 2.0}
    )
    assert_matches(tmp_path, engine, random_prompts([50]))


def test_yarn_added_by_hand_keeps_the_share_of_a_head_that_turns(tmp_path):
    partial = {"rope_theta": 500.0, "partial_rotary_factor": 0.5}
    yarn = {"rope_type": "yarn", **ROPES["yarn"]}
    reference = Reference(save_tiny(tmp_path, "qwen3_5_text", rope_parameters=partial | yarn)).model
    by_hand = {"rope_parameters": partial, "rope_scaling": yarn}
    edit_json(tmp_path / "config.json", without=["partial_rotary_factor"], **by_hand)
    assert_matches(reference, checked(tmp_path, tmp_path), random_prompts([50]))
