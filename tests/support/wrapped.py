"""Tiny models that also see images, as transformers saves them and as their publishers do."""

import json
import re
from copy import deepcopy

import torch
import transformers

from tests.support import tokenizers
from tests.support.models import FAMILIES, TINY, edit_json, edit_tensors, randomised, save

_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": TINY["hidden_size"],
    "num_position_embeddings": 4,
    "patch_size": 2,
    "deepstack_visual_indexes": [0],
}
_PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "image_size": 8,
    "patch_size": 4,
}

_SMALL = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_TOWERS = {
    "mistral3": {"vision_config": _PIXTRAL},
    "gemma4": {
        "vision_config": _SMALL | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2},
        "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
    "kimi_k25": {"vision_config": _SMALL | {"patch_size": 2}, "projection_hidden_size": 8},
}


def _m_rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": list(sections)}}


_VOCABULARY = tokenizers.byte_level().get_vocab_size()
_VL = FAMILIES["llama"] | {"head_dim": 12} | _m_rope(2, 2, 2)
# The wrapper's model_type, and the text model's config.
WRAPPED = {
    "qwen3_5": ("qwen3_5", FAMILIES["qwen3_5_text"] | _m_rope(1, 1, 0)),
    "qwen3_5_moe": ("qwen3_5_moe", FAMILIES["qwen3_5_moe_text"] | _m_rope(1, 1, 0)),
    "qwen3_vl": ("qwen3_vl", _VL),
    "qwen3_vl_moe": ("qwen3_vl_moe", FAMILIES["qwen3_moe"] | _VL),
    "mistral3": ("mistral3", FAMILIES["mistral"] | {"model_type": "mistral"}),
    "ministral3": ("mistral3", FAMILIES["ministral3"] | {"model_type": "ministral3"}),
    "mistral4": ("mistral3", FAMILIES["mistral4"] | {"model_type": "mistral4"}),
    "gemma4": ("gemma4", FAMILIES["gemma4_text"] | {"vocab_size_per_layer_input": _VOCABULARY}),
    "gemma4, experts": ("gemma4", FAMILIES["gemma4_text, experts"]),
    "gemma4_unified": ("gemma4_unified", FAMILIES["gemma4_unified_text"]),
    "kimi_k25": ("kimi_k25", FAMILIES["deepseek_v3"] | {"model_type": "deepseek_v3"}),
}


def save_wrapped(folder, name, *, tied=False, **text):
    """As transformers saves a fine-tune."""
    tokenizer, (model_type, own) = tokenizers.byte_level(), WRAPPED[name]
    own = own | {"pad_token_id": 0} if "gemma4" in name else own  # it stands in for an image
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=deepcopy(TINY | own | {"vocab_size": tokenizer.get_vocab_size()} | text),
        tie_word_embeddings=tied,
        **deepcopy(_TOWERS.get(model_type, {"vision_config": _QWEN_TOWER})),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    return save(folder, randomised(model), tokenizer)


def fuse_experts(tensors, *, transposed=False):
    """Two tensors for each layer's experts, however they were stored."""
    for at in {n.partition(".experts.")[0] + ".experts" for n in tensors if ".experts." in n}:
        for fused in "gate_up", "down":
            each = []
            while f"{at}.{len(each)}.{fused[:4]}_proj.weight" in tensors:
                names = (f"{at}.{len(each)}.{role}_proj.weight" for role in fused.split("_"))
                each.append(torch.cat([tensors.pop(name) for name in names]))
            whole = torch.stack(each) if each else tensors[f"{at}.{fused}_proj"]
            tensors[f"{at}.{fused}_proj"] = (whole.mT if transposed else whole).contiguous()


def as_published(folder):
    """Respell a saved model as its publisher does. What must not be read is made NaN."""
    config = json.loads((folder / "config.json").read_text())
    model_type, text = config["model_type"], config.get("text_config", config)

    def change(tensors):
        if text["model_type"] == "deepseek_v3":  # a layer for drafting, after the others
            for name in [name for name in tensors if name.startswith("language_model.")]:
                tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)
            last = next(n for n in tensors if n.endswith("layers.1.input_layernorm.weight"))
            tensors[last.replace("1.input_layernorm", "2.enorm")] = torch.full((48,), torch.nan)
        elif model_type != "qwen3_next":
            fuse_experts(tensors, transposed=model_type == "qwen3_vl_moe")
        if "linear_key_head_dim" in text:
            tensors["mtp.fc.weight"] = torch.zeros(48, 96)
            tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.zeros(20, 48)
        if text.get("num_kv_shared_layers"):  # the layers that borrow KV keep weights for their own
            name = "model.language_model.layers.3.self_attn.k_proj.weight"
            tensors[name] = torch.full((32, 48), torch.nan)
        for name, tensor in tensors.items():
            if re.search(r"^mtp\.|visual|vision|audio|multi_modal|mm_projector", name):
                tensor.fill_(torch.nan)

    edit_tensors(folder / "model.safetensors", change)
    if model_type in ("qwen3_vl", "qwen3_vl_moe", "qwen3_next"):  # from before transformers 5
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
        text["rope_scaling"] = None if model_type == "qwen3_next" else rope
    if model_type == "kimi_k25":
        text |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 1, "topk_method": "noaux_tc"}
    if by_layer := text.pop("per_layer_config", None):
        full = next(iter(by_layer.values()))
        text["global_head_dim"] = full["head_dim"]
        text["num_global_key_value_heads"] = full.get("num_key_value_heads")
    if "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    if model_type == "qwen3_next":
        text["full_attention_interval"] = text.pop("layer_types").index("full_attention") + 1
    elif "linear_key_head_dim" in text:
        text |= {"attn_output_gate": True, "output_gate_type": "swish", "mtp_num_hidden_layers": 1}
        text.pop("partial_rotary_factor", None)
    if model_type.startswith("qwen") and text is not config:
        text["dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_text_config(folder, *, without=(), **changes):
    text = json.loads((folder / "config.json").read_text())["text_config"] | changes
    edit_json(folder / "config.json", text_config={k: text[k] for k in text if k not in without})
