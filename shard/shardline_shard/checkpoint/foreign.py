"""Build a model that has no family record with transformers' own classes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Entry, Stored
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.fused_experts import as_module, split
from shardline_shard.checkpoint.library import library_config, one_line, quiet_transformers
from shardline_shard.checkpoint.matching import check_tensor
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.checkpoint.wrappers import WRAPPERS

CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
WHOLE_WRAPPERS = ("glm5_next",)  # whose text model has no class with a head, so its tower loads too
DEFAULT_CONTEXT = 2048  # for a model, such as BLOOM, whose config sets no limit


@dataclass(frozen=True)
class ForeignModel:
    config: Any
    model_class: Any

    @classmethod
    def find(
        cls, raw: Mapping[str, Any], folder: Folder, trust_remote_code: bool
    ) -> "ForeignModel":
        transformers, path = quiet_transformers(), folder.path / "config.json"
        model_type = raw["model_type"]
        code = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
        if model_type in WRAPPERS and not code:
            raise _not_unwrapped(path, model_type, raw["text_config"].get("model_type"))
        try:
            if code and trust_remote_code:
                config = transformers.AutoConfig.from_pretrained(
                    folder.path, trust_remote_code=True
                )
                loader = transformers.dynamic_module_utils.get_class_from_dynamic_module
                return cls(config, loader(code, folder.path))
            config = library_config(raw) if model_type in transformers.CONFIG_MAPPING else None
            model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
            if config and model_type in WHOLE_WRAPPERS:
                model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        except Exception as error:
            raise Refusal(
                f"{path}: transformers cannot set up this model ({one_line(error)})."
            ) from None
        is_stock = model_class and model_class.__name__ in (raw.get("architectures") or ())
        if code and not is_stock:
            raise Refusal(
                f"{path}: this model runs code of its own ({code}). If you trust that code, pass "
                "--trust-remote-code."
            )
        text: Any = config and config.get_text_config()
        if model_class is None and text is not config:
            raise _not_unwrapped(path, model_type, text.model_type)
        if model_class is None:
            remedy = "" if config else " If the model is newer, upgrade transformers."
            raise Refusal(
                f"{path}: model_type {model_type!r} is no causal language model that transformers "
                f"{transformers.__version__} knows.{remedy}"
            )
        # Some wrappers' causal class is their text model, which takes only its own config.
        return cls(text if type(text) is model_class.config_class else config, model_class)

    @property
    def context_length(self) -> int:
        text = self.config.get_text_config()
        lengths = (getattr(text, name, None) for name in CONTEXT_FIELDS)
        return next((n for n in lengths if isinstance(n, int) and n > 0), DEFAULT_CONTEXT)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        import torch

        with torch.device("meta"):
            state = self.model_class(self.config).state_dict()
        # Experts that transformers fuses may be stored one by one.
        own = {as_module(n): Stored(Path(), n, tuple(t.shape), "") for n, t in state.items()}
        return {name: entry.shape for name, entry in split(own).items()}

    def follow_embedding(self, tensors: Mapping[str, Entry]) -> None:
        """An adapter may have grown the vocabulary, which the base's config does not know."""
        text = self.config.get_text_config()
        tables = (e for name, e in tensors.items() if re.search(r"(embed\w*|wte)\.weight$", name))
        text.vocab_size = max([text.vocab_size, *(table.shape[0] for table in tables)])

    def outline(
        self, tensors: Mapping[str, Entry], where: object, record: Record
    ) -> tuple[int, int]:
        """Load with empty tensors, to see that they fit. Gives the vocabulary, and the values."""
        import torch

        for name, entry in tensors.items():
            if name.endswith(".weight"):  # transformers would cast raw codes without a word
                check_tensor(entry, entry.shape)

        def empty(name: str) -> Any:
            return torch.zeros(()).expand(tensors[name].shape)  # takes no memory

        model, report = self._load(tensors, empty, torch.float32, where)
        if unused := sorted(report["unexpected_keys"]):
            record.note("warning", f"not used: {some(unused)}", where)
        num_values = sum(math.prod(parameter.shape) for parameter in model.parameters())
        return model.get_input_embeddings().weight.shape[0], num_values

    def load(self, tensors: Mapping[str, Entry], read: Callable[[str], Any], dtype: Any) -> Any:
        return self._load(tensors, read, dtype, self.model_class.__name__)[0].eval()

    def _load(
        self, tensors: Mapping[str, Entry], read: Callable[[str], Any], dtype: Any, where: object
    ) -> tuple[Any, Any]:
        state = {name: read(name) for name in tensors}
        try:
            model, report = self.model_class.from_pretrained(
                None,
                config=self.config,
                state_dict=state,
                torch_dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report names them
            )
        except Exception as error:
            raise Refusal(f"transformers cannot load {where} ({one_line(error)}).") from None
        # transformers fills either kind with random numbers, and goes on.
        mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
        for names, fault in (
            (report["missing_keys"], "lack"),
            (mismatched, "have the wrong shape for"),
        ):
            if names:
                raise Refusal(
                    f"The weights in {where} {fault} the tensor {some(sorted(names))}. Export the "
                    "model again, with the config.json that belongs to it."
                )
        return model, report


def _not_unwrapped(path: object, model_type: str, text_type: object) -> Refusal:
    return Refusal(
        f"{path}: {model_type} wraps a text model of type {text_type}, which cannot be served from "
        f"inside it. Only {', '.join(WRAPPERS)} are unwrapped, around a family that our decoder "
        "runs. If the text model generates on its own, save it alone and give that."
    )
