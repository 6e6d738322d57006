"""Quantised checkpoints, written by each format's own library, and --quantize int8."""

import re

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from shardline.arguments import make_config, parse
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import reader
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from tests.support.engines import ROUNDED_INPUTS, assert_matches, load, perplexity
from tests.support.models import SMOLLM2, Reference, edit_json, edit_tensors, save_tiny
from tests.support.packed import as_int8
from tests.support.quantisers import GROUP, awq, compressed, gptq_packer, random_grid, store
from tests.support.tools import packer
from tests.support.wrapped import WRAPPED, as_published, save_wrapped

# Routers, a shared expert's gate, and a delta net's taps and gates.
NOT_ROUNDED = re.compile(r"(mlp\.gate|shared_expert_gate|conv1d|in_proj_(a|b|ba))\.weight")
ONLY_ROUNDED = "qwen|mi.*3"  # the wrapped models that have no other weights which are left
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "STRETCH_VALUES", 1300)  # pieces that end inside packed words
    return Reference(save_tiny(tmp_path, **SHAPE)).model


def test_awq(tmp_path, model):
    assert_matches(awq(tmp_path), load(tmp_path).engine)


def test_awq_that_scales_the_activations(tmp_path):
    model = Reference(save_tiny(tmp_path, "gpt_neox", **SHAPE)).model
    linear, extra = packer("awq.modules.linear.gemm").WQLinear_GEMM, {}
    for index, layer in enumerate(model.gpt_neox.layers):
        module, at = layer.mlp.dense_4h_to_h, f"gpt_neox.layers.{index}.mlp"
        scales, zeros = random_grid(module, 4, torch.arange(module.in_features) // GROUP)
        packed = linear.from_linear(module, 4, GROUP, scales=scales.T, zeros=zeros.T).state_dict()
        extra |= {
            f"{at}.dense_4h_to_h.{k}": v.contiguous() for k, v in packed.items() if k != "bias"
        }
        extra[f"{at}.act.scales"] = divisors = 0.5 + torch.rand(module.in_features)
        module.weight.data /= divisors
    edit_tensors(
        tmp_path / "model.safetensors",
        lambda t: {n: v for n, v in t.items() if "4h_to_h.weight" not in n} | extra,
    )
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq"})
    assert_matches(model, load(tmp_path).engine)


@pytest.mark.parametrize(
    ("bits", "group_size", "act_order"),
    [
        (4, GROUP, False),
        (4, GROUP, True),
        (4, -1, False),
        (2, GROUP, False),
        (3, GROUP, True),
        (8, GROUP, False),
    ],
)
def test_gptq(tmp_path, model, bits, group_size, act_order):
    pack = gptq_packer(bits, group_size, act_order)
    store(tmp_path, model, pack, quant_method="gptq", bits=bits, group_size=group_size)
    loaded = load(tmp_path, skip_self_check=False, cache_dir=str(tmp_path))
    assert loaded.self_check.value == "verified"
    assert_matches(model, loaded.engine)


def test_gptq_v2_with_its_settings_in_their_own_file(tmp_path, model):
    def pack(module):
        tensors = gptq_packer(4, GROUP, False)(module)
        return tensors | {"qzeros": tensors["qzeros"] + 0x11111111}

    store(tmp_path, model, pack)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    assert_matches(model, load(tmp_path).engine)


@pytest.mark.parametrize("block", [None, (16, 32)])
def test_fp8(tmp_path, model, block):
    class Quantiser:
        class quantization_config:
            weight_block_size, scale_fmt = block, "float"

    def pack(module):
        tensors = Fp8Quantize(Quantiser).convert({"m.weight": [module.weight.data]})
        codes, scales = tensors["m.weight"], tensors["m.weight_scale_inv"]
        module.weight.data = codes.float() * (
            torch.kron(scales, torch.ones(block)) if block else scales
        )
        return {"weight": codes, "weight_scale_inv": scales, "input_scale": torch.tensor(1.0)}

    store(tmp_path, model, pack, quant_method="fp8", weight_block_size=block)
    assert_matches(model, load(tmp_path).engine)


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
ACTIVATIONS = {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
COMPRESSED = {
    "int4": [{"weights": INT4}],
    "int4 with zeros": [{"weights": INT4 | {"symmetric": False}}],
    "packed int8": [{"weights": {"num_bits": 8, "strategy": "channel"}}],
    "int8 with activations": [{"weights": {"num_bits": 8, "strategy": "channel"}} | ACTIVATIONS],
    "fp8": [{"weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}],
    "fp8 blocks": [
        {
            "weights": {
                "num_bits": 8,
                "type": "float",
                "strategy": "block",
                "block_structure": [16, 32],
            }
        }
    ],
    "nvfp4": ["NVFP4A16"],
    "mxfp4": ["MXFP4A16"],
    "mxfp8": ["MXFP8A16"],
    "mixed": [
        {"weights": INT4},
        {"weights": INT4 | {"num_bits": 8}, "targets": ["re:.*down_proj"]},
    ],
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(tmp_path, model, name):
    assert_matches(compressed(tmp_path, *COMPRESSED[name]), load(tmp_path).engine)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, r"bitsandbytes \(8 bits\)"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, r"modelopt \(W4A8_AWQ\)"),
        ({"quant_method": "exl2"}, "exl2"),
        ({"quant_method": "awq", "version": "gemv"}, r"awq \(gemv\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, r"gptq \(marlin\)"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, ".*mxfp6"),
    ],
)
def test_any_other_format_is_refused_by_name(folder, config, named):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(Refusal, match=f"quantised as {named}"):
        load(folder)


def test_groups_that_point_past_the_scales_are_refused(tmp_path, model):
    def pack(module):
        tensors = gptq_packer(4, GROUP, False)(module)
        return tensors | {"g_idx": tensors["g_idx"] + 9}

    store(tmp_path, model, pack, quant_method="gptq")
    with pytest.raises(Refusal, match=r"_proj\.qweight do not fit it"):
        load(tmp_path)


def test_a_quantised_module_that_lacks_a_part_is_refused(tmp_path, model):
    store(tmp_path, model, lambda m: {"qweight": torch.zeros(8, 64).int()}, quant_method="gptq")
    with pytest.raises(Refusal, match="lacks its 'scales'"):
        load(tmp_path)


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
@pytest.mark.parametrize(
    "family",
    [
        *("llama", "mixtral", "gemma2", "qwen3_next"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in WRAPPED
            if re.match(ONLY_ROUNDED, name)
        ),
    ],
)
def test_int8_computes_the_rounded_weights(tmp_path, family, plain):
    model = Reference((save_wrapped if family in WRAPPED else save_tiny)(tmp_path, family)).model
    if family in WRAPPED:
        as_published(tmp_path)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not NOT_ROUNDED.search(name):
            rows = parameter.data.flatten(0, -2)
            rounded = as_int8(rows)
            assert 0 < (rounded - rows).abs().max() <= rows.abs().max() / 250
            rows.copy_(rounded)
    engine = load(tmp_path, quantize="int8", disable_custom_kernels=plain).engine
    # The delta net has three layers here, and its norm magnifies a small output's rounding.
    rounding = ROUNDED_INPUTS * (2 if "qwen3_5" in family or family == "qwen3_next" else 1)
    assert_matches(model, engine, **{} if plain else {"tolerance": rounding})


@pytest.mark.slow
def test_int8_raises_smollm2s_perplexity_by_under_half_a_percent():
    before, after = (perplexity(load(SMOLLM2, quantize=q).engine) for q in (None, "int8"))
    assert before != after < 1.005 * before < 100


@pytest.mark.parametrize("flag", ["gptq", "marlin"])
def test_a_flag_that_names_the_stored_format_changes_nothing(tmp_path, model, flag):
    store(tmp_path, model, gptq_packer(4, GROUP, False), quant_method="gptq", group_size=GROUP)
    loaded = load(tmp_path, quantize=flag)
    assert_matches(model, loaded.engine, [(5, 6, 7)])
    assert loaded.fingerprint == load(tmp_path).fingerprint


STORED_AS = {
    "unquantised": (None, []),
    "awq": ({"quant_method": "awq"}, ["awq", "marlin"]),
    "gptq": ({"quant_method": "gptq"}, ["gptq", "marlin"]),
    "fp8": ({"quant_method": "fp8"}, ["fp8"]),
    "fbgemm-fp8": ({"quant_method": "fbgemm_fp8"}, ["fp8"]),
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
        ["compressed-tensors", "fp8"],
    ),
}


@pytest.mark.parametrize("method", STORED_AS)
def test_a_flag_that_names_another_format_is_refused_with_both_names(folder, method):
    scheme, accepted = STORED_AS[method]
    edit_json(folder / "config.json", quantization_config=scheme)

    def size(*flags):
        config = make_config(ShardConfig, parse(["check", str(folder), *flags], {})[1])
        return inspect(config, Record(), download=False).weight_bytes

    for flag in ("awq", "gptq", "marlin", "fp8", "compressed-tensors"):
        if flag in accepted:
            assert size("--quantize", flag) == size()
        else:
            with pytest.raises(Refusal, match=f"--quantize {flag} needs .* are {method}"):
                size("--quantize", flag)


def test_tgis_names_for_int8_say_what_they_became(tiny_model):
    model = load(tiny_model, quantize="eetq")
    assert any("int8, in place of eetq" in decision.value for decision in model.decisions)
    assert model.fingerprint == load(tiny_model, quantize="int8").fingerprint


@pytest.mark.parametrize(
    "target", ["model.language_model.layers.0.mlp.down_proj", r"re:language_model\.model\..*down"]
)
def test_a_scheme_may_name_its_modules_with_the_wrappers_prefix(tmp_path, target):
    module = "language_model.model.layers.0.mlp.down_proj"

    def pack(tensors):
        del tensors[f"{module}.weight"]
        tensors[f"{module}.weight_packed"] = torch.zeros(48, 96 // 4, dtype=torch.int32)
        tensors[f"{module}.weight_scale"] = torch.ones(48, 3)

    save_wrapped(tmp_path, "mistral3", intermediate_size=96)
    edit_tensors(tmp_path / "model.safetensors", pack)
    groups = {
        "most": {"targets": ["Linear"], "weights": INT4},
        "one": {"targets": [target], "weights": INT4 | {"num_bits": 8}},
    }
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    tensors = inspect(ShardConfig(str(tmp_path)), Record(), download=False).tensors
    assert tensors["model.layers.0.mlp.down_proj.weight"].bits == 8
