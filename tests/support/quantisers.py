"""Quantise a saved tiny model in place with each format's own library.

Each function gives transformers' model with the same weights, as that library widens them.
"""

import json

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tokenizers
from tests.support.models import Reference, edit_json, edit_tensors, save
from tests.support.tools import packer

GROUP = 32


def layer_matrices(model):
    modules = model.model.named_modules(prefix="model")
    return [(name, module) for name, module in modules if isinstance(module, torch.nn.Linear)]


def store(folder, model, pack, **quantization_config):
    """`pack` gives a module's stored tensors, and leaves it holding the weights they stand for."""

    def change(tensors):
        for name, module in layer_matrices(model):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": value.contiguous() for key, value in pack(module).items()}

    edit_tensors(folder / "model.safetensors", change)
    edit_json(folder / "config.json", quantization_config=quantization_config or None)
    return model


def random_grid(module, bits, groups):
    """Give the module random weights that lie on a grid. Returns its scales and zeros."""
    shape = (module.out_features, int(groups.max()) + 1)
    scales = ((1 + torch.rand(shape)) / 2**bits / 2).half().float()
    zeros = torch.randint(1, 2**bits, shape).float()
    codes = torch.randint(0, 2**bits, module.weight.shape)
    module.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return scales, zeros


def awq(folder):
    linear = packer("awq.modules.linear.gemm").WQLinear_GEMM

    def pack(module):
        scales, zeros = random_grid(module, 4, torch.arange(module.in_features) // GROUP)
        return linear.from_linear(module, 4, GROUP, scales=scales.T, zeros=zeros.T).state_dict()

    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
    return store(folder, Reference(folder).model, pack, **settings)


def gptq_packer(bits, group_size, act_order, order=torch.randperm):
    linear = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(module):
        inputs = module.in_features
        groups = (order if act_order else torch.arange)(inputs) // (group_size % (inputs + 1))
        packed = linear(bits, group_size, inputs, module.out_features, bias=True)  # as it once did
        packed.pack(module, *random_grid(module, bits, groups), groups.int())
        return packed.state_dict()

    return pack


def gptq(folder, bits=4, act_order=True):
    """Modules with the same input have the same order, since it comes from that input alone."""

    def order(inputs):
        return torch.randperm(inputs, generator=torch.Generator().manual_seed(0))

    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": act_order}
    pack = gptq_packer(bits, GROUP, act_order, order)
    return store(folder, Reference(folder).model, pack, **settings)


def compressed(folder, *groups):
    """A group is a preset's name, or a scheme."""
    model, reference = Reference(folder).model, Reference(folder).model
    named = (
        (g, ["Linear"]) if isinstance(g, str) else (f"group_{i}", {"targets": ["Linear"]} | g)
        for i, g in enumerate(groups)
    )
    config = QuantizationConfig(config_groups=dict(named), ignore=["lm_head"])
    apply_quantization_config(model, config)
    for _, module in layer_matrices(model):
        weights, scales = module.quantization_scheme.weights, module.weight_scale
        scales.data.uniform_(0.7, 1.3).div_(2**weights.num_bits)
        if weights.scale_dtype == torch.uint8:
            scales.data = scales.data.log2().round().exp2()
        elif hasattr(module, "weight_global_scale"):  # a power of two, as it widens to bfloat16
            module.weight_global_scale.data.fill_(2.0 ** torch.randint(6, 9, ()))
            scales.data = (scales * module.weight_global_scale).to(weights.scale_dtype).float()
        if not weights.symmetric:
            module.weight_zero_point.data.random_(-3, 3)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(folder, model, tokenizers.byte_level()))
    compressor.decompress_model(model)
    for (_, plain), (_, own) in zip(layer_matrices(reference), layer_matrices(model), strict=True):
        assert not torch.equal(plain.weight, own.weight.float())
        plain.weight.data = own.weight.data.float()
    return reference


def modelopt(folder):
    """NVFP4, with its settings in their own file, and FP8 in the layers whose output is narrow."""
    packer("modelopt.torch.opt.config")
    packer("modelopt.torch.quantization.backends.utils")
    nvfp4 = packer("modelopt.torch.quantization.qtensor.nvfp4_tensor").NVFP4QTensor

    def pack(module):
        if module.in_features > module.out_features and module.in_features % 64:
            codes = (module.weight.data * 100).to(torch.float8_e4m3fn)
            module.weight.data = codes.float() / 100
            return {"weight": codes, "weight_scale": torch.tensor(0.01)}
        codes, scales, gain = nvfp4.quantize(module.weight.data, 16)
        module.weight.data = codes.dequantize(scale=scales, double_scale=gain, block_sizes={-1: 16})
        parts = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": gain}
        return parts | {"input_scale": torch.tensor(1.0)}

    model = store(folder, Reference(folder).model, pack)
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return model


def mxfp4(folder):
    """gpt-oss as it is published. Its writer needs a GPU, so the codes are random."""
    model = Reference(folder).model

    def change(tensors):
        for name, parameter in model.named_parameters():
            if parameter.ndim == 3:
                experts, inputs, outputs = tensors.pop(name).shape
                blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
                scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
                parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    edit_tensors(folder / "model.safetensors", change)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def bitsandbytes(folder, kind="nf4", nested=True, storage="uint8"):
    from bitsandbytes.functional import dequantize_4bit

    reference = Reference(folder).model
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    model = type(reference).from_pretrained(folder, quantization_config=config, device_map="cpu")
    save(folder, model, tokenizers.byte_level())
    for name, own in model.named_parameters():
        if hasattr(own, "quant_state"):
            values = dequantize_4bit(own.data, own.quant_state).float()
            is_conv1d = reference.config.model_type == "gpt2"
            reference.get_parameter(name).data = values.T.contiguous() if is_conv1d else values
    return reference
