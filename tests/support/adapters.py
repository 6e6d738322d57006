"""LoRA adapters that PEFT has made, with random weights."""

import peft
import torch

from tests.support.models import Reference

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TIED = {"tie_word_embeddings": True}
CASES = {
    "plain": ({}, ATTENTION),
    "all linear, rslora": ({}, {"target_modules": "all-linear", "use_rslora": True}),
    "dora": ({}, {"target_modules": "all-linear", "use_dora": True}),
    "patterns": (
        {},
        ATTENTION
        | {
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 1, "_proj": 99},
        },
    ),
    "one layer": ({}, ATTENTION | {"layers_to_transform": [1]}),
    "biases": ({"attention_bias": True}, ATTENTION | {"bias": "all"}),
    "lora_bias": ({"attention_bias": True}, ATTENTION | {"lora_bias": True}),
    "embedding and head": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, embedding alone": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ({}, ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied, whole embedding": (TIED, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "tied, whole embedding, kept tied": (
        TIED,
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "trainable tokens": ({}, ATTENTION | {"trainable_token_indices": list(range(0, 300, 2))}),
    "tied, trainable tokens": (
        TIED,
        ATTENTION | {"trainable_token_indices": {"embed_tokens": list(range(0, 300, 2))}},
    ),
    "gpt2": (
        {"model_type": "gpt2"},
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    ),
    "gpt2, dora": (
        {"model_type": "gpt2"},
        {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "phi3": ({"model_type": "phi3"}, {"target_modules": "all-linear"}),
    "mixtral": ({"model_type": "mixtral"}, ATTENTION),
    "on transformers, whole head": (
        {"model_type": "gpt_neox", "intermediate_size": 50},
        {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
    ),
    "on transformers": ({"model_type": "bloom"}, {"target_modules": "all-linear"}),
}


def trained(base, options, vocab_size=None):
    model = Reference(base).model
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4, "lora_alpha": 6} | options)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_adapters(base, parent, **options_by_name):
    """The items of --lora-adapters, and each adapter's reference; the base model's is under ""."""
    references = {"": Reference(base)}
    for seed, (name, options) in enumerate(options_by_name.items()):
        torch.manual_seed(seed)
        references[name] = Reference(trained(base, options))
        references[name].model.save_pretrained(parent / name)
    return tuple(f"{name}={parent / name}" for name in options_by_name), references
