"""Find the text model inside one that also sees images, or that stores layers for drafting."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline_shard.checkpoint.fields import convert, stated


@dataclass(frozen=True)
class Wrapper:
    model_type: str
    architecture: str
    text_type: str  # the model_type of its text_config
    any_text: bool = False  # that is only a default, and text_config may name another
    tied: bool = False  # unless the outer config says otherwise


_ALL = (
    Wrapper("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    Wrapper("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", tied=True),
    Wrapper(
        "gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", tied=True
    ),
    Wrapper("kimi_k25", "KimiK25ForConditionalGeneration", "deepseek_v3", any_text=True),
    Wrapper("muse_glimmer", "MuseGlimmerForConditionalGeneration", "muse_glimmer_text"),
    Wrapper("mistral3", "Mistral3ForConditionalGeneration", "mistral", any_text=True, tied=True),
    Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    Wrapper("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
)
WRAPPERS = {wrapper.model_type: wrapper for wrapper in _ALL}

# Tensors that take no part in the answer to a text: towers, their projectors, and draft layers.
NOT_TEXT = re.compile(
    r"(?<![^.])(visual|vision_\w+|audio_\w+|embed_(vision|audio)|(multi_modal|mm)_projector|mtp)\."
)
# For any family, since transformers keeps these names even when it saves the text model alone.
RESPELLINGS = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model\.)+(model\.)?", "model."),
)
# What either config may state. The outer one's is used.
_EITHER = ("quantization_config", "compression_config", "dtype", "torch_dtype")


def unwrap(outer: Mapping[str, Any], wrapper: Wrapper, path: object) -> dict[str, Any]:
    """The config.json that the text model would have on its own."""
    inner = convert(outer.get("text_config") or {}, dict[str, Any], path)
    named = inner.get("model_type") if wrapper.any_text else None
    text = inner | stated({key: outer.get(key) for key in _EITHER})

    # The two often disagree. A tie does no harm, since a head that is stored is used regardless.
    is_tied = stated(outer).get("tie_word_embeddings", wrapper.tied)
    text["tie_word_embeddings"] = is_tied or inner.get("tie_word_embeddings") or False
    ends = (config.get("eos_token_id") for config in (outer, inner))
    lists = (ids if isinstance(ids, list) else [ids] for ids in ends)
    text["eos_token_id"] = [each for ids in lists for each in ids if each is not None] or None
    return text | {"model_type": named or wrapper.text_type}
