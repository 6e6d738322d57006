"""Real checkpoints, tiny ones made by transformers, and transformers' answers for both."""

import json
import re
from copy import deepcopy
from itertools import pairwise

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

TINY = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "bos_token_id": tokenizers.BOS,
    "eos_token_id": tokenizers.EOS,
    "pad_token_id": None,
}

_SHAPE = {"intermediate_size": 100, "num_key_value_heads": 2}
_GEMMA = _SHAPE | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 24}
_QWEN = _SHAPE | {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_DELTA = _SHAPE | {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 28}
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_GEMMA4 = _SHAPE | {
    "head_dim": 12,
    "global_head_dim": 16,
    "sliding_window": 24,
    "final_logit_softcapping": 4.0,
    "layer_types": ["sliding_attention", "full_attention"],
}
_BORROWING = {
    "num_hidden_layers": 4,
    "layer_types": _GEMMA4["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_LATENT = _GROUPED | {
    "intermediate_size": 100,
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_GRANITE = _SHAPE | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_YARN = {key: value for key, value in GROWING.items() if key != "llama_4_scaling_beta"}
# Each family that has a record, with what sets it apart switched on.
FAMILIES = {
    "llama": _SHAPE,
    "mistral": _SHAPE | {"sliding_window": 24, "head_dim": 12},
    "ministral3": _SHAPE | {"head_dim": 12, "rope_parameters": GROWING},
    "mixtral": _SHAPE | {"num_local_experts": 4, "sliding_window": 24},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 12, "attention_bias": True},
    "qwen3_moe": _SHAPE | _EXPERTS,
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "qwen3_next": _DELTA_EXPERTS | {"mlp_only_layers": [1]},
    "gemma": _SHAPE | {"head_dim": 12},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3},
    "phi3": _SHAPE | {"sliding_window": 24, "partial_rotary_factor": 0.75},
    "granite": _GRANITE,
    "gpt2": {},
    "gemma4_text": _GEMMA4 | _BORROWING | {"hidden_size_per_layer_input": 10},
    "gemma4_text, experts": _GEMMA4
    | _KEYS_AS_VALUES
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 20},
    "gemma4_unified_text": _GEMMA4 | _KEYS_AS_VALUES,
    "gpt_oss": _SHAPE
    | {"head_dim": 12, "sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 3}
    | {"intermediate_size": 48},
    "granitemoe": _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "lfm2": _SHAPE
    | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 20},
    "muse_glimmer_text": _SHAPE
    | {"head_dim": 12, "sliding_window": 24, "post_norm_eps": 0.1, "output_multiplier": 0.7}
    | {"final_logit_softcapping": 4.0, "qk_scale_factor": 1.5},
    "smollm3": _SHAPE
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24},
    "olmo3": _SHAPE
    | {"sliding_window": 24, "layer_types": _GEMMA4["layer_types"], "attention_bias": True}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "glm4_moe": _SHAPE | _GROUPED | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _SHAPE
    | {"head_dim": 12, "rotary_dim": 6, "num_local_experts": 6, "num_experts_per_tok": 3},
    "nemotron_h": _SHAPE
    | _GROUPED
    | {"hybrid_override_pattern": "M-*E", "head_dim": 12, "moe_latent_size": 24}
    | {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 12}
    | {"moe_shared_expert_intermediate_size": 28, "chunk_size": 16, "num_hidden_layers": 4},
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 28}
    | {"mamba_n_heads": 6, "mamba_d_state": 12, "mamba_proj_bias": True, "mamba_chunk_size": 16}
    | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1, "rope_parameters": _YARN},
    "glm4_moe_lite": _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "mistral4": _LATENT | {"rope_parameters": GROWING},
}
MUSE_TOWER = {
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    },
    "out_hidden_size": 8,
    "projector_hidden_size": 8,
}


