"""--lora-adapters: adapters that each request chooses, against PEFT."""

import json
import shutil
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request, Sampling
from shardline_shard.checkpoint import reader
from shardline_shard.checkpoint.choosable import Listed, parse
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from shardline_shard.executors.static import xla
from shardline_shard.model.lora.slots import Lora
from shardline_shard.ops.cpu.library import supported_sets
from shardline_shard.ops.plain import PlainOps
from tests.support import tokenizers
from tests.support.adapters import ATTENTION, CASES, TIED, save_adapters, trained
from tests.support.breadth import mostly_slow
from tests.support.engines import (
    ROUNDED_INPUTS,
    finish_all,
    generate,
    load,
    random_prompts,
    tokens_of,
)
from tests.support.models import FAMILIES, edit_json, edit_tensors, save_tiny
from tests.support.packed import as_int8
from tests.support.ranks import split_engine
from tests.support.static import SETTINGS, Uncompiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL_LINEAR = {"target_modules": "all-linear"}
DORA = {"use_dora": True}
GPT2 = {"fan_in_fan_out": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
MORE_CASES = {
    "dora on one of three fused, over biases": (BIASED, {"target_modules": ["k_proj"]} | DORA),
    "dora over biases": (BIASED, ALL_LINEAR | DORA),
    "all biases": (BIASED, ATTENTION | {"bias": "all"}),
    "one of two fused is whole": (
        {},
        {"target_modules": ["up_proj"], "modules_to_save": ["gate_proj"]},
    ),
    "tied, head alone": (TIED, {"target_modules": ["lm_head"]}),
    "gpt2, dora on all": ({"model_type": "gpt2"}, ALL_LINEAR | DORA | GPT2),
    "gpt2, norms' biases and positions": (
        {"model_type": "gpt2"},
        {"target_modules": ["c_fc", "wpe"], "bias": "all"} | GPT2,
    ),
    "phi3, dora": ({"model_type": "phi3"}, ALL_LINEAR | DORA),
    "gemma2, norms": (
        {"model_type": "gemma2"},
        ALL_LINEAR
        | {"modules_to_save": ["norm", "post_attention_layernorm", "post_feedforward_layernorm"]},
    ),
    "granite": ({"model_type": "granite"}, ALL_LINEAR),
    "qwen3": ({"model_type": "qwen3"}, ALL_LINEAR),
}


def by_base():
    """The cases of each base model, which are served side by side."""
    groups = {}
    for name, (shape, options) in (CASES | MORE_CASES).items():
        if shape.get("model_type", "llama") in FAMILIES:
            label = shape.get("model_type") or ", ".join(shape) or "llama"
            groups.setdefault(label, (shape, {}))[1][name] = options
    return groups


def assert_each_agrees(engine, references, length=21, **options):
    """In one batch, each adapter has two requests that are apart, and all share their prompts."""
    prompts = random_prompts([length, 2])
    requests = [Request(p, 6, ignore_eos=True, adapter=a) for p in prompts for a in references]
    replies = generate(engine, requests)
    for request, tokens in zip(requests, replies, strict=True):
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        references[request.adapter].assert_greedy(request.prompt_ids, ids, logprobs, **options)
    assert len({tokens[0].logprob for tokens in replies}) == len(requests)


@pytest.fixture(scope="module")
def three(tiny_model, tmp_path_factory):
    return save_adapters(
        tiny_model,
        tmp_path_factory.mktemp("adapters"),
        plain=ATTENTION,
        dora=ALL_LINEAR | DORA | {"r": 5},
        whole=ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    )


@pytest.fixture
def adapter(three, tmp_path):
    """A copy of the plain one, to spoil."""
    return shutil.copytree(three[0][0].partition("=")[2], tmp_path / "adapter")


def check(model, *adapters, record=None, **settings):
    config = ShardConfig(str(model), lora_adapters=tuple(map(str, adapters)), **settings)
    return inspect(config, Record() if record is None else record, download=False)


@pytest.mark.parametrize("label", mostly_slow(by_base(), *[*by_base()][::3]))
def test_all_in_one_batch_each_agrees_with_peft_whole_and_split(tmp_path, monkeypatch, label):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1000)
    shape, cases = by_base()[label]
    base = save_tiny(tmp_path / "base", **shape)
    items, references = save_adapters(base, tmp_path, **cases)
    assert_each_agrees(load(base, lora_adapters=items).engine, references)
    # Five ranks copy the KV heads, pad everything, and leave one rank without a query head.
    with split_engine(base, 5, lora_adapters=items) as engine:
        assert_each_agrees(engine, references)


