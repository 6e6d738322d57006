"""Reach transformers, which takes seconds to import and so is imported only where it is needed."""

from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from typing import Any


def quiet_transformers() -> Any:
    """The module. Whatever matters in its warnings, we report in our own record."""
    transformers: Any = import_module("transformers")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    return transformers


def library_config(raw: Mapping[str, Any]) -> Any:
    """transformers' own reading of a config.json, for weights that are no longer quantised."""
    fields = {
        k: v
        for k, v in raw.items()
        if k not in ("quantization_config", "compression_config", "auto_map")
    }
    return quiet_transformers().AutoConfig.for_model(**deepcopy(fields))


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