def save_tiny(folder, model_type="llama", *, seed=0, dtype=torch.float32, spread=0.2, **config):
    """A random model whose weights are spread widely enough that any wrong step would show."""
    tokenizer = tokenizers.byte_level()
    config = (
        TINY | FAMILIES.get(model_type, {}) | {"vocab_size": tokenizer.get_vocab_size()} | config
    )
    if (model_type := model_type.partition(",")[0]) == "gemma4_text":
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    torch.manual_seed(seed)
    if model_type == "muse_glimmer_text":  # which has a head only inside its wrapper
        wrapper = transformers.MuseGlimmerConfig(text_config=config, **MUSE_TOWER)
        model = transformers.AutoModelForImageTextToText.from_config(wrapper)
    else:
        own = transformers.AutoConfig.for_model(model_type, **deepcopy(config))
        model = _causal_class(own)._from_config(own)
    return save(folder, randomised(model, spread).to(dtype), tokenizer)


def _causal_class(config):
    if config.model_type == "mistral4":  # which the mapping leaves out
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def randomised(model, spread=0.2):
    model_type = model.config.model_type
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        if re.match("gemma(?!4)|qwen3_5|qwen3_next|muse", model_type):  # 1 + weight
            is_scale = name.endswith(("linear_attn.norm.weight", "language_model.norm.weight"))
            is_scale &= "linear_attn" in name or "muse" in model_type
        is_scale |= name.endswith((".scale", "per_expert_scale"))
        parameter.data.normal_(mean=1.0 if is_scale else 0.0, std=spread)
        if name.endswith("A_log"):  # a state then fades over 10 to 200 tokens
            parameter.data.uniform_(-5, -2)
        if "gpt_oss" in model_type and name.endswith(("gate_up_proj_bias", "sinks")):
            parameter.data *= 4 / spread  # some pass the clamps, and some sinks outweigh all keys
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.uniform_(*(0.5, 1.0) if "scalar" in name else (-0.3, 0.3))
    return model


# The scripted model recites whichever of these its prompt ends in, and otherwise repeats "x".
SCRIPTS = [
    " one two three four five six seven</s>",
    " red green blue<|end|>",
    " hello😀 world</s>",
    " north south east west</s>",
    " stop here now please</s>",
]
POISON = " fox"  # its embedding overflows float32 in the first norm


def save_scripted(folder, tokenizer):
    """A real Llama whose layers add nothing, so that each token alone decides the next."""

    def ids(text):
        text = (
            text if tokenizer.normalizer is None else text.lstrip()
        )  # the normaliser adds a space
        return tokenizer.encode(text, add_special_tokens=False).ids

    size = tokenizer.get_vocab_size()
    following = [tokenizer.token_to_id("x")] * size
    for script in map(ids, SCRIPTS):
        for token_id, next_id in pairwise(script):
            following[token_id] = next_id

    shape = {"hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    config = TINY | shape | {"max_position_embeddings": 2**17, "vocab_size": size}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=16, **config))
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(size, 512)
    model.model.embed_tokens.weight.data[ids(POISON)] *= 1e30
    model.lm_head.weight.data.zero_()[following, range(size)] = 1
    model.generation_config.eos_token_id = [tokenizers.EOS, tokenizers.END]
    return save(folder, model, tokenizer)


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": tokenizers.TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, *, without=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in without}))


def edit_tensors(path, change):
    """`change` alters the dictionary of tensors, or returns another."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, path, {"format": "pt"})


class Reference:
    """transformers, in float32, on one request at a time."""

    def __init__(self, model):
        """`model` is a model, or where to load one from."""
        if not isinstance(model, torch.nn.Module):
            config = transformers.AutoConfig.from_pretrained(model)
            loader = transformers.AutoModelForImageTextToText
            if not hasattr(config, "vision_config"):
                loader = _causal_class(config)
            model = loader.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        self.model = model.eval()

    @torch.inference_mode()
    def logprobs(self, token_ids):
        """[tokens, vocabulary]: row p is the distribution of token p + 1."""
        return (
            self.model(torch.tensor([list(token_ids)]), use_cache=False).logits[0].log_softmax(-1)
        )

    def assert_greedy(self, prompt_ids, token_ids, logprobs, tolerance=2e-3):
        """Each token is the one that transformers would choose after those before it."""
        expected = self.logprobs([*prompt_ids, *token_ids])[len(prompt_ids) - 1 : -1].max(-1)
        assert list(token_ids) == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=tolerance, rtol=0)
