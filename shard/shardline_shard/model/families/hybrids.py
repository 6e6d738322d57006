"""Families that mix attention with a short convolution, or with Mamba-2."""

from dataclasses import replace

from shardline_shard.model.config import CONV, FULL, LINEAR
from shardline_shard.model.families.llama import GRANITE_MOE
from shardline_shard.model.family import Family, MlpNames, TensorNames

LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "layer_types": None,
        "full_attn_idxs": None,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    fixed={"head_norms": "each", "hidden_act": "silu"},
    config_keys={
        "intermediate_size": "block_ff_dim",
        "rms_norm_eps": "norm_eps",
        "tie_word_embeddings": "tie_embedding",
    },
    layer_types={FULL: "attention", CONV: "short_conv"},
    names=TensorNames(
        mixer_norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        attention_out="self_attn.out_proj",
        mlp_norm="ffn_norm",
        mlp=MlpNames("feed_forward.", ("w1", "w3"), "w2"),
        final_norm="embedding_norm",
    ),
)

_MAMBA = {
    "layer_types": None,
    "mamba_n_heads": 128,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "time_step_limit": None,
}
_SHARED_MLP = MlpNames("shared_mlp.", ("input_linear",), "output_linear")
GRANITE4 = replace(
    GRANITE_MOE,
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    options={
        **GRANITE_MOE.options,
        **_MAMBA,
        "position_embedding_type": "nope",
        "shared_expert_intermediate_size": 1024,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": "auto",
        "mamba_expand": 2,
    },
    fixed={**GRANITE_MOE.fixed, "full_attention_interval": 2**31},
    config_keys={"shared_expert_intermediate_size": "shared_intermediate_size"},
    synonyms={"mamba": LINEAR, "attention": FULL},
    layer_types={FULL: "attention", LINEAR: "mamba"},
    names=replace(GRANITE_MOE.names, mlp=_SHARED_MLP, shared=_SHARED_MLP),
)

NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    {
        **_MAMBA,
        "hybrid_override_pattern": None,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_n_groups": 8,
        "mamba_d_state": 128,
        "mamba_d_head": 64,
        "mamba_hidden_act": "silu",
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_latent_size": None,
        "shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    fixed={"position_embedding_type": "nope", "gated_mlp": False, "scoring_func": "sigmoid"},
    config_keys={
        "layer_types": "layers_block_type",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "mlp_hidden_act",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
        "num_local_experts": "n_routed_experts",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    },
    synonyms={**GRANITE4.synonyms, "M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"},
    layer_types={FULL: "attention", LINEAR: "mamba", "moe": None, "mlp": None},
    one_block=True,
    names=TensorNames(
        embedding="embeddings",
        mixer_norm="norm",
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        attention_out="mixer.o_proj",
        mamba="mixer.",
        mlp_norm="norm",
        mlp=MlpNames("mixer.", ("up_proj",)),
        expert=MlpNames("mixer.experts.{}.", ("up_proj",)),
        shared=MlpNames("mixer.shared_experts.", ("up_proj",)),
        router="mixer.gate",
        choice_bias="mixer.gate.e_score_correction_bias",
        final_norm="norm_f",
        respellings=((r"^backbone\.", "model."), (r"^model\.embedding\.", "model.embeddings.")),
    ),
)