def test_plain_torch_agrees_with_chunks_that_give_no_logits(tiny_model, three):
    items, references = three
    settings = {"disable_custom_kernels": True, "max_batch_prefill_tokens": 9}
    assert_each_agrees(load(tiny_model, lora_adapters=items, **settings).engine, references)


def test_prompt_logprobs_come_from_the_adapters_own_head(tiny_model, three):
    items, references = three
    engine, [prompt] = load(tiny_model, lora_adapters=items).engine, random_prompts([30])
    requests = (Request(prompt, 1, prompt_logprobs=True, adapter=name) for name in references)
    sequences = [engine.submit(request) for request in requests]
    outputs = finish_all(engine)
    for sequence, reference in zip(sequences, references.values(), strict=True):
        got = [token.logprob for each in outputs[sequence] for token in each.prompt_tokens][1:]
        expected = reference.logprobs(prompt)[range(29), prompt[1:]]
        torch.testing.assert_close(torch.tensor(got), expected, atol=2e-3, rtol=0)


def test_lora_on_the_head_alone_needs_no_copy_of_it(tiny_model, tmp_path):
    items, references = save_adapters(tiny_model, tmp_path, head={"target_modules": ["lm_head"]})
    with_copy = check(tiny_model, *items).weight_bytes
    references["head"].model.save_pretrained(tmp_path / "head", save_embedding_layers=False)
    assert check(tiny_model, *items).weight_bytes < with_copy
    assert_each_agrees(load(tiny_model, lora_adapters=items).engine, references)


@pytest.mark.parametrize("extra", ["", "dora", "one whole"])
def test_lora_on_single_experts_and_the_router_gives_what_merging_it_gives(tmp_path, extra):
    """As PEFT saved it before transformers fused the experts."""
    base, folder = save_tiny(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    shapes = {"gate": (4, 48), "experts.0.w1": (100, 48), "experts.2.w3": (100, 48)}
    shapes |= {f"experts.{index}.w2": (48, 100) for index in range(4)}
    tensors = {}
    for layer in range(2):
        for module, (outputs, inputs) in shapes.items():
            at = f"base_model.model.model.layers.{layer}.block_sparse_moe.{module}"
            tensors[f"{at}.lora_A.weight"] = 0.1 * torch.randn(3, inputs)
            tensors[f"{at}.lora_B.weight"] = 0.1 * torch.randn(outputs, 3)
            if extra == "dora":
                tensors[f"{at}.lora_magnitude_vector"] = 1 + torch.rand(outputs)
    if extra == "one whole":
        tensors[at.replace("3.w2", "1.w1.weight")] = 0.2 * torch.randn(100, 48)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))

    requests = [Request(prompt, 6, ignore_eos=True) for prompt in random_prompts([20, 3])]
    plain, merged = (generate(load(each).engine, requests) for each in (base, folder))
    mixed = [replace(request, adapter=name) for request in requests for name in ("", "mine")]
    replies = generate(load(base, lora_adapters=(f"x={folder}", f"mine={folder}")).engine, mixed)
    assert plain != merged
    for got, expected in zip(replies[::2] + replies[1::2], plain + merged, strict=True):
        assert [t.id for t in got] == [t.id for t in expected]
        assert [t.logprob for t in got] == pytest.approx([t.logprob for t in expected], abs=2e-3)


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
def test_with_int8_the_base_is_rounded_and_the_adapter_is_not(tiny_model, tmp_path, plain):
    items, references = save_adapters(tiny_model, tmp_path, mine=ALL_LINEAR)
    for reference in references.values():
        for name, parameter in reference.model.named_parameters():
            if parameter.ndim > 1 and "lora_" not in name:
                parameter.data = as_int8(parameter.data)
    model = load(tiny_model, lora_adapters=items, quantize="int8", disable_custom_kernels=plain)
    assert_each_agrees(model.engine, references, **{} if plain else {"tolerance": ROUNDED_INPUTS})


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
def test_output_is_the_same_to_the_last_bit_in_any_company_and_after_resuming(tiny_model, three):
    items, references = three
    requests = [
        Request(p, 8, sampling=Sampling(temperature=1, seed=3), ignore_eos=True, adapter=name)
        for p in random_prompts([1, 50])
        for name in references
    ]
    quiet = load(tiny_model, lora_adapters=items, dtype="bfloat16", prefix_caching=False).engine
    alone = [generate(quiet, [request])[0] for request in requests]
    busy = load(tiny_model, lora_adapters=items, dtype="bfloat16", max_batch_prefill_tokens=13)

    @settings(max_examples=15)
    @given(st.lists(st.tuples(st.integers(0, len(requests) - 1), st.integers(0, 7)), max_size=10))
    def holds(picks):
        resumed = [
            replace(requests[index], generated_ids=tuple(t.id for t in alone[index][:done]))
            for index, done in picks
        ]
        for (index, done), tokens in zip(picks, generate(busy.engine, resumed), strict=True):
            expected = alone[index][done:]
            assert [(t.id, t.logprob) for t in tokens] == [(t.id, t.logprob) for t in expected]

    holds()


