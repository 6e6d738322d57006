"""DeepSeek V3, and the families that have its experts, its latent attention or both."""

from dataclasses import replace

from shardline_shard.model.config import FULL
from shardline_shard.model.family import Family, TensorNames

_EXPERTS = {
    "attention_bias": False,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}
GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    {
        **{key: value for key, value in _EXPERTS.items() if key != "attention_bias"},
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "qkv_bias": False,
        "use_qk_norm": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
    },
    fixed={"head_norms": "each", "scoring_func": "sigmoid"},
    config_keys={"num_local_experts": "n_routed_experts", "qkv_bias": "attention_bias"},
    names=TensorNames(choice_bias="mlp.gate.e_score_correction_bias"),
)

_LATENT = {**_EXPERTS, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {
        **_LATENT,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
    },
    fixed={"scoring_func": "sigmoid"},
    config_keys={"num_local_experts": "n_routed_experts"},
    layer_types={FULL: "latent"},
    # transformers saves Kimi K2.5's layers under the name of its tower's.
    names=replace(GLM4_MOE.names, respellings=((r"^model\.blocks\.", "model.layers."),)),
)

KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2", library_type="deepseek_v3")

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    options={
        **_LATENT,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "mlp_layer_types": None,
    },
    fixed={"scoring_func": "sigmoid", "first_k_dense_replace": 1},
)

MISTRAL4 = replace(
    DEEPSEEK_V3,
    model_type="mistral4",
    architecture="Mistral4ForCausalLM",
    options={
        **_LATENT,
        "max_position_embeddings": 1048576,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 128.0,
            "original_max_position_embeddings": 8192,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
        "kv_lora_rank": 256,
        "q_lora_rank": 1024,
        "qk_nope_head_dim": 64,
        "v_head_dim": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 0,
    },
    fixed={"queries_grow": True},
    names=TensorNames(),
)
