"""How each model family differs. The decoder has no other knowledge of families."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorNames:
    """Checkpoint names, less `.weight` and `.bias`. Several names are fused into one product."""

    body: str = "model."  # absent if the model was saved without its head
    embedding: str = "embed_tokens"
    positions: str | None = None
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    final_norm: str = "norm"
    head: str = "lm_head"


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    # config.json is read in Llama's words: these are the family's own, where they differ.
    config_keys: Mapping[str, str] = field(default_factory=dict)
    # What transformers assumes when config.json is silent, where that is not Llama's value.
    config_defaults: Mapping[str, object] = field(default_factory=dict)
    names: TensorNames = TensorNames()
    layer_norm: bool = False  # centred and with a bias; otherwise RMS norm
    gated_mlp: bool = True
    transposed: bool = False  # layer matrices are stored [inputs, outputs]


LLAMA = Family("llama", "LlamaForCausalLM")

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    config_keys={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "activation_function",
    },
    config_defaults={
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "hidden_act": "gelu_new",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    names=TensorNames(
        body="transformer.",
        embedding="wte",
        positions="wpe",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        final_norm="ln_f",
    ),
    layer_norm=True,
    gated_mlp=False,
    transposed=True,
)

FAMILIES = {family.model_type: family for family in (LLAMA, GPT2)}
