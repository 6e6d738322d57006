"""How each model family differs. The decoder has no other knowledge of families."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardline_shard.model.config import FULL, LINEAR, SLIDING


@dataclass(frozen=True)
class TensorNames:
    """Checkpoint names, less `.weight` and `.bias`. Several names are fused into one product."""

    body: str = "model."  # absent if the model was saved without its head
    embedding: str = "embed_tokens"
    positions: str | None = None
    layer: str = "layers.{}."
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None  # of each head
    key_norm: str | None = None
    attention_out: str = "self_attn.o_proj"
    mixer_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    expert: str = "mlp.experts.{}."
    router: str = "mlp.gate"
    shared_gate: str = "mlp.shared_expert_gate"
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")  # under an MLP's own module
    mlp_out: str = "down_proj"
    mlp_out_norm: str | None = None
    final_norm: str = "norm"
    head: str = "lm_head"
    # Other spellings in use, as regular expressions and what they become.
    respellings: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    # What this family reads from config.json beyond the fields that all share, and what
    # transformers assumes when the file is silent. A field that is not named here is not read.
    options: Mapping[str, object] = field(default_factory=dict)
    # Fields whose value the family's code decides, whatever the file says.
    fixed: Mapping[str, object] = field(default_factory=dict)
    # config.json is read in Llama's words: these are the family's own, where they differ.
    config_keys: Mapping[str, str] = field(default_factory=dict)
    # Activations and rope types that mean another in this family's configs.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # those that its config may list
    names: TensorNames = TensorNames()
    layer_norm: bool = False  # centred and with a bias; otherwise RMS norm
    norm_offset: float = 0.0  # added to each norm's stored weight
    scales_embedding: bool = False  # by the square root of the hidden size
    transposed: bool = False  # layer matrices are stored [inputs, outputs]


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

_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    {**_QWEN, "num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    fixed={"qkv_bias": True},
)

_HEAD_NORMS = TensorNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    {**QWEN2.options, "head_dim": 128, "attention_bias": False},
    names=_HEAD_NORMS,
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
    config_keys=MIXTRAL.config_keys,
    names=_HEAD_NORMS,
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
    fixed={"norm_topk_prob": True},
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
    fixed={"attn_output_gate": True},
    layer_types=(FULL, LINEAR),
    names=_HEAD_NORMS,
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
    fixed={},
    names=replace(GEMMA2.names, query_norm=_HEAD_NORMS.query_norm, key_norm=_HEAD_NORMS.key_norm),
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
    names=TensorNames(qkv=("self_attn.qkv_proj",), mlp_in=("gate_up_proj",)),
)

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
    fixed={"attention_bias": True, "mlp_bias": True, "gated_mlp": False},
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
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        final_norm="ln_f",
    ),
    layer_norm=True,
    transposed=True,
)

# Every record above.
FAMILIES = {each.model_type: each for each in globals().values() if isinstance(each, Family)}
