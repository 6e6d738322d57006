import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from shardline_shard import startup
from shardline_shard.devices import select
from shardline_shard.engine.request import Request
from shardline_shard.errors import Refusal
from tests.support.engines import generate, load
from tests.support.models import edit_json, save_tiny


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def answer(folder):
    return generate(load(folder).engine, [Request((5, 6, 7), 8)])


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_sharded_weights_load_and_keep_the_fingerprint(folder, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert answer(folder) == answer(tiny_model)
    assert load(folder).fingerprint == load(tiny_model).fingerprint


def test_other_weights_or_precision_give_another_fingerprint(tmp_path, tiny_model):
    models = [
        load(tiny_model),
        load(tiny_model, dtype="float16"),
        load(save_tiny(tmp_path, seed=1)),
    ]
    assert len({model.fingerprint for model in models}) == 3


def test_files_saved_on_windows_load(folder, tiny_model):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert answer(folder) == answer(tiny_model)


def test_truncation_left_on_in_the_tokenizer_is_switched_off(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(load(folder).engine.vocabulary.tokenizer.encode(" one two three").ids) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope type 'spiral'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs 'factor'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "tanhshrink"}, "tanhshrink"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[100, 48\]"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(Refusal, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_missing_or_partial_file_is_refused_by_name(folder, name, fault):
    path = folder / name
    content = path.read_bytes()
    path.unlink()
    if fault == "cut short":
        path.write_bytes(content[: len(content) // 2])
    with pytest.raises(Refusal, match=name):
        load(folder)


def test_weights_that_do_not_fit_are_refused_before_they_are_loaded(folder, monkeypatch):
    monkeypatch.setattr(startup, "free_memory_bytes", lambda: 1000)
    with pytest.raises(Refusal, match="The weights need"):
        load(folder)


def test_the_kv_cache_takes_half_of_the_free_memory(folder, monkeypatch):
    monkeypatch.setattr(startup, "free_memory_bytes", lambda: 2**20)
    bytes_per_token = 2 * 2 * 2 * 8 * 4  # layers, K and V, heads, head_dim, float32
    limits = load(folder, disable_custom_kernels=True).engine.limits
    assert limits.max_batch_total_tokens == 2**19 // bytes_per_token


def test_without_compiled_kernels_plain_torch_runs_with_one_log_line(folder, monkeypatch, caplog):
    monkeypatch.setattr(select, "library_path", lambda instruction_set: None)
    assert "plain torch" in load(folder).device
    assert sum("Running plain torch" in message for message in caplog.messages) == 1
