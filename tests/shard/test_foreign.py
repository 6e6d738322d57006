"""Models that have no family record, on the transformers executor."""

import json
import re

import pytest
import torch
import transformers

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from shardline_shard.executors.foreign import TransformersExecutor
from tests.support import tokenizers
from tests.support.engines import assert_matches, finish_all, generate, load, random_prompts
from tests.support.models import (
    FAMILIES,
    TINY,
    Reference,
    edit_json,
    edit_tensors,
    randomised,
    save,
    save_tiny,
)

MODELS = {
    "gpt_neox": {"intermediate_size": 100},
    "falcon": {},
    "bloom": {},
    "mamba": {"state_size": 4},
    "olmoe": {"intermediate_size": 20, "num_experts": 4, "num_experts_per_tok": 2},
}
_EXPERTS = {"moe_intermediate_size": 20, "n_routed_experts": 4, "num_experts_per_tok": 2}
_INDEXED = _EXPERTS | {"q_lora_rank": 28, "index_topk": 8, "index_head_dim": 16, "index_n_heads": 8}
_LATENT = {"intermediate_size": 40, "num_key_value_heads": 6, "kv_lora_rank": 40, "v_head_dim": 12}
# Indexers, or several residual streams. Each prompt but the shortest is longer than an index picks.
STREAMS = {
    "glm_moe_dsa": _INDEXED
    | _LATENT
    | {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "first_k_dense_replace": 1},
    "qwen4_text": FAMILIES["qwen3_5_text"]
    | {"hc_lowrank": 8, "indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 8},
    "deepseek_v4": _INDEXED
    | {"num_hidden_layers": 4, "head_dim": 32, "partial_rotary_factor": 0.25, "sliding_window": 24}
    | {"o_groups": 2, "o_lora_rank": 8},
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


@pytest.mark.parametrize("name", STREAMS)
def test_this_years_largest_models_match(tmp_path, name):
    model = load(save_tiny(tmp_path, name, **STREAMS[name]), skip_self_check=False)
    assert (model.family, model.self_check.value) == (name, "consistent")
    assert_matches(tmp_path, model.engine, random_prompts([3, 40]))


def test_a_recurrent_state_is_charged_once_for_each_request(tmp_path):
    save_tiny(tmp_path, "qwen4_text", **STREAMS["qwen4_text"])
    block_bytes, slot_bytes = TransformersExecutor(Reference(tmp_path).model, None).state_bytes()
    assert block_bytes == 16 * 4 * (2 * 2 * 16 + 16 // 4)  # one layer's KV, and its pooled index
    assert 0 <= slot_bytes - 2 * 4 * (6 * 12 * 20 + 4 * (2 * 2 * 12 + 6 * 20)) < 1000
    assert load(tmp_path).engine.limits.num_slots


def test_infinity_as_transformers_writes_it_is_read(tmp_path):
    shape = {"num_heads": 6, "head_dim": 16, "n_groups": 2, "state_size": 4, "chunk_size": 16}
    save_tiny(tmp_path, "mamba2", **shape)
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text()
    assert_matches(tmp_path, load(tmp_path).engine, random_prompts([20]))


def test_prompt_logprobs_are_real(neox):
    engine, [prompt] = load(neox).engine, random_prompts([40])
    sequence = engine.submit(Request(prompt, 2, prompt_logprobs=True))
    got = [token.logprob for token in finish_all(engine)[sequence][0].prompt_tokens]
    expected = Reference(neox).logprobs(prompt)[range(39), prompt[1:]].tolist()
    assert got == pytest.approx([None, *expected], abs=2e-3)


def test_a_preempted_request_is_computed_again(neox):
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


def test_qwen4_is_served_from_inside_its_wrapper(tmp_path):
    reference = Reference(save_tiny(tmp_path, "qwen4_text", **STREAMS["qwen4_text"])).model
    path = tmp_path / "config.json"
    outer = {"model_type": "qwen4", "architectures": ["Qwen4ForConditionalGeneration"]}
    path.write_text(json.dumps(outer | {"text_config": json.loads(path.read_text())}))

    def wrap(tensors):
        own = {re.sub(r"^model\.(?!lang)", "model.language_model.", n): tensors[n] for n in tensors}
        return own | {"model.visual.pos_embed.weight": torch.zeros(4, 8)}

    edit_tensors(tmp_path / "model.safetensors", wrap)
    assert_matches(reference, load(tmp_path).engine, random_prompts([20]))


def test_glm5_next_is_served_with_its_tower(tmp_path):
    text = TINY | STREAMS["glm_moe_dsa"] | {"qk_rope_head_dim": 0, "num_hidden_layers": 4}
    text |= {"linear_head_dim": 8, "linear_num_heads": 2, "index_kpool": 4, "vocab_size": 400}
    tower = dict.fromkeys(("hidden_size", "intermediate_size", "projection_intermediate_size"), 8)
    tower |= {"depth": 1, "num_heads": 1, "out_hidden_size": 48}
    config = transformers.AutoConfig.for_model("glm5_next", text_config=text, vision_config=tower)
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.lm_head.weight.data[300:] = 0  # rows that have no token
    save(tmp_path, model, tokenizers.byte_level())
    assert_matches(tmp_path, load(tmp_path).engine, random_prompts([20]))
