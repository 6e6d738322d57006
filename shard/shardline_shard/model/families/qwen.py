"""Qwen 2 to 3.5."""

from dataclasses import replace

from shardline_shard.model.config import FULL, LINEAR
from shardline_shard.model.families.llama import MIXTRAL
from shardline_shard.model.family import Family, MlpNames, TensorNames

_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    {**_QWEN, "num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    fixed={"qkv_bias": True},
)

QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    {**QWEN2.options, "head_dim": 128, "attention_bias": False},
    fixed={"head_norms": "each"},
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {
        **_QWEN,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    fixed=QWEN3.fixed,
    config_keys=MIXTRAL.config_keys,
)

# M-RoPE is plain rope for text, whose three positions are equal. transformers has these two only
# without a head.
_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5, "attention_bias": False}
QWEN3_VL = replace(
    QWEN3,
    model_type="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    options={**_QWEN3_VL, "num_key_value_heads": 32, "head_dim": 128},
)

QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    model_type="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    options={
        **_QWEN3_VL,
        "num_key_value_heads": 16,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    fixed={**QWEN3.fixed, "norm_topk_prob": True},
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attention_bias": False,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "output_gate_type": "swish",
    },
    fixed={**QWEN3.fixed, "attn_output_gate": True},
    layer_types={FULL: "attention", LINEAR: "delta_net"},
    names=TensorNames(shared=MlpNames("mlp.shared_expert."), shared_gate="mlp.shared_expert_gate"),
    norm_offset=1.0,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    options={
        **QWEN3_5.options,
        "num_key_value_heads": 2,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    fixed={**QWEN3_5.fixed, "norm_topk_prob": True},
    config_keys=MIXTRAL.config_keys,
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    options={
        **QWEN3_5_MOE.options,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    fixed={**QWEN3_5.fixed, "linear_interleaved": True},
)
