"""Weights that stay packed, with other features. test_quantised.py has each reader's variants."""

import re
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Request
from shardline_shard.checkpoint import reader
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.packings import BY_FLAG
from shardline_shard.checkpoint.record import Record
from shardline_shard.executors.static import xla
from shardline_shard.ops import rounding
from shardline_shard.ops.cpu.library import supported_sets
from shardline_shard.ops.plain import PlainOps
from tests.support import faults, quantisers
from tests.support.adapters import save_adapters, trained
from tests.support.breadth import mostly_slow
from tests.support.engines import assert_matches, generate, load, perplexity, random_prompts
from tests.support.models import SMOLLM2, Reference, edit_json, edit_tensors, save_tiny
from tests.support.packed import as_int8
from tests.support.ranks import split_engine
from tests.support.static import SETTINGS, Uncompiled, assert_features_match

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
BY_ROW = {"num_bits": 8, "strategy": "channel", "symmetric": False}
FP8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]}
# The family, and what quantises it.
FORMATS = {
    "awq": ("llama", quantisers.awq),
    "gptq": ("llama", quantisers.gptq),
    "gptq8": ("llama", partial(quantisers.gptq, bits=8, act_order=False)),
    "w8a16": ("llama", lambda folder: quantisers.compressed(folder, {"weights": BY_ROW})),
    "fp8": ("llama", lambda folder: quantisers.compressed(folder, {"weights": FP8})),
    "nvfp4": ("llama", lambda folder: quantisers.compressed(folder, "NVFP4A16")),
    "modelopt": ("llama", quantisers.modelopt),
    "mxfp4": ("gpt_oss", quantisers.mxfp4),
    "nf4": ("llama", quantisers.bitsandbytes),
    "fp4": ("phi3", partial(quantisers.bitsandbytes, kind="fp4", nested=False)),
    "nf4 as floats": ("gpt2", partial(quantisers.bitsandbytes, storage="float32")),
}
PROMPT = random_prompts([30])
ALL_LINEAR = {"target_modules": "all-linear"}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def saved(name):
        family, quantise = FORMATS[name]
        shape = {"hidden_size": 64, "num_attention_heads": 4} if family == "gpt2" else SHAPE
        folder = save_tiny(tmp_path_factory.mktemp("packed"), family, **shape)
        return folder, quantise(folder)

    return saved


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1300)  # pieces that end inside words and blocks
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)


def inspected(folder, **settings):
    checkpoint = inspect(ShardConfig(str(folder), **settings), record := Record(), download=False)
    return checkpoint, "\n".join(map(str, record))


def assert_each_matches(engine, by_name, **options):
    requests = [Request(PROMPT[0], 6, ignore_eos=True, adapter=name) for name in by_name]
    for reference, tokens in zip(by_name.values(), generate(engine, requests), strict=True):
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        reference.assert_greedy(PROMPT[0], ids, logprobs, **options)


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
@pytest.mark.parametrize("name", FORMATS)
def test_it_stays_packed_is_verified_and_matches_its_widened_weights(
    stored, tmp_path, caplog, name, plain
):
    folder, reference = stored(name)
    model = load(folder, disable_custom_kernels=plain, skip_self_check=plain, cache_dir=tmp_path)
    said = "\n".join([*map(str, model.decisions), *caplog.messages])
    assert "held packed" in said
    assert "widened" not in said
    assert plain or model.self_check.value == "verified"
    assert_matches(reference, model.engine, PROMPT)


@pytest.mark.parametrize("num_ranks", mostly_slow([2, 3, 5], 5))
@pytest.mark.parametrize("name", FORMATS)
def test_a_split_may_cut_its_groups(stored, name, num_ranks):
    folder, reference = stored(name)
    assert "widened" not in inspected(folder, num_shard=num_ranks)[1] or num_ranks == 5
    with split_engine(folder, num_ranks) as engine:
        assert_matches(reference, engine, PROMPT)


@pytest.mark.parametrize("num_shard", [1, 3])
@pytest.mark.parametrize("name", mostly_slow(FORMATS, "awq", "gptq", "nf4"))
def test_a_static_device_holds_whole_numbers_packed_and_says_what_it_widens(
    stored, name, num_shard
):
    folder, reference = stored(name)
    model = load(folder, device="xla", num_shard=num_shard, **SETTINGS)
    said, is_whole = "\n".join(map(str, model.decisions)), name in ("awq", "gptq8", "w8a16")
    assert ("held packed" in said) == is_whole
    assert ("are widened" in said) != is_whole or num_shard > 1
    assert_features_match(reference, model.engine)