def test_a_prefix_is_shared_only_within_one_adapter(tiny_model, three):
    items, references = three
    engine, [prompt] = load(tiny_model, lora_adapters=items).engine, random_prompts([70])
    for expected in (0, 64):
        for name, reference in references.items():
            sequence = engine.submit(Request(prompt, 1, ignore_eos=True, adapter=name))
            outputs = finish_all(engine)[sequence]
            assert outputs[-1].end.cached_tokens == expected
            [token] = tokens_of(outputs)
            reference.assert_greedy(prompt, [token.id], [token.logprob])


def test_a_batch_with_no_adapter_calls_just_the_ops_it_would_without_the_flag(
    tiny_model, three, monkeypatch
):
    calls = []

    def counted(name, real):
        return lambda *args: calls.append(name) or real(*args)

    for name in ("replay", "embed", "linear", "add_norm"):
        monkeypatch.setattr(PlainOps, name, counted(name, getattr(PlainOps, name)))

    def calls_of(items, adapter=""):
        engine = load(tiny_model, lora_adapters=items, disable_custom_kernels=True).engine
        calls.clear()
        generate(engine, [Request((5, 6, 7), 3, ignore_eos=True, adapter=adapter)])
        return list(calls)

    assert calls_of(three[0]) == calls_of(())
    assert "replay" in calls
    assert "replay" not in calls_of(three[0], "whole")
    assert "replay" in calls_of(three[0][:1], "plain")


def test_the_fingerprint_follows_each_adapters_name_and_content_but_not_its_place(
    tiny_model, three, adapter
):
    def fingerprint(*items):
        return load(tiny_model, lora_adapters=items).fingerprint

    (plain, dora, _), moved = three[0], f"plain={adapter}"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/on/another/host")
    assert fingerprint(plain, dora) == fingerprint(dora, moved)
    seen = [fingerprint(), fingerprint(plain), fingerprint(f"other={adapter}")]
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    seen.append(fingerprint(moved))
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: t[max(t)].mul_(1.01))
    assert len({*seen, fingerprint(moved)}) == 5


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8", "dtype": "bfloat16"}], ids=str)
def test_the_stated_size_is_what_is_held(tmp_path, monkeypatch, settings):
    base = save_tiny(tmp_path / "base", **TIED, **BIASED)
    items, _ = save_adapters(
        base,
        tmp_path,
        dora=ALL_LINEAR | DORA,
        tokens=ATTENTION | {"trainable_token_indices": [5], "modules_to_save": ["norm"]},
    )
    held, store = [], PlainOps.matrix

    def matrix(*args, **options):
        made = store(*args, **options)
        held.extend([made.weight, made.scales, made.bias])
        return made

    monkeypatch.setattr(PlainOps, "matrix", matrix)
    monkeypatch.setattr(PlainOps, "vector", lambda _, x, **options: held.append(x) or x)
    load(base, lora_adapters=items, disable_custom_kernels=True, **settings)
    stated = check(base, *items, **settings).weight_bytes
    assert stated == sum(
        each.nbytes for each in held if each is not None and each.dtype != torch.int32
    )
    assert stated > check(base, **settings).weight_bytes


