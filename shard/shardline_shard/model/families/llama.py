"""Llama, and the families that differ little from it."""

from dataclasses import replace

from shardline_shard.model.family import Family, MlpNames, TensorNames

LLAMA = Family("llama", "LlamaForCausalLM", {"attention_bias": False, "mlp_bias": False})

GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    {
        **LLAMA.options,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
)

_MISTRAL_SHAPE = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = Family(
    "mistral", "MistralForCausalLM", {**_MISTRAL_SHAPE, "sliding_window": 4096, "layer_types": None}
)

MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    fixed={"queries_grow": True},
)

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    {
        **_MISTRAL_SHAPE,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed={"norm_topk_prob": True},
    config_keys={"num_local_experts": "num_experts"},
    names=TensorNames(
        respellings=(
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.w1\.", ".gate_proj."),
            (r"\.w2\.", ".down_proj."),
            (r"\.w3\.", ".up_proj."),
        )
    ),
)

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    synonyms={"su": "longrope", "yarn": "longrope"},
    names=TensorNames(qkv=("self_attn.qkv_proj",), mlp=MlpNames("mlp.", ("gate_up_proj",))),
)

GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    {
        **{key: value for key, value in GRANITE.options.items() if key != "mlp_bias"},
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed={"norm_topk_prob": True},
    names=TensorNames(
        respellings=(
            (r"\.block_sparse_moe\.input_linear\.", ".mlp.experts.gate_up_proj."),
            (r"\.block_sparse_moe\.output_linear\.", ".mlp.experts.down_proj."),
            (r"\.block_sparse_moe\.router(\.layer)?\.", ".mlp.gate."),
            (r"\.block_sparse_moe\.", ".mlp."),
        )
    ),
)

SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    {
        **LLAMA.options,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
)

OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    {
        "attention_bias": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
        "layer_types": None,
    },
    fixed={"head_norms": "wide", "sliding_window_pattern": 4, "rope_local_base_freq": 5e5},
    names=TensorNames(
        mixer_norm=None,
        mixer_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
    ),
)

MINIMAX_M2 = Family(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
        "rotary_dim": None,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    fixed={"head_norms": "wide", "scoring_func": "sigmoid", "norm_topk_prob": True},
    config_keys=MIXTRAL.config_keys,
    names=replace(MIXTRAL.names, choice_bias="mlp.e_score_correction_bias"),
)