@pytest.mark.parametrize("num_shard", [1, 2])
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "nf4 as floats"])
def test_it_takes_what_check_says_and_at_most_15_percent_more_than_on_disk(
    tmp_path, monkeypatch, name, num_shard
):
    family, quantise = FORMATS[name]
    quantise(save_tiny(tmp_path, family, **WIDE | {"num_hidden_layers": 2}))
    held, vectors, store = [], [], PlainOps.matrix

    def matrix(*args, **options):
        held.append(made := store(*args, **options))
        return made

    monkeypatch.setattr(PlainOps, "matrix", matrix)
    monkeypatch.setattr(PlainOps, "vector", lambda _, x, **options: vectors.append(x) or x)
    with split_engine(tmp_path, num_shard, disable_custom_kernels=True):
        pass

    def size(matrices, *fields):
        own = (getattr(m, f) for m in matrices for f in ("weight", "scales", *fields))
        return sum(each.nbytes for each in own if each is not None)

    others = "zeros", "gains", "groups"
    total = size(held, "bias", *others) + sum(each.nbytes for each in vectors)
    assert total == num_shard * inspected(tmp_path, num_shard=num_shard)[0].weight_bytes
    modules = "experts" if name == "mxfp4" else "_proj"
    tensors = load_file(tmp_path / "model.safetensors")
    on_disk = sum(t.nbytes for n, t in tensors.items() if modules in n and not n.endswith("bias"))
    most = 1.2 if name == "gptq" and num_shard > 1 else 1.15  # each rank's inputs are of all groups
    assert size([m for m in held if m.packing], *others) <= most * on_disk


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
@pytest.mark.parametrize("name", ["gptq", "fp8", "mxfp4"])
def test_output_is_the_same_to_the_last_bit_in_any_company(stored, name):
    folder, _ = stored(name)
    requests = [Request(p, 8, ignore_eos=True) for p in random_prompts([1, 7, 33, 60, 5, 9])]
    engine = load(folder, dtype="float16", prefix_caching=False).engine
    crowded = load(folder, dtype="float16", max_batch_prefill_tokens=11).engine
    assert generate(crowded, requests) == [generate(engine, [each])[0] for each in requests]