def test_each_is_recorded_and_one_of_each_build_is_verified(tiny_model, three, adapter, tmp_path):
    items = (*three[0], f"twin={adapter}")
    model = load(tiny_model, lora_adapters=items, skip_self_check=False, cache_dir=str(tmp_path))
    assert model.adapters == ["plain", "dora", "whole", "twin"]
    recorded = [d.value for d in model.decisions if d.topic == "adapter"]
    assert recorded[0].startswith("plain: LoRA of rank 4 on q_proj, v_proj;")
    assert recorded[1].startswith("dora: DoRA of rank 5 on q_proj, k_proj")
    assert "its own embed_tokens, norm, lm_head" in recorded[2]
    verdicts = [d.value.partition(":")[0] for d in model.decisions if d.topic == "adapter check"]
    assert verdicts == ["plain is verified", "dora is verified", "whole is verified"]


@pytest.mark.parametrize("only_scattered", [False, True])
def test_an_adapter_that_misses_its_rows_blocks_readiness(
    tiny_model, three, tmp_path, monkeypatch, only_scattered
):
    real = Lora.slots

    def faulty(self, keys):
        slots = real(self, keys)
        num_runs = sum(slot >= 0 for slot, _ in groupby(slots))
        return slots if only_scattered and num_runs <= 1 else [-1] * len(slots)

    monkeypatch.setattr(Lora, "slots", faulty)
    with pytest.raises(Refusal, match=r"adapter 'dora' .* differs from transformers"):
        load(
            tiny_model, lora_adapters=three[0][1:2], skip_self_check=False, cache_dir=str(tmp_path)
        )


def test_the_flag_takes_ids_revisions_and_names(tmp_path):
    (run := tmp_path / "lr=0.1@3").mkdir()
    items = ["a/b", "a/c@refs/pr/1", "x = /my lora", "y=a/b@v2", "a/b", str(run), f"z={run}"]
    assert parse(items, "base") == [
        Listed("a/b", "a/b"),
        Listed("a/c", "a/c", "refs/pr/1"),
        Listed("x", "/my lora"),
        Listed("y", "a/b", "v2"),
        Listed(str(run), str(run)),
        Listed("z", str(run)),
    ]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (["=a/b"], "not id, id@revision or name=path"),
        (["x="], "not id, id@revision or name=path"),
        (["a/b@"], "not id, id@revision or name=path"),
        (["a/b@v1", "a/b@v2"], "two adapters named 'a/b'"),
        (["tgi=a/b"], "'tgi' means the base model"),
        (["{model}"], "means the base model"),
        (["x={model}"], "'x' of --lora-adapters .* has no adapter_config.json"),
        (["x={model}/config.json"], "is a file. Give the folder that holds adapter_config.json"),
        (["x={model}/absent"], "absent is neither a folder nor a Hub id"),
        (["x=~nobody-at-all/lora"], "cannot be reached"),
    ],
)
def test_an_item_that_names_no_one_adapter_is_refused(tiny_model, items, cause):
    with pytest.raises(Refusal, match=cause):
        check(tiny_model, *(item.format(model=tiny_model) for item in items))


