"""What training tools, mergers, converters and broken downloads leave in a folder."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request, Sampling
from shardline_shard.checkpoint import reader
from tests.support import tokenizers
from tests.support.engines import assert_matches, generate, load
from tests.support.models import FAMILIES, TINY, Reference, edit_json, edit_tensors, save, save_tiny

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    """So that even tiny tensors are read in several pieces, with the files reopened between."""
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1000)
    monkeypatch.setattr(reader, "VALUES_BETWEEN_CLOSES", 20_000)


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    return tensors


def shard(folder, stem="model", suffix="safetensors"):
    tensors, file_of = take_tensors(folder), {}
    for index in range(3):
        part = dict(list(tensors.items())[index::3])
        name = f"{stem}-0000{index + 1}-of-00003.{suffix}"
        (torch.save if suffix == "bin" else save_file)(part, folder / name)
        file_of |= dict.fromkeys(part, name)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": file_of}))


def as_bin(wrap=lambda tensors: tensors, **options):
    return lambda f: torch.save(wrap(take_tensors(f)), f / "pytorch_model.bin", **options)


def renamed(change):
    return lambda f: edit_tensors(f / WEIGHTS, lambda t: {change(n): v for n, v in t.items()})


def with_tensor(name, tensor):
    return lambda f: edit_tensors(f / WEIGHTS, lambda t: t | {name: tensor})


def with_config(**changes):
    return lambda f: edit_json(f / "config.json", **changes)


def with_file(name, content=b"junk"):
    return lambda f: (f / name).write_bytes(content)


def without(*names):
    return lambda f: [(f / name).unlink() for name in names]


def cut_short(name):
    return lambda f: os.truncate(f / name, (f / name).stat().st_size // 2)


def saved_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")


def stale_index(folder):
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {HEAD: "model-00001-of-00002.safetensors"}})
    )


HARMLESS = {
    "sharded": [shard],
    "sharded, index lost": [shard, without(INDEX)],
    "bin": [as_bin()],
    "sharded bin": [lambda f: shard(f, "pytorch_model", "bin")],
    "bin from before torch 1.6": [as_bin(_use_new_zipfile_serialization=False)],
    "bin inside a trainer's state": [as_bin(lambda t: {"state_dict": t, "epoch": 3})],
    "bin of parameters": [as_bin(lambda t: {n: torch.nn.Parameter(v) for n, v in t.items()})],
    "consolidated beside shards": [shard, with_file("consolidated.safetensors")],
    "a trainer's leftovers": [
        with_file(n)
        for n in ("training_args.bin", "optimizer.pt", "pytorch_model.bin", "._model.safetensors")
    ],
    "scraps beside shards": [shard, lambda f: save_file({HEAD: torch.empty(0)}, f / WEIGHTS)],
    "a stale index": [stale_index],
    "a stale index beside a bin": [as_bin(), stale_index],
    "a variant's name": [lambda f: (f / WEIGHTS).rename(f / "model.fp32.safetensors")],
    "torch.compile": [renamed(lambda n: f"_orig_mod.{n}")],
    "DDP, checkpointed layers": [
        renamed(lambda n: "module." + n.replace(".mlp", "._checkpoint_wrapped_module.mlp"))
    ],
    "merged, not unloaded": [
        renamed(lambda n: "base_model.model." + n.replace("q_proj", "q_proj.base_layer"))
    ],
    "a value head": [
        renamed(lambda n: f"pretrained_model.{n}"),
        with_tensor("v_head.summary.weight", torch.ones(1, 48)),
    ],
    "old rope buffers": [
        with_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(4))
    ],
    "mixed precisions": [
        lambda f: edit_tensors(f / WEIGHTS, lambda t: t | {HEAD: t[HEAD].double()})
    ],
    "stale vocab_size": [with_config(vocab_size=300)],
    "tied in name only": [with_config(tie_word_embeddings=True)],
    "no model_type": [with_config(without=["model_type"])],
    "no architectures": [with_config(without=["architectures"])],
    "nulls and another family's fields": [
        with_config(head_dim=None, rope_scaling=None, sliding_window=4, logits_scaling=9)
    ],
    "code that is not needed": [with_config(auto_map={"AutoModelForCausalLM": "modeling.Llama"})],
    "merged, with its adapter left over": [
        with_file("adapter_config.json", b"{}"),
        with_file("adapter_model.safetensors"),
    ],
    "merged, with its quantization_config left over": [
        with_config(quantization_config={"quant_method": "gptq", "bits": 4})
    ],
    "saved on Windows": [saved_on_windows],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_it_serves_as_the_clean_export_does(folder, tiny_model, name):
    for change in HARMLESS[name]:
        change(folder)
    model, clean = load(folder), load(tiny_model)
    request = Request((5, 6, 7), 8)
    assert generate(model.engine, [request]) == generate(clean.engine, [request])
    assert model.fingerprint == clean.fingerprint


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def dangling(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("../../blobs/abc")


def only(name):
    def change(folder):
        shutil.rmtree(folder)
        (folder / name).mkdir(parents=True)

    return change


UP = "model.layers.1.mlp.up_proj.weight"
FATAL = {
    "model-00002-of-00003.safetensors, which .* lacks": [
        shard,
        without("model-00002-of-00003.safetensors"),
    ],
    "do not make one whole set": [shard, without(INDEX, "model-00002-of-00003.safetensors")],
    "outside its folder": [without(WEIGHTS), with_file(INDEX, b'{"weight_map": {"a": "../b"}}')],
    r"model.safetensors has \d+ bytes, but should have": [cut_short(WEIGHTS)],
    "model.safetensors is not a whole safetensors file": [with_file(WEIGHTS, b"<html>Error 403")],
    "pytorch_model.bin is not a whole PyTorch file": [as_bin(), cut_short("pytorch_model.bin")],
    "git lfs pull": [with_file(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n")],
    "is a link to ../../blobs/abc": [dangling],
    "has no model.safetensors": [without(WEIGHTS)],
    "GGUF is not read": [without(WEIGHTS), with_file("model-q4.gguf")],
    "Mistral's own layout": [without(WEIGHTS), with_file("consolidated.safetensors")],
    "zero_to_fp32.py": [without(WEIGHTS), with_file("global_step200")],
    "such as checkpoint-500": [only("checkpoint-500")],
    "This is a Hub cache": [only("snapshots")],
    "has no config.json": [without("config.json")],
    "config.json is not valid JSON": [cut_short("config.json")],
    "tokenizer.json cannot be read as a tokenizer": [cut_short("tokenizer.json")],
    "has no tokenizer.json or tokenizer.model": [without("tokenizer.json")],
    r"up_proj.weight has shape \[0\], so it was saved while split": [
        with_tensor(UP, torch.empty(0))
    ],
    "up_proj.weight is stored as int8": [with_tensor(UP, torch.ones(100, 48, dtype=torch.int8))],
    "up_proj.weight holds NaN": [
        with_tensor(UP, torch.ones(100, 48).index_fill(0, torch.tensor(99), torch.nan))
    ],
    "model.norm.weight holds NaN or infinity": [
        with_tensor("model.norm.weight", torch.full((48,), -torch.inf))
    ],
    "q_proj.bias, which the llama model .* has no place for": [
        with_tensor("model.layers.0.self_attn.q_proj.bias", torch.ones(48))
    ],
    "unmerged LoRA tensors": [
        with_tensor("model.layers.0.self_attn.q_proj.lora_A.default.weight", torch.ones(2, 48))
    ],
    "set tie_word_embeddings": [renamed(lambda n: n.replace("lm_head", "other"))],
    "it is a reward model": [
        renamed(lambda n: n.replace("lm_head", "score")),
        with_config(tie_word_embeddings=True),
    ],
    "LlamaForSequenceClassification is not a causal": [
        with_config(architectures=["LlamaForSequenceClassification"])
    ],
    "T5ForConditionalGeneration is not a causal": [
        with_config(architectures=["T5ForConditionalGeneration"], is_encoder_decoder=True)
    ],
    "'novelty' is no causal language model": [with_config(model_type="novelty")],
    "rope type 'spiral'": [with_config(rope_parameters={"rope_type": "spiral"})],
    "needs 'factor'": [with_config(rope_scaling={"type": "linear"})],
    "hidden_size": [with_config(hidden_size="wide")],
    "model.layers.1.* has no place for": [with_config(num_hidden_layers=1)],
    "auto_map": [with_config(auto_map=["code"])],
    "rope_parameters": [with_config(rope_parameters=["x"])],
    "tanhshrink": [with_config(hidden_act="tanhshrink")],
    "6 attention heads cannot share 4": [with_config(num_key_value_heads=4)],
    r"gate_proj.weight has shape \[100, 48\]": [with_config(intermediate_size=64)],
    "lack the tensor model.layers.2": [with_config(num_hidden_layers=3)],
}


@pytest.mark.parametrize("message", FATAL)
def test_it_is_refused_with_the_cause(folder, message):
    for change in FATAL[message]:
        change(folder)
    with pytest.raises(Refusal, match=message):
        load(folder)


def test_no_code_in_a_bin_file_runs(folder):
    as_bin(lambda tensors: tensors | {"extra": RunsCode(folder / "ran")})(folder)
    with pytest.raises(Refusal, match="could run code"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_model_matches_whichever_ends_are_stored(tmp_path, stored):
    reference = Reference(save_tiny(tmp_path, tie_word_embeddings=True)).model

    def store(tensors):
        table = tensors.pop(EMBEDDING)
        return tensors | {name: table.clone() for name in stored}

    edit_tensors(tmp_path / WEIGHTS, store)
    assert_matches(reference, load(tmp_path).engine)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_are_saved_as_one_tensor_match(tmp_path, family):
    reference = Reference(save_tiny(tmp_path, family)).model
    edit_tensors(
        tmp_path / WEIGHTS, lambda _: {n: t.clone() for n, t in reference.state_dict().items()}
    )
    assert any(tensor.ndim == 3 for tensor in load_file(tmp_path / WEIGHTS).values())
    assert_matches(reference, load(tmp_path).engine)


def test_gemma3_with_a_vision_tower_serves_its_text_model(tmp_path):
    tokenizer = tokenizers.byte_level()
    text = TINY | FAMILIES["gemma3_text"] | {"vocab_size": tokenizer.get_vocab_size()}
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    loaded = load(save(tmp_path, model, tokenizer), skip_self_check=False, cache_dir=str(tmp_path))
    assert loaded.self_check.value == "verified"
    assert_matches(model, loaded.engine)


def test_an_odd_vocabulary_with_spare_rows_never_gives_an_id_without_a_token(tmp_path):
    count = tokenizers.byte_level().get_vocab_size()
    model = load(save_tiny(tmp_path, vocab_size=128_257))
    requests = [
        Request(
            (5,),
            20,
            sampling=Sampling(temperature=t),
            top_n_tokens=5,
            sampler_logprobs=own,
            ignore_eos=True,
        )
        for t in (0, 1)
        for own in (False, True)
    ]
    tokens = [token for reply in generate(model.engine, requests) for token in reply]
    assert max(each.id for token in tokens for each in (token, *token.top)) < count
    assert {len(token.top) for token in tokens} == {5}
    assert any(f"{128_257 - count} embeddings have no token" in d.value for d in model.decisions)
