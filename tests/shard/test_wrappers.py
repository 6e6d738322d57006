"""Models that ship inside a wrapper, beside draft layers, or with their experts fused."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import reader
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.outline import outline
from shardline_shard.checkpoint.record import Record
from tests.support import tokenizers
from tests.support.engines import assert_matches, load, random_prompts
from tests.support.models import Reference, edit_json, edit_tensors, save, save_tiny
from tests.support.ranks import split_engine
from tests.support.wrapped import (
    WRAPPED,
    as_published,
    edit_text_config,
    fuse_experts,
    save_wrapped,
)

PUBLISHED = [*WRAPPED, "qwen3_next"]
PROMPT = random_prompts([40])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("wrapped")


@pytest.fixture
def saved(originals, tmp_path):
    """A copy of a model as transformers saves it, and its reference."""

    def saved(name):
        if not (folder := originals / name).exists():
            (save_wrapped if name in WRAPPED else save_tiny)(folder, name)
        return shutil.copytree(folder, tmp_path / name), folder

    return saved


def inspected(folder, **settings):
    return inspect(ShardConfig(str(folder), **settings), Record(), download=False)


@pytest.mark.parametrize("name", PUBLISHED)
def test_as_published_it_is_verified_and_matches_with_nothing_to_warn_of(saved, tmp_path, name):
    folder, reference = saved(name)
    file = "model.safetensors-00001-of-00001.safetensors"  # as Qwen names them
    index = dict.fromkeys(load_file(as_published(folder) / "model.safetensors"), file)
    (folder / "model.safetensors").rename(folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    model = load(folder, skip_self_check=False, cache_dir=str(tmp_path / "cache"))
    assert model.self_check.value == "verified"
    assert not [each for each in model.decisions if each.topic == "warning"]
    has_tower = any(each.value.endswith("without images") for each in model.decisions)
    assert has_tower == (name in WRAPPED)
    assert_matches(reference, model.engine, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPED)
def test_as_transformers_saves_a_fine_tune_it_matches(saved, name):
    folder, reference = saved(name)
    save(folder, Reference(reference).model, tokenizers.byte_level())
    assert_matches(reference, load(folder).engine)


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [2, 3, 4, 7])
@pytest.mark.parametrize("name", PUBLISHED)
def test_as_published_it_matches_when_split(saved, name, num_ranks):
    folder, reference = saved(name)
    with split_engine(as_published(folder), num_ranks) as engine:
        assert_matches(reference, engine, PROMPT)


@pytest.mark.parametrize("name", ["qwen3_5", slow("qwen3_5_moe")])
def test_the_text_model_saved_alone_keeps_the_wrappers_names_and_matches(saved, tmp_path, name):
    reference = saved(name)[1]
    text = transformers.AutoModelForCausalLM.from_pretrained(reference)
    folder = save(tmp_path / "text", text, tokenizers.byte_level())
    assert all(
        ".language_model." in t.origin.name
        for n, t in inspected(folder).tensors.items()
        if n != "lm_head.weight"
    )
    assert_matches(reference, load(folder).engine, PROMPT)


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.language_model.", "lm_head."),
        ("base_model.model.model.language_model.", "base_model.model.lm_head."),
        ("language_model.", "lm_head."),
        ("model.", "lm_head."),
    ],
)
def test_neither_the_prefix_nor_the_tower_changes_the_fingerprint(saved, body, head):
    def respelled(tensors):
        return {
            name.replace("model.language_model.", body).replace("lm_head.", head): tensor
            for name, tensor in tensors.items()
            if ".visual." not in name
        }

    folder, original = saved("qwen3_vl")
    edit_tensors(folder / "model.safetensors", respelled)
    assert load(folder).fingerprint == load(original).fingerprint


@pytest.mark.parametrize(
    ("name", "outer", "inner", "is_served"),
    [
        ("qwen3_5", True, False, True),
        ("qwen3_5", False, True, True),
        ("qwen3_5", None, True, True),
        ("qwen3_5", None, None, False),
        ("ministral3", None, False, True),
        ("ministral3", False, None, False),
    ],
)
def test_either_config_may_tie_a_head_that_is_not_stored(saved, name, outer, inner, is_served):
    folder, _ = saved(name)
    edit_tensors(folder / "model.safetensors", lambda t: {n: t[n] for n in t if "lm_head" not in n})
    edit_json(folder / "config.json", tie_word_embeddings=outer)
    edit_text_config(folder, tie_word_embeddings=inner)
    if is_served:
        assert inspected(folder).model.tied_head
    else:
        with pytest.raises(Refusal, match="set tie_word_embeddings to true"):
            inspected(folder)


@pytest.mark.parametrize("name", ["qwen3_vl", *map(slow, ["qwen3_5", "ministral3"])])
def test_a_tied_model_matches(tmp_path, name):
    assert_matches(save_wrapped(tmp_path, name, tied=True), load(tmp_path).engine, PROMPT)


def test_the_end_tokens_of_both_configs_count(saved):
    folder, _ = saved("qwen3_5")
    edit_json(folder / "config.json", eos_token_id=[7, 8])
    edit_text_config(folder, eos_token_id=9)
    assert {7, 8, 9} <= set(inspected(folder).text.eos_ids)


def test_a_wrapper_is_known_by_its_architecture_and_sized_by_its_inner_dtype(saved):
    folder = as_published(saved("qwen3_5")[0])
    edit_json(folder / "config.json", without=["model_type"])
    edit_text_config(folder, dtype="bfloat16")
    own = outline(ShardConfig(str(folder)), Record())
    assert (own.spec.family.model_type, own.config.dtype) == ("qwen3_5_text", "bfloat16")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [24, 48], ids=["gate_up square", "down square"])
def test_fused_experts_are_read_the_right_way_round_even_if_square(
    tmp_path, monkeypatch, width, transposed
):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 500)
    save_tiny(tmp_path, "qwen3_moe", moe_intermediate_size=width, num_hidden_layers=1)
    reference = Reference(tmp_path).model
    edit_tensors(tmp_path / "model.safetensors", lambda t: fuse_experts(t, transposed=transposed))
    assert_matches(reference, load(tmp_path).engine, [(5, 6, 7, 8)])


def in_fp8(tensor, block):
    """Codes, their scales, and the values that they stand for. The last blocks may be ragged."""
    *stack, rows, columns = tensor.shape
    height, width = block or (rows, columns)
    scales = (1 + torch.rand(*stack, -(-rows // height), -(-columns // width))) / 100
    spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    codes = (tensor / spread).to(torch.float8_e4m3fn)
    return codes, scales if block else scales.reshape(stack), codes.float() * spread


@pytest.mark.parametrize(
    ("name", "layout", "block", "where"),
    [
        ("qwen3_5_moe", lambda folder: folder, (16, 32), "outer"),
        ("qwen3_vl_moe", as_published, (16, 32), "outer"),
        ("ministral3", as_published, None, "inner"),
        slow("qwen3_5_moe", as_published, (16, 32), "inner"),
        slow("qwen3_vl_moe", as_published, None, "outer"),
        slow("qwen3_next", as_published, (16, 16), "outer"),
    ],
)
def test_fp8_by_block_or_by_tensor_is_widened(saved, tmp_path, name, layout, block, where):
    folder, original = saved(name)
    widened = shutil.copytree(layout(folder), tmp_path / "widened")
    values = {}

    def quantise(tensors):
        for key in [key for key in tensors if "proj" in key and tensors[key].ndim > 1]:
            if "layers." in key:
                tensors[key], tensors[f"{key}_scale_inv"], values[key] = in_fp8(tensors[key], block)
                is_fused = not key.endswith("weight")
                scale = f"{key}_activation_scale" if is_fused else f"{key[:-6]}activation_scale"
                tensors[scale] = torch.tensor(0.5)

    edit_tensors(folder / "model.safetensors", quantise)
    edit_tensors(widened / "model.safetensors", lambda tensors: tensors | values)
    with pytest.raises(Refusal, match=r"no place for|stored as float8"):
        inspected(folder)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    if where == "outer":
        edit_json(folder / "config.json", quantization_config=scheme)
    else:
        edit_text_config(folder, quantization_config=scheme)
    reference = Reference(widened).model
    assert not torch.equal(*(Reference(m).logprobs((5, 6)) for m in (reference, original)))
    assert_matches(reference, load(folder, quantize="fp8").engine, [(5, 6, 7, 8)])


def test_fused_codes_are_not_taken_for_weights(saved):
    folder, name = saved("qwen3_vl_moe")[0], "model.language_model.layers.0.mlp.experts.down_proj"
    edit_tensors(folder / "model.safetensors", lambda t: t | {name: t[name].char()})
    with pytest.raises(Refusal, match="down_proj is stored as int8"):
        inspected(folder)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        (
            "qwen3_5",
            {"layer_types": ["sliding_attention"] * 3},
            "has 'sliding_attention', but a qwen3_5_text",
        ),
        (
            "mistral3",
            {"layer_types": ["linear_attention"] * 2},
            "has 'linear_attention', but a mistral",
        ),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "one entry for each layer"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 linear_num_value_heads cannot share 4"),
        ("qwen3_5", {"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is under 2"),
        ("qwen3_5", {"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        (
            "qwen3_5",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            "layers.2.* no place for",
        ),
        ("qwen3_5", {"rope_parameters": 7}, "rope_parameters"),
        ("ministral3", {"is_causal": False}, "is_causal is false"),
        ("ministral3", {"rope_parameters": {"rope_theta": 500}}, "needs 'llama_4_scaling_beta'"),
        ("mistral3", {"model_type": "olmoe"}, "mistral3 wraps a text model of type olmoe"),
        ("mistral3", {"model_type": "novelty"}, "mistral3 wraps a text model of type novelty"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(saved, name, fields, cause):
    edit_text_config(folder := saved(name)[0], **fields)
    with pytest.raises(Refusal, match=cause) as refusal:
        inspected(folder)
    assert "upgrade" not in str(refusal.value)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("qwen2_5_vl", "wraps a text model of type qwen2_5_vl_text"), ("vit", "no causal language")],
)
def test_a_model_that_transformers_knows_is_never_blamed_on_its_version(folder, model_type, cause):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(Refusal, match=cause) as refusal:
        inspected(folder)
    assert "upgrade" not in str(refusal.value)


def test_a_wrapper_with_code_of_its_own_is_not_taken_for_the_stock_one(saved):
    folder, _ = saved("qwen3_5")
    code = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", architectures=["OwnForCausalLM"], auto_map=code)
    with pytest.raises(Refusal, match="--trust-remote-code"):
        inspected(folder)


@pytest.mark.parametrize("names", [["qwen3_5_moe"], slow(PUBLISHED)], ids=["one", "all"])
def test_check_needs_no_torch_with_or_without_an_instance(saved, names):
    code = """
import sys
from shardline.cli import main
for folder in sys.argv[1:]:
    for flags in [], ["--instance", "inf2.xlarge"]:
        sys.argv = ["shardline", "check", folder, *flags]
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        assert not status
assert not {"torch", "transformers"} & set(sys.modules)
"""
    folders = [as_published(saved(name)[0]) for name in names]
    report = subprocess.check_output([sys.executable, "-c", code, *folders], text=True)
    assert report.count("family") == 2 * len(names)