def test_what_a_device_cannot_choose_is_refused_and_points_to_merging(tiny_model, adapter, three):
    with pytest.raises(
        Refusal, match=r"--device neuron-legacy .*--lora-adapters.*merge_and_unload"
    ):
        check(tiny_model, adapter, device="neuron-legacy")
    with pytest.raises(Refusal, match=r"own copy of .*embed_tokens.*--device tpu .*merge_and_unl"):
        check(tiny_model, three[0][2], device="tpu")


@pytest.mark.parametrize(("devices", "slots"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("label", mostly_slow(["llama", "gpt2", "qwen3_5_text"], "llama"))
def test_static_graphs_take_adapters(tmp_path, monkeypatch, label, devices, slots):
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)
    base = save_tiny(tmp_path / "base", label, **BIASED if label == "llama" else {})
    own = ALL_LINEAR | (GPT2 if label == "gpt2" else {})
    cases = {"a": own, "b": own | DORA | {"r": 7}, "c": own | {"r": 1}}
    items, references = save_adapters(base, tmp_path, **cases)
    settings = SETTINGS | {"num_shard": devices, "max_loras": slots, "max_batch_size": 8}
    assert_each_agrees(load(base, device="xla", lora_adapters=items, **settings).engine, references)


def test_more_adapters_than_slots_take_turns_and_only_those_in_use_are_on_the_device(
    tiny_model, three
):
    items, references = three
    assert_each_agrees(load(tiny_model, lora_adapters=items, max_loras=1).engine, references)
    few, many = (
        [f"a{n}={items[0].partition('=')[2]}" for n in range(count)] for count in (16, 100)
    )
    assert check(tiny_model, *few).weight_bytes == check(tiny_model, *many).weight_bytes


def test_a_model_that_transformers_runs_refuses_and_points_to_merging(tmp_path, adapter):
    with pytest.raises(Refusal, match=r"run on transformers.*--lora-adapters.*merge_and_unload"):
        check(save_tiny(tmp_path / "base", "bloom"), adapter)


def test_an_option_that_no_merge_honours_is_refused_by_name(tiny_model, adapter):
    edit_json(adapter / "adapter_config.json", init_lora_weights="pissa")
    with pytest.raises(Refusal, match=r"adapter 'x' .* init_lora_weights = 'pissa'"):
        check(tiny_model, f"x={adapter}")


def test_a_resized_vocabulary_is_refused(tiny_model, tmp_path):
    trained(tiny_model, ATTENTION, 500).save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(Refusal, match=r"resizes the vocabulary from \d+ to 500 .*--model-id"):
        check(tiny_model, tmp_path)


def test_norms_inside_attention_are_refused(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3")
    items, _ = save_adapters(base, tmp_path, x=ATTENTION | {"modules_to_save": ["k_norm"]})
    with pytest.raises(Refusal, match=r"modules_to_save changes .*k_norm.*--model-id"):
        check(base, *items)


def test_an_adapter_of_another_base_is_refused(tmp_path, adapter):
    with pytest.raises(Refusal, match=r"adapter 'x' .*v_proj is \[16, 48\]"):
        check(save_tiny(tmp_path / "other", num_key_value_heads=1), f"x={adapter}")


def test_an_adapter_that_diverged_is_refused_with_its_tensor(tiny_model, adapter):
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: t[max(t)][3].fill_(torch.nan))
    with pytest.raises(Refusal, match=r"adapter 'x' .*v_proj.lora_B.weight holds NaN"):
        load(tiny_model, lora_adapters=(f"x={adapter}",))


def test_an_adapters_own_template_and_tokens_are_a_warning_only_if_they_differ(tiny_model, adapter):
    def warnings():
        check(tiny_model, f"x={adapter}", record=(record := Record()))
        return [decision.value for decision in record if decision.topic == "warning"]

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, adapter)
    assert warnings() == []
    (tokenizer := tokenizers.byte_level()).add_tokens(["<tool>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "chat_template.jinja").write_text("mine")
    assert "x has its own chat template and tokens (<tool>)" in warnings()[0]
