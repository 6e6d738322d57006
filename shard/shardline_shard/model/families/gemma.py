"""Gemma 1 to 4, and Muse Glimmer, whose layers have the same norms."""

from dataclasses import replace

from shardline_shard.model.config import FULL, SLIDING
from shardline_shard.model.family import Family, MlpNames, TensorNames

GEMMA = Family(
    "gemma",
    "GemmaForCausalLM",
    {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "use_bidirectional_attention": False,
    },
    synonyms={"gelu": "gelu_pytorch_tanh"},  # as the first releases misnamed it
    norm_offset=1.0,
    scales_embedding=True,
)

_GEMMA2_AND_3 = {
    **GEMMA.options,
    # Released configs leave out whatever equals these.
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
GEMMA2 = replace(
    GEMMA,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    options={**_GEMMA2_AND_3, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    fixed={"sliding_window_pattern": 2},
    config_keys={"hidden_act": "hidden_activation"},
    synonyms={},
    names=TensorNames(
        mixer_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    ),
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    options={
        **_GEMMA2_AND_3,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    },
    fixed={"head_norms": "each"},
)

GEMMA4_UNIFIED = replace(
    GEMMA2,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    options={
        **{key: value for key, value in _GEMMA2_AND_3.items() if key != "query_pre_attn_scalar"},
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "final_logit_softcapping": None,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        "per_layer_config": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    },
    fixed={
        "sliding_window_pattern": 6,
        "last_layer_is_full": True,
        "scale_attn_weights": False,
        "head_norms": "each",
        "value_norm": True,
        "layer_scalar": True,
    },
    norm_offset=0.0,
)

GEMMA4 = replace(
    GEMMA4_UNIFIED,
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    options={
        **GEMMA4_UNIFIED.options,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        "num_local_experts": 0,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": None,
    },
    fixed={**GEMMA4_UNIFIED.fixed, "norm_topk_prob": True},
    config_keys={
        **GEMMA2.config_keys,
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
    },
    names=replace(
        GEMMA2.names,
        expert=MlpNames("experts.{}."),
        router="router.proj",
        expert_gains="router.per_expert_scale",
    ),
)

# transformers has it only without a head.
MUSE_GLIMMER = Family(
    "muse_glimmer_text",
    "MuseGlimmerTextModel",
    {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "attention_bias": False,
        "sliding_window": 2048,
        "layer_types": None,
        "layer_rope_theta": None,
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
        "final_logit_softcapping": 20.0,
    },
    fixed={
        "sliding_window_pattern": 4,
        "no_rope_layer_interval": 4,
        "counts_from_last_layer": True,
        "head_norms": "unweighted",
        "attn_output_gate": True,
    },
    config_keys=GEMMA2.config_keys,
    names=replace(GEMMA2.names, output_gate="self_attn.gate_proj"),
    norm_offset=1.0,
    offsets_final_norm=False,
    norms_embedding=True,
)
