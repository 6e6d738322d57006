"""Folders that hold only a LoRA adapter, against PEFT."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from shardline_shard.checkpoint import reader
from tests.support.adapters import ATTENTION, CASES, TIED, save_adapters, trained
from tests.support.breadth import mostly_slow
from tests.support.engines import assert_matches, generate, load, random_prompts
from tests.support.models import edit_json, edit_tensors, save_tiny
from tests.support.ranks import split_engine
from tests.support.wrapped import WRAPPED, as_published, save_wrapped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def adapter(tiny_model, tmp_path):
    trained(tiny_model, ATTENTION).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("is_checked", mostly_slow([False, True], False))
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_peft(tmp_path, monkeypatch, name, is_checked):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1000)
    shape, options = CASES[name]
    model = trained(save_tiny(tmp_path / "base", **shape), options)
    model.save_pretrained(tmp_path / "adapter")
    loaded = load(tmp_path / "adapter", skip_self_check=not is_checked, cache_dir=str(tmp_path))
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


def test_a_base_in_a_format_that_is_not_read_is_refused_with_the_way_to_name_another(
    adapter, folder
):
    edit_json(folder / "config.json", quantization_config={"quant_method": "hqq"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    with pytest.raises(Refusal, match=r"hqq.*set base_model_name_or_path"):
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


ALL_LINEAR = {"target_modules": "all-linear"}
FUSED = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
# On Qwen3-Next, PEFT turns all-linear into LoRA on the router and the fused experts as well.
NEWER = {
    "qwen3_5, dora": ALL_LINEAR | {"use_dora": True},
    "qwen3_next": ALL_LINEAR | {"use_rslora": True},
    "qwen3_5_moe, patterns": ALL_LINEAR
    | {"alpha_pattern": {"language_model.layers.0.linear_attn.in_proj_z": 30}},
    "qwen3_5_moe, dora": ALL_LINEAR | {"use_dora": True},
    "qwen3_5_moe, fused": ATTENTION | FUSED | {"alpha_pattern": {"experts.down_proj": 20}},
    "qwen3_5, whole norms": ATTENTION | {"modules_to_save": ["linear_attn.norm", "merger"]},
    "qwen3_next, dora": {
        "target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"],
        "use_dora": True,
    },
    "qwen3_next, only down": {"target_modules": ["down_proj"]},
    "qwen3_vl": ALL_LINEAR,
    "qwen3_vl_moe, fused": ATTENTION | FUSED,
    "ministral3": ALL_LINEAR,
    "mixtral": ALL_LINEAR,
    "qwen3_moe": ALL_LINEAR,
}
BY_DEFAULT = [("qwen3_5, dora", 1), ("qwen3_next", 3), ("qwen3_5_moe, patterns", 1)]


def assert_each_matches(engine, references):
    """In one batch, a request for each adapter and one for the base model."""
    [prompt] = random_prompts([9])
    requests = [Request(prompt, 6, ignore_eos=True, adapter=name) for name in references]
    for reference, tokens in zip(references.values(), generate(engine, requests), strict=True):
        reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])


@pytest.mark.parametrize(
    ("name", "num_ranks"),
    mostly_slow([(name, n) for name in NEWER for n in (1, 3)], *BY_DEFAULT),
)
def test_an_adapter_of_a_newer_model_agrees_merged_and_for_each_request(tmp_path, name, num_ranks):
    kind, base = name.partition(",")[0], tmp_path / "base"
    (save_wrapped if kind in WRAPPED else save_tiny)(base, kind)
    items, references = save_adapters(base, tmp_path, own=NEWER[name])
    if kind in (*WRAPPED, "qwen3_next"):
        as_published(base)
    with split_engine(tmp_path / "own", num_ranks) as engine:
        assert_each_matches(engine, {"": references["own"]})
    with split_engine(base, num_ranks, lora_adapters=items) as engine:
        assert_each_matches(engine, references)


@pytest.mark.parametrize("wrapped_base", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_adapter_may_name_its_modules_with_or_without_the_wrapper(tmp_path, wrapped_base):
    wrapper = save_wrapped(tmp_path / "wrapper", "qwen3_5")
    text = shutil.copytree(wrapper, tmp_path / "text")
    transformers.AutoModelForCausalLM.from_pretrained(wrapper).save_pretrained(text)
    base, other = (wrapper, text) if wrapped_base else (text, wrapper)
    items, references = save_adapters(other, tmp_path, own=ALL_LINEAR)
    model = load(base, lora_adapters=items, skip_self_check=False, cache_dir=str(tmp_path))
    assert any("own is verified" in decision.value for decision in model.decisions)
    assert_each_matches(model.engine, references)


@pytest.mark.parametrize(("width", "swapped"), [(20, True), (24, False)])
def test_factors_of_fused_experts_that_may_lie_the_other_way_are_refused(tmp_path, width, swapped):
    base = save_tiny(tmp_path / "base", "qwen3_moe", moe_intermediate_size=width)
    options = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    trained(base, options).save_pretrained(tmp_path)

    def swap(tensors):
        other = {"A": "B", "B": "A"}
        return {n: tensors[n[:-8] + other[n[-8]] + ".weight"].T.contiguous() for n in tensors}

    if swapped:
        edit_tensors(tmp_path / "adapter_model.safetensors", swap)
    with pytest.raises(Refusal, match=r"target_parameters = .* is not supported"):
        load(tmp_path)
