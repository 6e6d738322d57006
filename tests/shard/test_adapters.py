"""Folders that hold only a LoRA adapter, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import reader
from tests.support.adapters import ATTENTION, CASES, TIED, trained
from tests.support.engines import assert_matches, load
from tests.support.models import edit_json, edit_tensors, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def adapter(tiny_model, tmp_path):
    trained(tiny_model, ATTENTION).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_peft(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1000)
    shape, options = CASES[name]
    model = trained(save_tiny(tmp_path / "base", **shape), options)
    model.save_pretrained(tmp_path / "adapter")
    loaded = load(tmp_path / "adapter", skip_self_check=False, cache_dir=str(tmp_path))
    assert_matches(model, loaded.engine)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, ATTENTION),
        ({}, ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
        ({"model_type": "bloom"}, {"target_modules": ["dense"]}),
    ],
)
def test_a_resized_vocabulary_a_bin_file_and_the_adapters_own_tokenizer_are_used(
    tmp_path, shape, options
):
    base, folder = save_tiny(tmp_path / "base", vocab_size=310, **shape), tmp_path / "adapter"
    size = load(base).engine.vocabulary.tokenizer.get_vocab_size()
    model = trained(base, options, vocab_size=size)
    model.save_pretrained(folder, safe_serialization=False, save_embedding_layers=True)
    shutil.copy(base / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text("mine")
    loaded = load(folder)
    assert (loaded.vocab_size, loaded.chat_template) == (size, "mine")
    assert_matches(model, loaded.engine)


def test_a_trainers_full_state_with_the_adapter_unmerged_in_it_agrees(folder):
    model = trained(folder, ATTENTION | {"modules_to_save": ["lm_head"]})
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.peft_config["default"].save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    save_file(state, folder / "model.safetensors")
    assert_matches(model, load(folder).engine)


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [0, 2]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"alora_invocation_tokens": [5]},
        {"invented_next_year": True},
    ],
    ids=str,
)
def test_an_option_that_a_merge_cannot_honour_is_refused_by_name(adapter, option):
    edit_json(adapter / "adapter_config.json", **option)
    with pytest.raises(Refusal, match=f"{next(iter(option))} = .* is not supported"):
        load(adapter)


def test_changing_one_end_of_a_tied_model_on_transformers_is_refused(tmp_path):
    base = save_tiny(tmp_path / "base", "bloom")
    trained(base, {"target_modules": ["word_embeddings"]}).save_pretrained(tmp_path)
    with pytest.raises(Refusal, match="word_embeddings, which is tied"):
        load(tmp_path)


def test_what_fsdp_leaves_beside_an_adapter_is_not_taken_for_a_model(adapter):
    (adapter / "pytorch_model_fsdp.bin").write_bytes(b"junk")
    assert any(decision.topic == "adapter" for decision in load(adapter).decisions)


def test_a_qlora_base_is_refused_with_the_way_to_name_another(adapter, folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    with pytest.raises(Refusal, match=r"bitsandbytes.*set base_model_name_or_path"):
        load(adapter)


def test_a_missing_base_is_named(adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/scratch/run7/base")
    with pytest.raises(Refusal, match=r"needs its base model\. /scratch/run7/base"):
        load(adapter)


def test_the_wrong_base_is_refused(adapter, tmp_path):
    other = save_tiny(tmp_path / "other", num_key_value_heads=1)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(other))
    with pytest.raises(Refusal, match=r"v_proj is \[16, 48\], but the base model's is \[8, 48\]"):
        load(adapter)


@pytest.mark.parametrize("empty", [lambda t: {}, lambda t: {name: torch.empty(0) for name in t}])
def test_an_adapter_that_was_saved_empty_is_refused(adapter, empty):
    edit_tensors(adapter / "adapter_model.safetensors", empty)
    with pytest.raises(Refusal, match=r"no tensors|missing or empty"):
        load(adapter)
