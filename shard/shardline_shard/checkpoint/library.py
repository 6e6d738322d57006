"""Reach transformers, which takes seconds to import and so is imported only where it is needed."""

from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from typing import Any

_OURS_TO_HANDLE = ("quantization_config", "compression_config", "auto_map")


def quiet_transformers() -> Any:
    """The module. Whatever matters in its warnings, we report in our own record."""
    transformers: Any = import_module("transformers")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    return transformers


def library_config(raw: Mapping[str, Any]) -> Any:
    """transformers' own reading of a config.json, for weights that are no longer quantised."""
    transformers = quiet_transformers()
    fields = {key: deepcopy(value) for key, value in raw.items() if key not in _OURS_TO_HANDLE}
    # Given these, it would fall back to a rope base of 10,000 without a word.
    is_old = int(transformers.__version__.partition(".")[0]) < 5
    if fields.get("rope_parameters") and (is_old or fields.get("rope_scaling")):
        fields = _with_older_rope(fields)
    return transformers.AutoConfig.for_model(**fields)


def _with_older_rope(fields: dict[str, Any]) -> dict[str, Any]:
    parameters = fields.pop("rope_parameters")
    if "full_attention" in parameters:
        if base := (parameters.get("sliding_attention") or {}).get("rope_theta"):
            fields["rope_local_base_freq"] = base
        parameters = parameters["full_attention"] or {}
    # GPT-NeoX had its own words for both.
    for key, twin in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        if key in parameters:
            fields[key] = fields[twin] = parameters.pop(key)
    if not fields.get("rope_scaling") and parameters.get("rope_type", "default") != "default":
        fields["rope_scaling"] = parameters
    return fields


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
