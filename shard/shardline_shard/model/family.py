"""The form of a family's record. `families/` has the records."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardline_shard.model.config import FULL, SLIDING


@dataclass(frozen=True)
class MlpNames:
    module: str
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"


@dataclass(frozen=True)
class TensorNames:
    """Checkpoint names, less `.weight` and `.bias`. Several names are fused into one product."""

    body: str = "model."  # absent if the model was saved without its head
    embedding: str = "embed_tokens"
    positions: str | None = None
    layer: str = "layers.{}."
    mixer_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    output_gate: str | None = None
    attention_out: str = "self_attn.o_proj"
    mamba: str = "mamba."
    mixer_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp: MlpNames = MlpNames("mlp.")
    expert: MlpNames = MlpNames("mlp.experts.{}.")
    shared: MlpNames = MlpNames("mlp.shared_experts.")
    shared_gate: str | None = None
    router: str = "mlp.gate"
    choice_bias: str | None = None  # this and the next are whole names; see `Ops.route`
    expert_gains: str | None = None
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
    # Activations, and types of rope and of layer, that mean another in this family's configs.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    # The types of layer that its config may list, and each one's kind of mixer, if it has one.
    layer_types: Mapping[str, str | None] = field(
        default_factory=lambda: {FULL: "attention", SLIDING: "attention"}
    )
    one_block: bool = False  # a layer has a mixer or a feed-forward, and never both
    names: TensorNames = TensorNames()
    layer_norm: bool = False  # centred and with a bias; otherwise RMS norm
    norm_offset: float = 0.0  # added to each norm's stored weight
    offsets_final_norm: bool = True
    norms_embedding: bool = False
    scales_embedding: bool = False  # by the square root of the hidden size
    transposed: bool = False  # layer matrices are stored [inputs, outputs]
    interleaves_experts: bool = False  # where gate and up are one tensor, their outputs take turns
    library_type: str | None = None  # its model_type in transformers, if that is another
