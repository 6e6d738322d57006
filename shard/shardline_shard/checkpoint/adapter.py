"""Merge a PEFT LoRA adapter over its base model's tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import msgspec

from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.entries import Cut, Entry, Merged, Patched, Stored, Tensors
from shardline_shard.checkpoint.fields import convert, stated
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.fused_experts import merge_lora
from shardline_shard.checkpoint.headers import read_header
from shardline_shard.checkpoint.names import usual_name
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.wrappers import NOT_TEXT
from shardline_shard.model.family import Family

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
REMEDY = "Merge it with PEFT's merge_and_unload, and serve the result."

# Options that matter only in training, or whose whole effect shows in which tensors were saved.
# Any other that is switched on, and that `Options` lacks, is refused.
PASSIVE_OPTIONS = (
    "auto_mapping bias ensure_weight_tying eva_config exclude_modules fan_in_fan_out "
    "inference_mode layers_pattern layers_to_transform lora_bias lora_dropout "
    "megatron_core peft_version qalora_group_size r rank_pattern "
    "runtime_config target_modules use_dora"
).split()
# The other ways to start an adapter, such as PiSSA and LoftQ, change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_LORA_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector|"
    r"(?:token_adapter\.)?trainable_tokens_delta)(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)


class Options(msgspec.Struct):
    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    modules_to_save: list[str] = []
    init_lora_weights: bool | str = True
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    target_parameters: list[str] = []


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    options: Options

    @classmethod
    def read(cls, folder: Folder) -> "Adapter":
        raw, path = stated(folder.read_json(CONFIG_FILE)), folder.path / CONFIG_FILE
        options = convert(raw, Options, path)
        known = {*PASSIVE_OPTIONS, *options.__struct_fields__}
        allowed = {
            "peft_type": ["LORA"],
            "task_type": ["CAUSAL_LM"],
            "init_lora_weights": PLAIN_STARTS,
        }
        refused = [key for key, values in allowed.items() if getattr(options, key) not in values]
        refused += [key for key, value in raw.items() if value and key not in known]
        if refused:
            raise Refusal(f"{path}: {refused[0]} = {raw[refused[0]]!r} is not supported. {REMEDY}")
        return cls(folder, options)

    def stored(self) -> dict[str, Stored]:
        name = next((name for name in WEIGHT_FILES if name in self.folder.names), None)
        if name is None:
            raise Refusal(
                f"{self.folder} has {CONFIG_FILE} but no {WEIGHT_FILES[0]}. Save it again."
            )
        self.folder.fetch([name])
        return read_header(self.folder, name)


def is_lora_tensor(name: str) -> bool:
    return _LORA_TENSOR.fullmatch(name) is not None


def keep_tied(own: Mapping[str, Stored], options: Options) -> dict[str, Stored]:
    """For a tied model whose two ends we cannot hold apart, as PEFT does when it changes one."""
    changed = [
        n.partition(".lora_")[0] for n in own if re.search(r"\.lora_embed|^lm_head\.lora_", n)
    ]
    changed += [name for name in options.modules_to_save if re.search("embed|wte|head", name)]
    if changed:
        raise Refusal(
            f"The adapter changes {changed[0]}, which is tied in the base model. {REMEDY}"
        )
    return {name: each for name, each in own.items() if not name.startswith("lm_head.")}  # a copy


def merge(
    base: Mapping[str, Entry],
    own: Mapping[str, Stored],
    options: Options,
    record: Record,
    family: Family | None,
) -> Tensors:
    tensors = dict(base)
    modules: dict[str, dict[str, Stored]] = {}
    for name, tensor in own.items():
        if NOT_TEXT.search(name) or ".original_module." in name:  # a trained module's frozen twin
            continue
        if match := _LORA_TENSOR.fullmatch(name):
            role = match["role"].removeprefix("token_adapter.") + (match["bias"] or "")
            modules.setdefault(match["module"], {})[role] = tensor
        else:  # a module that was trained whole, a bias, or a resized embedding
            name = re.sub(r"\.(modules_to_save(\.default)?|token_adapter)\.", ".", name)
            tensors[_key(tensors, name, tensor)] = tensor
    if not own:
        raise Refusal(f"The adapter holds no tensors, as happens under DeepSpeed ZeRO-3. {REMEDY}")

    num_matrices = len(modules)
    if options.target_parameters:
        interleaved = bool(family and family.interleaves_experts)
        if (experts := merge_lora(tensors, modules, partial(_scale, options), interleaved)) is None:
            raise Refusal(
                f"{CONFIG_FILE}: target_parameters = {options.target_parameters!r} is not "
                f"supported, since the tensors do not show how they fit any experts. {REMEDY}"
            )
        tensors |= experts
    for module, parts in modules.items():
        key = _key(tensors, f"{module}.weight", next(iter(parts.values())))
        if rows := parts.pop("trainable_tokens_delta", None):
            patched = _patched(tensors[key], module, rows, options)
            ends = [name for name, each in tensors.items() if each is patched.base]  # both, if tied
            tensors |= dict.fromkeys(ends, patched)
        if parts:
            layer_matrix = bool(family and family.transposed) and module != "lm_head"
            tensors[key] = merged = _merged(tensors[key], module, parts, options, layer_matrix)
            if bias := parts.get("lora_B.bias"):
                key = _key(tensors, f"{module}.bias", bias)
                tensors[key] = Merged(tensors[key], bias, None, merged.scale)
    record.note("adapter", f"LoRA, merged into {num_matrices} matrices", CONFIG_FILE)
    return tensors


def _key(tensors: Mapping[str, Entry], name: str, tensor: Stored) -> str:
    """A base that was saved without its head lacks the first word of each name, and GPT-NeoX
    stores its head under an older one."""
    spellings = (name, name.partition(".")[2], name.replace("lm_head.", "embed_out."))
    if key := next((key for key in spellings if key in tensors), None):
        return key
    raise Refusal(
        f"{tensor.path}: {tensor.name} needs {name}, which the base model lacks. Check "
        f"base_model_name_or_path in {CONFIG_FILE}; if it is right: {REMEDY}"
    )


def _merged(
    base: Entry, module: str, parts: Mapping[str, Stored], options: Options, is_transposed: bool
) -> Merged:
    is_embedding = "lora_embedding_A" in parts
    down, up = (parts.get(f"lora_{'embedding_' * is_embedding}{side}") for side in "AB")
    path, magnitude = next(iter(parts.values())).path, parts.get("lora_magnitude_vector")
    if magnitude and is_embedding:
        raise Refusal(f"{path}: use_dora on the embedding {module} is not supported. {REMEDY}")
    if not (down and up and len(down.shape) == len(up.shape) == 2 and 0 not in down.shape):
        raise Refusal(f"{path}: the LoRA tensors of {module} are missing or empty. Save it again.")

    shape, rank = (up.shape[0], down.shape[1]), down.shape[0]
    transposed = is_embedding or (is_transposed if shape == shape[::-1] else shape != base.shape)
    if (shape[::-1] if transposed else shape) != base.shape or up.shape[1] != rank:
        raise Refusal(
            f"{path}: the adapter's {module} is {list(shape)}, but the base model's is "
            f"{list(base.shape)}. Check base_model_name_or_path in {CONFIG_FILE}."
        )
    if magnitude and math.prod(magnitude.shape) != shape[0]:
        raise Refusal(f"{path}: {magnitude.name} does not fit its matrix. Save it again.")
    return Merged(base, down, up, _scale(options, down), transposed, magnitude)


def _scale(options: Options, down: Stored | Cut, parameter: str = "weight") -> float:
    """Patterns are matched against the names that PEFT saw, a wrapper's prefix included."""
    module = re.sub(r"(\.base_layer)*\.lora_.*", "", usual_name(down.origin.name, None))
    names = [module] + [f"{module}.{parameter}"] * bool(options.target_parameters)
    patterns = options.alpha_pattern.items()
    alphas = (a for p, a in patterns if any(re.fullmatch(rf"(.*\.)?({p})", n) for n in names))
    rank = down.shape[0]
    return next(alphas, options.lora_alpha) / (math.sqrt(rank) if options.use_rslora else rank)


def _patched(base: Entry, module: str, rows: Stored, options: Options) -> Patched:
    listed = options.trainable_token_indices
    if isinstance(listed, dict):
        by_name = (ids for name, ids in listed.items() if module.endswith(name))
        listed = next(by_name, None) or next(iter(listed.values()), [])  # or that of its tied twin
    num_tokens, width = base.shape[:2]
    if rows.shape != (len(listed), width) or not all(0 <= i < num_tokens for i in listed):
        raise Refusal(f"{rows.path}: {rows.name} does not fit trainable_token_indices. {REMEDY}")
    return Patched(base, tuple(listed), rows)
