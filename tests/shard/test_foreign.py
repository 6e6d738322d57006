"""Models that have no family record, on the transformers executor."""

import json

import pytest

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from tests.support.engines import assert_matches, finish_all, generate, load, random_prompts
from tests.support.models import Reference, edit_json, edit_tensors, save_tiny

MODELS = {
    "gpt_neox": {"intermediate_size": 100},
    "falcon": {},
    "bloom": {},
    "mamba": {"state_size": 4},
    "olmoe": {"intermediate_size": 20, "num_experts": 4, "num_experts_per_tok": 2},
}
CODE = """
from pathlib import Path
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

Path({marker!r}).touch()

class OwnConfig(GPTNeoXConfig):
    model_type = "own"

class OwnForCausalLM(GPTNeoXForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def neox(tmp_path):
    return save_tiny(tmp_path / "neox", "gpt_neox", **MODELS["gpt_neox"])


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_in_an_uneven_batch_with_no_pad_token(tmp_path, caplog, name):
    model = load(save_tiny(tmp_path, name, **MODELS[name]), skip_self_check=False)
    assert sum("transformers is slower" in message for message in caplog.messages) == 1
    assert (model.family, model.self_check.value) == (name, "consistent")
    assert_matches(tmp_path, model.engine, random_prompts([1, 7, 32, 90]))


def test_prompt_logprobs_are_real(neox):
    engine, [prompt] = load(neox).engine, random_prompts([40])
    sequence = engine.submit(Request(prompt, 2, prompt_logprobs=True))
    got = [token.logprob for token in finish_all(engine)[sequence][0].prompt_tokens]
    expected = Reference(neox).logprobs(prompt)[range(39), prompt[1:]].tolist()
    assert got == pytest.approx([None, *expected], abs=2e-3)


def test_a_request_that_is_set_aside_is_rebuilt(neox):
    engine = load(neox, max_batch_total_tokens=96).engine
    requests = [Request(prompt, 40, ignore_eos=True) for prompt in random_prompts([10, 12, 14])]
    reference = Reference(neox)
    for request, tokens in zip(requests, generate(engine, requests), strict=True):
        reference.assert_greedy(
            request.prompt_ids, [t.id for t in tokens], [t.logprob for t in tokens]
        )
    assert engine.counters().set_asides > 0


def test_weights_that_transformers_would_make_up_are_refused(neox):
    edit_json(neox / "config.json", intermediate_size=64)
    with pytest.raises(Refusal, match=r"wrong shape for the tensor .*dense_4h_to_h"):
        load(neox)
    edit_tensors(neox / "model.safetensors", lambda t: t.pop("gpt_neox.final_layer_norm.weight"))
    with pytest.raises(Refusal, match=r"lack the tensor gpt_neox.final_layer_norm.weight"):
        load(neox)


def test_raw_codes_are_not_taken_for_weights(neox):
    name = "gpt_neox.layers.0.attention.dense.weight"
    edit_tensors(neox / "model.safetensors", lambda t: t | {name: t[name].char()})
    with pytest.raises(Refusal, match="is stored as int8"):
        load(neox)


@pytest.mark.parametrize("setting", [{"quantize": "int8"}, {"rope_factor": 2.0}])
def test_settings_that_it_cannot_honour_are_refused(neox, setting):
    with pytest.raises(Refusal, match="run on transformers, which cannot take"):
        load(neox, **setting)


def test_a_checkpoints_own_code_runs_only_when_trusted(neox, tmp_path):
    reference, marker = Reference(neox).model, tmp_path / "ran"
    (neox / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(
        neox / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes
    )
    edit_tensors(
        neox / "model.safetensors",
        lambda _: {n: t.clone() for n, t in reference.state_dict().items()},
    )
    with pytest.raises(Refusal, match="--trust-remote-code"):
        load(neox)
    assert not marker.exists()
    assert_matches(reference, load(neox, trust_remote_code=True).engine)
    assert marker.exists()


def test_a_wrapper_whose_causal_class_is_its_text_model_is_served(tmp_path):
    shape = {"intermediate_size": 20, "intermediate_size_mlp": 20, "num_local_experts": 2}
    save_tiny(tmp_path, "llama4_text", head_dim=8, num_key_value_heads=2, **shape)
    reference, path = Reference(tmp_path).model, tmp_path / "config.json"
    path.write_text(
        json.dumps({"model_type": "llama4", "text_config": json.loads(path.read_text())})
    )
    edit_tensors(tmp_path / "model.safetensors", lambda t: {f"language_model.{n}": t[n] for n in t})
    assert_matches(reference, load(tmp_path).engine, random_prompts([7]))