def adapters_on(stored, name, parent, **options):
    """Trained on the widened weights, with the quantised folder for their base."""
    folder, reference = stored(name)
    reference.save_pretrained(parent / "widened")
    items, references = save_adapters(parent / "widened", parent, **options)
    for own in options:
        edit_json(parent / own / "adapter_config.json", base_model_name_or_path=str(folder))
    return folder, items, references


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nf4", ALL_LINEAR),
        ("nf4", ALL_LINEAR | {"use_dora": True}),
        ("nvfp4", {"target_modules": ["v_proj", "lm_head"], "use_dora": True}),
        ("awq", {"target_modules": ["k_proj", "up_proj"], "modules_to_save": ["o_proj"]}),
        ("mxfp4", ALL_LINEAR | EXPERTS),
        ("nf4 as floats", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_serves_merged_and_for_each_request_and_both(stored, tmp_path, name, options):
    folder, items, references = adapters_on(stored, name, tmp_path, own=options)
    merged = load(tmp_path / "own", skip_self_check=False, cache_dir=tmp_path)
    assert merged.self_check.value == "verified"
    assert not any("widened" in decision.value for decision in merged.decisions)
    assert_each_matches(merged.engine, {"": references["own"]})
    static = load(tmp_path / "own", device="xla", num_shard=2, **SETTINGS)
    assert_each_matches(static.engine, {"": references["own"]})
    with split_engine(folder, 3, lora_adapters=items) as engine:
        assert_each_matches(engine, references)

    references["own"].model.merge_and_unload().save_pretrained(tmp_path / "merged")
    items, references = save_adapters(tmp_path / "merged", tmp_path, second=options)
    with split_engine(tmp_path / "own", 2, lora_adapters=items) as engine:
        assert_each_matches(engine, references)


def round_like(model, flag):
    """By bitsandbytes itself, for its flags."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, parameter in model.named_parameters():
        if parameter.ndim < 2 or re.search(r"lora_|gate\.weight|wpe", name):
            continue
        rows = parameter.data.T if ".c_" in name else parameter.data.flatten(0, -2)
        if re.search("embed|wte|lm_head", name):
            rows.copy_(as_int8(rows))
        elif flag == "int4":
            rows.copy_(rounding.rounded(rows, BY_FLAG[flag]).widen("int4", 32))
        else:
            codes = quantize_4bit(rows.contiguous(), blocksize=64, quant_type=flag[-3:])
            rows.copy_(dequantize_4bit(*codes))
    return model


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("flag", BY_FLAG)
def test_quantize_packs_any_checkpoint_alike_however_it_is_split(tmp_path, flag, family):
    shape = {"hidden_size": 64, "num_attention_heads": 4}
    shape |= {} if family == "gpt2" else {"intermediate_size": 128}
    reference = round_like(Reference(save_tiny(tmp_path, family, **shape)).model, flag)
    for num_ranks in (1, 2):
        with split_engine(tmp_path, num_ranks, quantize=flag, disable_custom_kernels=True) as own:
            assert_matches(reference, own, PROMPT)
    assert len({load(tmp_path, quantize=q).fingerprint for q in (None, "int8", flag)}) == 3


@pytest.mark.parametrize("flag", ["int4", "bitsandbytes-nf4"])
def test_quantize_does_not_round_a_small_adapter_away(tmp_path, flag):
    base = save_tiny(tmp_path / "base", **SHAPE | {"intermediate_size": 128})
    model = trained(base, ALL_LINEAR | {"lora_alpha": 0.1})  # a hundredth of a step of the grid
    model.save_pretrained(tmp_path / "own")
    engine = load(tmp_path / "own", quantize=flag, disable_custom_kernels=True).engine
    assert_matches(round_like(model, flag), engine, PROMPT, tolerance=2e-4)
    with model.disable_adapter(), pytest.raises(AssertionError):
        assert_matches(model, engine, PROMPT)


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_int4_errs_less_than_scaling_by_the_largest_weight(spread):
    torch.manual_seed(0)
    rows = torch.randn(300, 64) * (torch.randn(300, 64) * spread).exp()
    rows[0], rows[1, 1:] = 0, 0
    ours = rounding.rounded(rows, BY_FLAG["int4"]).widen("int4", 32)
    groups = rows.view(-1, 32)
    scales = (groups.gather(1, groups.abs().argmax(1, True)) / -8).bfloat16().float()
    simple = ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales).view_as(rows)
    assert (ours - rows).norm() < (simple - rows).norm()
    counts = rows.abs().sqrt()  # what the scales are fitted to
    assert ((ours - rows) * counts).norm() < 0.98 * ((simple - rows) * counts).norm()
    assert not ours[0].any()


def test_quantize_only_ever_takes_bits_away(stored):
    def kinds(name, flag, **settings):
        weights = inspected(stored(name)[0], quantize=flag, **settings)[0].model.weights()
        return {weight.packing.kind for weight in weights.values() if weight.packing}

    assert kinds("nf4", "int8") == kinds("nf4", "int4") == {"nf4"}
    assert kinds("fp8", "int8") == {"e4m3"}
    assert kinds("fp8", "int4") == kinds("gptq", "int4", device="xla") == {"int4"}
    for name in ("fp8", "gptq"):
        settings = {"device": "xla", "quantize": "int4", "skip_self_check": False} | SETTINGS
        model = load(folder := stored(name)[0], cache_dir=folder / "cache", **settings)
        assert model.self_check.value == "verified"


@pytest.mark.parametrize("fault", [faults.swapped_nibbles, faults.shifted_groups])
@pytest.mark.parametrize("name", ["awq", "nf4", "mxfp4", "int4"])
def test_the_self_check_tells_a_faulty_4_bit_model(stored, tmp_path, name, fault):
    flag = name if name in BY_FLAG else None
    folder = save_tiny(tmp_path, **SHAPE) if flag else stored(name)[0]
    settings = {"quantize": flag, "skip_self_check": False, "cache_dir": tmp_path}
    assert load(folder, dtype="bfloat16", **settings).self_check.value == "verified"
    with fault(), pytest.raises(Refusal, match="The self-check failed"):
        load(folder, dtype="bfloat16", **settings)


@pytest.mark.parametrize(
    ("name", "ending", "value"),
    [
        ("awq", "scales", torch.nan),
        ("fp8", "up_proj.weight", torch.nan),
        ("nvfp4", "weight_global_scale", 0),
        ("mxfp4", "_scales", 255),
        ("fp4", "absmax", torch.inf),
    ],
)
def test_codes_that_stand_for_no_number_are_refused(stored, tmp_path, name, ending, value):
    def spoil(tensors):
        own = next(tensor for key, tensor in tensors.items() if key.endswith(ending))
        own.view(-1)[-1:] = torch.tensor(value).to(own.dtype)

    folder = shutil.copytree(stored(name)[0], tmp_path / "own")
    edit_tensors(folder / "model.safetensors", spoil)
    with pytest.raises(Refusal, match="holds NaN or infinity"):
        load(folder)


def test_bitsandbytes_under_another_config_is_refused(stored, tmp_path):
    folder = shutil.copytree(stored("nf4")[0], tmp_path / "own")
    edit_json(folder / "config.json", intermediate_size=128)
    with pytest.raises(Refusal, match="has odd shapes for bitsandbytes"):
        inspected(folder)


def test_transformers_runs_bitsandbytes_widened(tmp_path):
    reference = quantisers.bitsandbytes(save_tiny(tmp_path, "gpt_neox", **SHAPE))
    assert "needs them all widened" in inspected(tmp_path)[1]
    assert_matches(reference, load(tmp_path).engine, PROMPT)


@pytest.mark.parametrize(
    ("device", "flag"), [("tpu", "bitsandbytes-nf4"), ("neuron-legacy", "int4")]
)
def test_a_device_that_cannot_hold_a_flags_weights_refuses_it(tiny_model, device, flag):
    with pytest.raises(Refusal, match=f"--device {device} cannot hold .* --quantize {flag}"):
        inspected(tiny_model, device=device, quantize=flag)


@pytest.mark.slow
def test_int4_raises_smollm2s_perplexity_by_under_a_third():
    before, after = (perplexity(load(SMOLLM2, quantize=q).engine) for q in (None, "int4"))
    assert before < after < before * 4 / 3 < 100


def test_quantize_leaves_the_time_steps_that_share_a_tensor_with_what_it_rounds(tmp_path):
    save_tiny(tmp_path, "nemotron_h")
    plain, rounded = (inspected(tmp_path, quantize=flag)[0].tensors for flag in (None, "int4"))
    name = next(name for name in plain if name.endswith("in_proj.weight"))
    rows = (
        reader.Reader(each, torch.float32).whole(name, torch.float32) for each in (plain, rounded)
    )
    is_same = torch.eq(*rows).all(dim=1).tolist()
    assert is_same == [False] * (len(is_same) - 6) + [True] * 6
    assert rounded[name].base == plain[name]


def test_scales_for_attentions_own_numbers_are_passed_over(stored, tmp_path):
    folder = shutil.copytree(stored("fp8")[0], tmp_path / "own")
    names = (f"model.layers.0.self_attn.{a}_{b}" for a in "qkv" for b in ("scale", "zero_point"))
    edit_tensors(folder / "model.safetensors", lambda t: t | {n: torch.ones(1) for n in names})
    assert load(folder).fingerprint == load(stored("fp8")[0]).fingerprint


def test_transformers_runs_experts_that_bitsandbytes_stored_one_by_one(tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    save_tiny(tmp_path, "olmoe", **SHAPE, num_experts=4, num_experts_per_tok=2)
    widened, packed = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in widened if ".experts." in name]:
        packed[name], state = quantize_4bit(widened[name], blocksize=64, quant_type="nf4")
        packed |= {f"{name}.{key}": own.clone() for key, own in state.as_dict(packed=True).items()}
        widened[name] = dequantize_4bit(packed[name], state)
    edit_tensors(
        tmp_path / "model.safetensors", lambda _: {n: t.clone() for n, t in widened.items()}
    )
    reference = Reference(tmp_path).model
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | packed)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert_matches(reference, load(tmp_path).engine, PROMPT)
