"""Score token sequences with transformers' own layers, which share no code with our decoder.

Each module's weights are read from disk as it is about to run, and dropped after, so the reference
adds only one layer matrix to the memory that the shard holds. The embedding and the head, which can
be far larger, are never held whole.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from shardline_shard.checkpoint.library import library_config, quiet_transformers
from shardline_shard.checkpoint.names import usual_name
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.model.families.llama import MISTRAL
from shardline_shard.model.family import Family

TOP_TOKENS = 128  # of each distribution; all the others count as one


class Distributions(Struct):
    """The likeliest tokens at each generated position."""

    ids: list[list[int]]
    logprobs: list[list[float]]


class Turn(Struct):
    """What rope does to each pair of dimensions at position 1, in a sequence of some length."""

    angles: list[float]
    amplitude: float


class Answers(Struct):
    scores: list[Distributions]  # for each sequence that was asked about
    turns: list[Turn]  # for each layer and length that was asked about


class Reference:
    def __init__(self, raw_config: dict[str, Any], family: Family, reader: Reader) -> None:
        self._family = family
        self._reader = reader
        # transformers is stricter about these than the arithmetic needs.
        caps = {k: float(v) for k, v in raw_config.items() if k.endswith("softcapping") and v}
        fields = raw_config | caps | {"pad_token_id": None}
        fields["model_type"] = family.library_type or family.model_type
        architecture = family.architecture
        if family is MISTRAL and fields.get("layer_types"):  # as its AutoConfig would decide
            fields["model_type"], architecture = "ministral", "MinistralForCausalLM"
        self._config = library_config(fields)
        self._config._attn_implementation = self._config._experts_implementation = "eager"
        # Parameters are left without memory, while buffers such as rope's are really computed.
        register: Any = nn.modules.module.register_module_parameter_registration_hook
        hook = register(lambda module, name, value: nn.Parameter(value.to("meta"), False))
        try:
            self._model = getattr(quiet_transformers(), architecture)(self._config).eval()
        finally:
            hook.remove()
        self._model.lm_head = _Head(reader)
        for name, buffer in self._model.named_buffers():
            if (stored := usual_name(name, family)) in reader.tensors:  # learned, in some way
                buffer.copy_(Reader(reader.tensors, torch.float32).whole(stored, torch.float32))
        for name, module in self._model.named_modules():
            if not (own := [key for key, _ in module.named_parameters(recurse=False)]):
                continue
            self._empty(own, module)
            if isinstance(module, nn.Conv1d):  # its few taps are used without a call to it
                self._fill(name, own, module, ())
            else:
                module.register_forward_pre_hook(partial(self._fill, name, own))
                module.register_forward_hook(partial(self._empty, own))

    @torch.inference_mode()
    def score(
        self, sequences: Sequence[Sequence[int]], counts: Sequence[int]
    ) -> list[Distributions]:
        """The distributions behind the last `count` tokens of each sequence."""
        # Padding on the right needs no mask: no token sees what follows it.
        longest = max(map(len, sequences))
        batch = torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in sequences])
        self._model.lm_head.wanted = wanted = torch.zeros(batch.shape, dtype=torch.bool)
        for row, ids, count in zip(wanted, sequences, counts, strict=True):
            row[len(ids) - count - 1 : len(ids) - 1] = True
        out = self._model(input_ids=batch, use_cache=False)
        logits = (out.logits if "logits" in out else self._as_wrapper(out.last_hidden_state))[0]
        if not logits.isfinite().all():
            raise FloatingPointError("its logits are not finite")
        scored = []
        for own in logits.split(list(counts)):
            logprobs = own.log_softmax(dim=1)
            top = logprobs.topk(min(TOP_TOKENS, logprobs.shape[1]), dim=1)
            scored.append(Distributions(top.indices.tolist(), top.values.tolist()))
        self._reader.close()
        return scored

    @torch.inference_mode()
    def turn(self, layer: int, length: int) -> Turn:
        body, arguments = self._model.base_model, [torch.zeros(1), torch.tensor([[1, length - 1]])]
        rotary = body.rotary_emb
        if hasattr(rotary, "layer_types"):
            arguments.append(self._config.layer_types[layer])
        elif hasattr(body, "rotary_emb_local") and body.layers[layer].self_attn.is_sliding:
            rotary = body.rotary_emb_local  # before transformers 5
        cos, sin = (table[0, 0] for table in rotary(*arguments))
        is_twice = self._family.model_type != "gpt_oss"  # for each half of a head
        return turn_of(cos.chunk(1 + is_twice)[0], sin.chunk(1 + is_twice)[0])

    def _as_wrapper(self, states: Tensor) -> Tensor:
        """The logits of a text model that has no head of its own."""
        logits: Tensor = self._model.lm_head(states) * getattr(self._config, "output_multiplier", 1)
        cap = getattr(self._config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def _fill(
        self, module_name: str, keys: list[str], module: nn.Module, inputs: tuple[Tensor, ...]
    ) -> None:
        for key in keys:
            name = usual_name(f"{module_name}.{key}", self._family)
            if module_name.endswith(".experts"):
                setattr(module, key, _Experts(self._reader, name, self._family.interleaves_experts))
            elif isinstance(module, nn.Embedding):
                table = torch.empty(self._reader.tensors[name].shape)  # pages cost only if written
                for row in inputs[0].unique().tolist():
                    table[row] = self._reader.row(name, row).to(self._reader.dtype)
                setattr(module, key, table)
            else:
                setattr(module, key, self._reader.whole(name, torch.float32))

    def _empty(self, keys: list[str], module: nn.Module, *_: object) -> None:
        for key in keys:
            delattr(module, key)
            setattr(module, key, torch.empty(0))  # some modules look at their children's dtype


class _Head(nn.Module):
    wanted: Tensor  # [sequences, tokens]: the positions that get logits, as one sequence

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def forward(self, states: Tensor) -> Tensor:
        states = states[self.wanted][None]
        # Filled in place: small results among large temporaries would fragment the heap.
        size, end = self._reader.tensors["lm_head.weight"].shape[0], 0
        logits = torch.empty(*states.shape[:-1], size)
        for rows in self._reader.stretches("lm_head.weight"):
            logits[..., end : (end := end + len(rows))] = (
                states @ rows.to(self._reader.dtype).float().T
            )
        return logits


class _Experts:
    """Stands for a tensor of all a layer's experts, and reads only the one that is indexed."""

    def __init__(self, reader: Reader, name: str, interleaved: bool) -> None:
        """gpt-oss's are `interleaved`, and also hold each matrix as [inputs, outputs]."""
        self._reader, self._interleaved = reader, interleaved
        self._at, fused, self._part = name.rsplit(".", 2)
        self._roles = fused.removesuffix("_proj").split("_")

    def __getitem__(self, index: Tensor) -> Tensor:
        names = (f"{self._at}.{int(index)}.{role}_proj.{self._part}" for role in self._roles)
        parts = [self._reader.whole(name, torch.float32) for name in names]
        return torch.stack(parts, 1).flatten(0, 1).t() if self._interleaved else torch.cat(parts)


def turn_of(cos: Tensor, sin: Tensor) -> Turn:
    return Turn(torch.atan2(sin, cos).tolist(), math.hypot(cos[0], sin[0]))
