"""GPT-2 and gpt-oss."""

from shardline_shard.model.families.llama import MIXTRAL
from shardline_shard.model.family import Family, MlpNames, TensorNames

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    {
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "hidden_act": "gelu_new",
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    fixed={
        "attention_bias": True,
        "mlp_bias": True,
        "gated_mlp": False,
        "position_embedding_type": "learned",
    },
    config_keys={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "activation_function",
    },
    names=TensorNames(
        body="transformer.",
        embedding="wte",
        positions="wpe",
        layer="h.{}.",
        mixer_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp=MlpNames("mlp.", ("c_fc",), "c_proj"),
        final_norm="ln_f",
    ),
    layer_norm=True,
    transposed=True,
)

GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "rope_theta": 1.5e5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    fixed={"sliding_window_pattern": 2, "sinks": True, "expert_bias": True, "norm_topk_prob": True},
    config_keys=MIXTRAL.config_keys,
    names=TensorNames(router="mlp.router"),
    interleaves_experts=True,
)
