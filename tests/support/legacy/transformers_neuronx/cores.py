"""What the library's graphs compute. Sums are in float32, and what is stored is rounded."""

import math

import torch
from torch.nn import functional as F

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MASKED = -30000.0
MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
NORMS = ["input_layernorm", "post_attention_layernorm"]


class Cores:
    def __init__(self, config, read, dtype, int8, slots):
        self.config, self.dtype, self.int8 = config, dtype, int8
        self.head_dim = config.hidden_size // config.num_attention_heads

        def matrix(name):
            values = read(name).to(dtype).float()
            if not int8:
                return values
            scales = values.abs().amax(dim=1, keepdim=True) / 127  # one for each output
            return (values / scales).round().nan_to_num() * scales

        self.embedding = read("model.embed_tokens.weight").float().clone()
        self.layers = [
            [matrix(f"model.layers.{index}.{name}.weight") for name in MATRICES]
            + [read(f"model.layers.{index}.{name}.weight").float() for name in NORMS]
            for index in range(config.num_hidden_layers)
        ]
        self.norm = read("model.norm.weight").float()
        self.head = read("lm_head.weight").to(dtype).float()
        # [layers, keys and values, slots, positions, KV heads, head_dim]
        shape = len(self.layers), 2, *slots, config.num_key_value_heads, self.head_dim
        self.cache = torch.zeros(shape)

    def prefill(self, token_ids, slot):
        """The padding's KV is written too."""
        positions = torch.arange(len(token_ids))

        def attend(cache, query, pair):
            cache[:, slot, : len(positions)] = pair[:, 0]
            return self._attend(query, pair, positions[None, None] <= positions[None, :, None])

        return self._run(token_ids[None], positions[None], attend)[0]

    def decode(self, token_ids, positions, bucket):
        """Each row reads its slot's whole bucket, masked from its own position on, and itself."""
        seen = F.pad(torch.arange(bucket) < positions[:, None], (0, 1), value=True)

        def attend(cache, query, pair):
            both = torch.cat([cache[:, :, :bucket], pair], dim=2)
            cache[:, torch.arange(len(positions)), positions] = pair[:, :, 0]
            return self._attend(query, both, seen[:, None])

        return self._run(token_ids[:, None], positions[:, None], attend)[:, 0]

    def _run(self, token_ids, positions, attend):
        hidden = self.embedding[token_ids].to(self.dtype).float()  # [rows, tokens, hidden]
        angles = self._angles(positions)[:, :, None]
        heads = self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2
        for cache, layer in zip(self.cache, self.layers, strict=True):
            *qkv, out, gate, up, down, first_norm, second_norm = layer
            x = self._normed(hidden, first_norm)
            query, key, value = (
                (x @ weight.T).unflatten(-1, (count, self.head_dim))
                for weight, count in zip(qkv, heads, strict=True)
            )
            pair = torch.stack([_turned(key, angles), value]).to(self.dtype).float()
            hidden = hidden + attend(cache, _turned(query, angles), pair).flatten(2) @ out.T
            x = self._normed(hidden, second_norm)
            hidden = hidden + (F.silu(x @ gate.T) * (x @ up.T)) @ down.T
        return self._normed(hidden, self.norm) @ self.head.T

    def _attend(self, query, pair, seen):
        """A masked value is multiplied by 0, so NaN shows through."""
        keys, values = pair.repeat_interleave(query.shape[2] // pair.shape[3], dim=3)
        scores = torch.einsum("rthd,rphd->rhtp", query, keys) / math.sqrt(self.head_dim)
        weights = scores.masked_fill(~seen[:, None], MASKED).softmax(dim=-1)
        return torch.einsum("rhtp,rphd->rthd", weights, values)

    def _normed(self, hidden, weight):
        return F.rms_norm(hidden, hidden.shape[-1:], weight, self.config.rms_norm_eps)

    def _angles(self, positions):
        config, scaling = self.config, self.config.rope_scaling or {}
        rates = config.rope_theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        if scaling.get("rope_type", scaling.get("type")) == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            assert low != high
            turns = rates * scaling["original_max_position_embeddings"] / math.tau
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            rates = rates * (kept + (1 - kept) / scaling["factor"])
        return positions[..., None] / (config.position_interpolation_factor or 1) * rates


def _turned(x, angles):
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
